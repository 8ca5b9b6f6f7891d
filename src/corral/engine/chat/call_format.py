"""How a model writes tool calls, learned from how its template renders past ones.

A call is `head`, its arguments and `last`. An argument is `first` or `later`, its value, and then
what closes it. With no arguments, `empty` follows `head`.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from corral.core.types.syntax import JSON, Syntax
from corral.engine.chat.probing import (
    ASKED,
    IDS,
    KEYS,
    NAME,
    RESULT,
    TOOLS,
    Render,
    common_start,
    exchange,
    units,
)
from corral.engine.chat.turn_format import TurnFormat

KEY, ID = KEYS[0], IDS[0]
_TEXT, _NUMBER = "markText", "7531"


@dataclass(frozen=True, slots=True)
class Frame:
    """What stands around an argument's value. `KEY` in it stands for the argument's name."""

    first: str
    later: str
    close: str = ""

    def opening(self, key: str, *, is_first: bool) -> str:
        return (self.first if is_first else self.later).replace(KEY, key)

    def closing(self, key: str) -> str:
        return self.close.replace(KEY, key)


@dataclass(frozen=True, slots=True)
class CallFormat:
    """`NAME` in its texts stands for the tool's name, and `ID` for the call's id."""

    head: str
    later_head: str
    """For a call after another. Empty if a turn has only one."""
    value: Frame
    last: str
    empty: str
    finish: str = ""
    """What follows a turn's last call, at least to the end of the turn."""
    text: Frame | None = None
    """For a string that is written as it is, with no escapes. None if strings are values too."""
    syntax: Syntax = JSON
    openers: tuple[str, ...] = ()
    """Texts that show that a call has begun, where the engine does not find the calls."""

    @property
    def is_json(self) -> bool:
        """Whether the arguments are one JSON object, whose opening brace ends the head."""
        return self.head.endswith("{") and self.value.first.strip() == f'"{KEY}":'

    @property
    def ends(self) -> tuple[str, str]:
        """What follows a call's last value, if the turn ends there and if another call comes."""
        return self.last + self.finish, self.last + (self.later_head or self.finish)

    def head_of(self, *, is_first: bool) -> str:
        return self.head if is_first else self.later_head or self.head

    def frame_of(self, value: object) -> Frame:
        return self.text if self.text and isinstance(value, str) else self.value

    def begun(self, name: str, id: str, arguments: Mapping[str, Any], *, is_first: bool) -> str:
        """A call up to the end of those arguments."""
        parts = [filled(self.head_of(is_first=is_first), name, id)]
        for at, (key, value) in enumerate(arguments.items()):
            frame = self.frame_of(value)
            parts.append(frame.opening(key, is_first=not at))
            parts += [value if frame is self.text else self.syntax.write(value), frame.closing(key)]
        return "".join(parts)

    def ending(self, name: str, id: str, *, has_arguments: bool) -> str:
        return filled(self.last if has_arguments else self.empty, name, id)

    def written(self, calls: Sequence[tuple[str, str, Mapping[str, Any]]]) -> str:
        """Whole calls, each a name, an id and arguments. `finish` is left out."""
        return "".join(
            self.begun(name, id, arguments, is_first=not at)
            + self.ending(name, id, has_arguments=bool(arguments))
            for at, (name, id, arguments) in enumerate(calls)
        )


def filled(text: str, name: str, id: str) -> str:
    return text.replace(ID, id).replace(NAME, name)


# For templates that have no tools. Most open models were trained on it.
OPENER = "<tool_call>"
COMMON = CallFormat(
    head=f'{OPENER}\n{{"name": "{NAME}", "arguments": {{',
    later_head=f'\n{OPENER}\n{{"name": "{NAME}", "arguments": {{',
    value=Frame(f'"{KEY}": ', f', "{KEY}": '),
    last="}}\n</tool_call>",
    empty="}}\n</tool_call>",
    openers=(OPENER,),
)
# Some templates list tools and render no calls. These go by a sign in the prompt with tools.
_UNRENDERED = {
    "List of tools: ": CallFormat(
        head=f"<|tool_call_start|>[{NAME}(",
        later_head=f", {NAME}(",
        value=Frame(f"{KEY}=", f", {KEY}="),
        last=")",
        empty=")",
        finish="]<|tool_call_end|>",
    ),
    "<|tool_call|> followed by a JSON list": replace(
        COMMON,
        head=f'<|tool_call|>[{{"name": "{NAME}", "arguments": {{',
        later_head=f', {{"name": "{NAME}", "arguments": {{',
        last="}}",
        empty="}}",
        finish="]",
        # The marker is a control token, which the engine does not print.
        openers=("<|tool_call|>", f'[{{"name": "{NAME}"', '[{"arguments": {'),
    ),
    OPENER: COMMON,
}


def unrendered_format(prompt_with_tools: str) -> CallFormat | None:
    return next((found for sign, found in _UNRENDERED.items() if sign in prompt_with_tools), None)


async def probe_calls(render: Render, turn: TurnFormat) -> CallFormat | None:
    """None if the template renders no calls, or in no way that this can describe."""

    async def written(*calls: dict[str, Any]) -> str:
        text = turn.own_writing(await render([ASKED, *exchange(*calls)], tools=TOOLS))
        return text.partition(RESULT)[0].replace(KEYS[1], KEY).replace(IDS[1], ID)

    both = dict(zip(KEYS, (_TEXT, int(_NUMBER)), strict=True))
    values = re.compile(f"{_TEXT}|{_NUMBER}")
    forward = values.split(await written(both))
    backward = values.split(await written(dict(zip(KEYS, reversed(both.values()), strict=True))))
    bare = await written({})
    head = common_start(forward[0], backward[0], bare)
    if len(forward) != 3 or len(backward) != 3 or NAME not in head:
        return None

    text_close = common_start(forward[1], backward[2])
    close = common_start(backward[1], forward[2])
    value = Frame(backward[0].removeprefix(head), forward[1].removeprefix(text_close), close)
    text = Frame(forward[0].removeprefix(head), backward[1].removeprefix(close), text_close)
    ending = forward[2].removeprefix(close)
    last, later_head = _between(head, ending, values.split(await written(both, both))[2:], close)
    finish = ending.removeprefix(last)
    nested = await written({KEY: {KEY: [_TEXT]}})
    quote = text_close if f"{KEY}:[{text_close}{_TEXT}" in nested else '"'
    return CallFormat(
        head,
        later_head,
        value,
        last,
        bare.removeprefix(head).removesuffix(finish),
        finish,
        None if text_close.strip()[:1] in "\"'" else text,
        JSON if quote == '"' else Syntax(quote, quote, quote),
    )


def _between(head: str, ending: str, parts: list[str], close: str) -> tuple[str, str]:
    """What ends a call, and the next one's head. `parts` start after the first call's values."""
    if len(parts) != 3:
        return "".join(re.findall(r"\A[^\w<\[]*", ending)), ""
    between = parts[0].removeprefix(close)
    last = common_start(ending, between)
    before, _, after = between.removeprefix(last).partition(NAME)
    # It may differ from the first head in a count.
    length = len(units(head.partition(NAME)[2]))
    return last, before + NAME + "".join(units(after)[:length])
