"""Yes/no rerankers: decoders that are asked whether a document answers a query."""

from __future__ import annotations

import re
from pathlib import PurePath

# The only one to which the engine gives a head with two answers.
ARCHITECTURE = "qwen3"
ANSWERS = ("yes", "no")
# A prompt with the places {query} and {document}. The key and the notation are the engine's.
PROMPT_KEY = "tokenizer.chat_template.rerank"
# The system message for a chat template that takes pairs.
INSTRUCTION_KEY = "corral.rerank_instruction"

_NAME = re.compile(r"qwen3[-_ ]?reranker", re.IGNORECASE)
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def is_named_reranker(architecture: str, name: str) -> bool:
    """Qwen3-Reranker was published as a plain language model, so that only its name tells."""
    return architecture == ARCHITECTURE and bool(_NAME.search(PurePath(name).name))


def takes_pairs(chat_template: str) -> bool:
    """Whether it has the roles by which sentence-transformers passes a pair."""
    return all(re.search(rf"""["']{role}["']""", chat_template) for role in ("query", "document"))


def qwen3_prompt(instruction: str | None = None) -> str:
    """The words that Qwen3-Reranker was trained on."""
    turns = {
        "system": "Judge whether the Document meets the requirements based on the Query and the "
        'Instruct provided. Note that the answer can only be "yes" or "no".',
        "user": f"<Instruct>: {instruction or _INSTRUCTION}\n"
        "<Query>: {query}\n<Document>: {document}",
    }
    asked = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items())
    return f"{asked}<|im_start|>assistant\n<think>\n\n</think>\n\n"
