"""The prompts that an embedder was trained with, and the length at which its makers cut a text."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from corral.gguf import keys

_INSTRUCT = "Instruct: Given a web search query, retrieve relevant passages that answer the query\n"
# For files that do not say, from the models' cards. The first pattern that is in the name counts.
_PROMPTS = {
    r"\be5\b.*instruct|e5-mistral": {"query": f"{_INSTRUCT}Query: "},
    r"\be5-(small|base|large)": {"document": "passage: "}
    | dict.fromkeys(("query", "classification", "clustering"), "query: "),
    r"bge-(small|base|large)-zh": {"query": "为这个句子生成表示以用于检索相关文章："},
    r"bge-(small|base|large)": {
        "query": "Represent this sentence for searching relevant passages: "
    },
    r"nomic-embed-text": {"query": "search_query: ", "document": "search_document: "}
    | {task: f"{task}: " for task in ("classification", "clustering")},
    r"embedding-?gemma": {"query": "task: search result | query: "}
    | {"document": "title: none | text: "}
    | {task: f"task: {task} | query: " for task in ("classification", "clustering")},
    r"qwen3-embedding": {"query": f"{_INSTRUCT}Query:"},
}
_LENGTHS = {r"all-minilm-l12|paraphrase-multilingual": 128, r"all-minilm": 256}


def with_known_facts(metadata: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The keys for prompts and length: the file's own, or else those that go with its name."""
    stated = (str(metadata.get(f"general.{key}", "")) for key in ("name", "basename"))
    spellings = [re.sub(r"[\s_]", "-", PurePath(name).name.lower()) for name in (*stated, *names)]
    facts: dict[str, Any] = {}
    for key, table in ((keys.PROMPTS, _PROMPTS), (keys.MAX_SEQ_LENGTH, _LENGTHS)):
        found = (x for name in spellings for rule, x in table.items() if re.search(rule, name))
        if value := metadata.get(key) or next(found, None):
            facts[key] = json.dumps(value) if isinstance(value, dict) else value
    return facts
