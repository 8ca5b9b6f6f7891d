"""The prefix that an embedder wants before a query, a document or another kind of text."""

from __future__ import annotations

import json

from corral.core.errors import InvalidRequest
from corral.gguf import keys
from corral.gguf.embedders import with_known_facts
from corral.gguf.header import Header

# What APIs and models call each kind. A model that has no prompt for one needs none.
_KINDS = (
    ("query", "search_query"),
    ("document", "passage", "corpus", "search_document"),
    ("classification",),
    ("clustering",),
)


def prefix_for(input_type: str | None, name: str, header: Header) -> str:
    """With no `input_type`, the model's default prompt, if it has one."""
    stored = with_known_facts(header.metadata, name).get(keys.PROMPTS, "{}")
    prompts: dict[str, str] = json.loads(stored)
    default = prompts.get(header.metadata.get(keys.DEFAULT_PROMPT_NAME, ""), "")
    if not input_type:
        return default
    if input_type in prompts:
        return prompts[input_type]
    by_lower = {key.lower(): prompt for key, prompt in prompts.items()}
    for names in _KINDS:
        if input_type.lower() in names:
            return next((by_lower[each] for each in names if each in by_lower), default)
    choices = ", ".join(dict.fromkeys(("query", "document", *prompts)))
    message = f"This model has no prompt for {input_type!r:.80}. Choose one of: {choices}."
    raise InvalidRequest(message, "input_type")
