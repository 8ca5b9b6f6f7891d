"""Reads a tool's schema: whole where a guarantee was asked for, and otherwise generously."""

from __future__ import annotations

from dataclasses import replace

from corral.core.checks import notices
from corral.core.errors import InvalidRequest
from corral.core.types.request import Tool
from corral.engine.chat.tool_schemas import native_parameters
from corral.grammar import Parameters, read_parameters

_NAMED_OMISSIONS = 4


def read_schema(tool: Tool) -> tuple[Tool, Parameters]:
    """The tool with its schema for the engine, and what its calls must satisfy."""
    strict = tool.strict or not (tool.lenient or notices.lenient())
    kinds = tool.parameters.get("type") or "object"
    schema, omissions = {"type": "object", **tool.parameters} | {"type": "object"}, []
    try:
        if "object" not in (str(k).lower() for k in (kinds if type(kinds) is list else [kinds])):
            raise InvalidRequest(f"The parameters of {tool.name} should be an object.", "tools")
        safe = native_parameters(schema)
    except InvalidRequest as error:
        if strict:
            raise
        schema, omissions = {"type": "object"}, [f"the whole schema. {error}".rstrip(".")]
        tool, safe = replace(tool, parameters=schema), native_parameters(schema)
    parameters = read_parameters(tool.name, schema, strict=strict)
    if omissions := omissions or parameters.omissions:
        named = omissions[:_NAMED_OMISSIONS] + ["and more"] * (len(omissions) > _NAMED_OMISSIONS)
        notices.notify("tool", f"Not enforced for the tool {tool.name}: {'; '.join(named)}.")
    return replace(tool, native_parameters=safe), parameters
