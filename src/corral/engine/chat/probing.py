"""Renders made-up conversations, whose marks show where a template puts each part."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable
from itertools import takewhile
from typing import Any, Protocol, TypeAlias

Turn: TypeAlias = dict[str, Any]
"""A message as the engine's chat route takes it."""

QUESTION, ANSWER, THOUGHT, RESULT = "markQuestion", "markAnswer", "markThought", "markResult"
NAME, PURPOSE = "markName", "markPurpose"
# Some templates sort keys, and Mistral's take only ids of nine letters and digits.
KEYS, IDS = ("markKeyA", "markKeyB"), ("markCall1", "markCall2")
ASKED: Turn = {"role": "user", "content": QUESTION}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": NAME,
            "description": PURPOSE,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string", "description": ""} for key in KEYS},
            },
        },
    }
]

_UNIT = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)


class Render(Protocol):
    def __call__(self, turns: list[Turn], /, **fields: Any) -> Awaitable[str]:
        """The prompt, or nothing if the template refuses."""


def said(role: str, content: str) -> Turn:
    return {"role": role, "content": content}


def exchange(*arguments: dict[str, Any], ids: tuple[str, ...] = IDS) -> list[Turn]:
    """A turn that calls the made-up tool with each set of arguments, and then the results."""
    ids = ids[: len(arguments)]
    calls = [
        {"id": id, "type": "function", "function": {"name": NAME, "arguments": json.dumps(given)}}
        for id, given in zip(ids, arguments, strict=True)
    ]
    results = [said("tool", RESULT) | {"tool_call_id": id, "name": NAME} for id in ids]
    return [said("assistant", "") | {"tool_calls": calls}, *results]


def after_question(prompt: str) -> str:
    return prompt.partition(QUESTION)[2]


def units(text: str) -> list[str]:
    """Markers, words and single characters. Markup is only ever cut between these."""
    return _UNIT.findall(text)


def common_start(*texts: str) -> str:
    columns = zip(*map(units, texts), strict=False)
    return "".join(column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns))
