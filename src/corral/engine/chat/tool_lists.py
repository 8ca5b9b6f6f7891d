"""How a template shows tools to the model, and what to hand it so that it shows them whole."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from corral.core.types.request import Tool
from corral.engine.chat.call_format import COMMON, CallFormat, probe_calls, unrendered_format
from corral.engine.chat.numbers import Style, probe_numbers
from corral.engine.chat.probing import ASKED, KEYS, NAME, PURPOSE, TOOLS, Render
from corral.engine.chat.turn_format import TurnFormat

# For a notation that the engine reads and that `probe_calls` cannot describe.
_PARSED = replace(COMMON, openers=())
_DEFINED = "markDefined"
_REFERRING = {
    "type": "object",
    "properties": {KEYS[0]: {"$ref": "#/$defs/Part", "description": ""}},
    "$defs": {"Part": {"type": "object", "properties": {_DEFINED: {"type": "string"}}}},
}


@dataclass(frozen=True, slots=True)
class Tooling:
    form: CallFormat
    is_listed: bool
    """Whether the template tells the model of the tools."""
    is_explained: bool
    """Whether the model knows `form`, from its training or from the template's own words."""
    numbers: Style
    shows_definitions: bool
    prints_tools: bool
    """Whether it writes each tool as Python would, which the engine's quoting only comes near."""

    @property
    def is_native(self) -> bool:
        """Whether the engine finds the calls in a reply."""
        return not self.form.openers

    def listed(self, tools: Sequence[Tool], defuse: Callable[[Any], Any]) -> list[Any]:
        """As they were given, unless the template would lose what a reference points to."""
        listed = [
            as_function(tool, tool.parameters)
            if self.shows_definitions or '"$ref"' not in json.dumps(tool.parameters)
            else native(tool)
            for tool in tools
        ]
        return list(defuse(list(map(repr, listed)) if self.prints_tools else listed))


async def probe_tooling(render: Render, turn: TurnFormat, *, renders_calls: bool) -> Tooling:
    async def listing(*tools: object) -> str:
        return await render([ASKED], tools=TOOLS, chat_template_kwargs={"tools": tools})

    usual = await listing(*TOOLS)
    if renders_calls:
        form: CallFormat | None = await probe_calls(render, turn) or _PARSED
    else:
        form = unrendered_format(usual) if PURPOSE in usual else None
    return Tooling(
        form or COMMON,
        PURPOSE in usual,
        bool(form),
        await probe_numbers(render),
        _DEFINED in await listing(as_function(Tool(NAME, PURPOSE, {}), _REFERRING)),
        PURPOSE in usual and usual == await listing(*map(repr, TOOLS)),
    )


def as_function(tool: Tool, parameters: Mapping[str, Any]) -> dict[str, Any]:
    described = {"description": tool.description} if tool.description else {}
    function = {"name": tool.name, **described, "parameters": dict(parameters)}
    return {"type": "function", "function": function}


def native(tool: Tool) -> dict[str, Any]:
    """In the form that the engine's grammars take, and every template."""
    parameters = dict(tool.native_parameters or tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
