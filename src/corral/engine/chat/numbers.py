"""Keeps the digits of earlier calls' numbers, which the engine's templates round to six."""

from __future__ import annotations

import json
from typing import Any, Literal, TypeAlias

from corral.engine.chat.probing import ASKED, KEYS, TOOLS, Render, Turn, exchange

Style: TypeAlias = Literal["text", "f", "g"]
"""The template takes a call's arguments as JSON text. Or else, the format of a number in them."""

_NUMBER = 1234567.125


async def probe_numbers(render: Render) -> Style:
    async def rendered(arguments: Any) -> str:
        return await render([ASKED, *exchange(arguments)], tools=TOOLS)

    plain = {KEYS[0]: [1, "é"]}
    if (usual := await rendered(plain)) and usual == await rendered(
        json.dumps(plain, ensure_ascii=False)
    ):
        return "text"
    return "f" if str(_NUMBER) in await rendered({KEYS[0]: _NUMBER}) else "g"


def with_exact_numbers(turns: list[Turn], style: Style) -> list[Turn]:
    def exact(call: Turn) -> Turn:
        text = call["function"]["arguments"]
        # The engine parses the arguments once, so it then has the text.
        given = (
            text if style == "text" else {k: _kept(x, style) for k, x in json.loads(text).items()}
        )
        return call | {
            "function": call["function"] | {"arguments": json.dumps(given, ensure_ascii=False)}
        }

    return [
        turn | {"tool_calls": list(map(exact, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def _kept(value: Any, style: str) -> Any:
    """A number that would change becomes a string, which some notations write just the same."""
    if isinstance(value, dict):
        return {key: _kept(item, "g") for key, item in value.items()}
    if isinstance(value, list):
        return [_kept(item, "g") for item in value]
    is_rounded = isinstance(value, float) and float(format(value, style)) != value
    return repr(value) if is_rounded or (isinstance(value, int) and abs(value) >> 63) else value
