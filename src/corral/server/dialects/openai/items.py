"""What goes into a response: its input items and its tools, as a chat's messages and tools."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from corral.core.checks import notices
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.messages import Unreadable
from corral.core.types.request import Tool, is_foreign, read_tool

# OpenAI runs these on its own machines. Agents offer them unasked, so they are left out, and a
# header says so.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "tool_search")


@dataclass(frozen=True, slots=True)
class Offered:
    """A tool as the model sees it, and what is needed to report a call in the caller's terms."""

    tool: Tool
    name: str
    namespace: str | None = None
    is_custom: bool = False
    lark: str | None = None


def full_name(name: object, namespace: object) -> str:
    return f"{namespace}.{name}" if namespace else str(name)


def hosted_kind(tool: dict[str, Any]) -> str | None:
    return next((kind for kind in _HOSTED if str(tool.get("type")).startswith(kind)), None)


def read_tools(tools: Sequence[Any], namespace: str | None = None) -> Iterator[Offered]:
    for item in tools:
        match item:
            case {"type": "namespace", "name": str(name), "tools": list(inner)} if not namespace:
                yield from read_tools(inner, name)
            case {"type": "custom", "name": str(name)}:
                yield _custom(item, name, namespace)
            case _ if not is_foreign(item, "function"):
                tool = read_tool(item)
                yield Offered(
                    replace(tool, name=full_name(tool.name, namespace)), tool.name, namespace
                )


def _custom(item: dict[str, Any], name: str, namespace: str | None) -> Offered:
    """Models know only tools that take JSON, so free text travels as one string argument."""
    description, text, lark = str(item.get("description") or ""), {"type": "string"}, None
    match item.get("format"):
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(pattern)}:
            text["pattern"] = f"^(?:{pattern})$"
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            lark = grammar
            description += f"\n\nThe input must follow this Lark grammar:\n{lark}"
        case _:
            raise InvalidRequest("A custom tool's format should be text or a grammar.", "tools")
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    tool = Tool(full_name(name, namespace), description.strip(), parameters, "pattern" in text)
    return Offered(tool, name, namespace, True, lark)


def is_reference(item: dict[str, Any]) -> bool:
    """OpenAI's types leave `type` out at will."""
    given = {name for name, value in item.items() if value is not None}
    return item.get("type") == "item_reference" or given == {"id"}


def as_messages(items: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The reasoning, text and calls that follow one another make one turn of the assistant's."""
    messages: list[dict[str, Any]] = []

    def turn() -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "reasoning": "", "tool_calls": []})
        return messages[-1]

    for at, item in enumerate(items):
        where = f"input[{at}]"
        match item.get("type") or "message":
            case "message" if item.get("role") == "assistant":
                turn()["content"] += _parts(item.get("content"), where)
            case "message":
                parts = _parts(item.get("content"), where)
                messages.append({"role": item.get("role"), "content": parts})
            case "reasoning":
                parts = _parts(item.get("content") or item.get("summary") or [], where)
                turn()["reasoning"] += "".join(part for part in parts if isinstance(part, str))
            case "function_call" | "custom_tool_call":
                turn()["tool_calls"].append(_call(item, where))
            case "function_call_output" | "custom_tool_call_output":
                result = {"role": "tool", "tool_call_id": item.get("call_id")}
                messages.append(result | {"content": _parts(item.get("output"), where)})
            case other:
                cause = f"has type {other!r:.100}, which is not supported."
                refusal = Unsupported(f"{where} {cause}", where)
                notices.tolerate(refusal, "content", f"An input item was left out: it {cause}")
    return messages


def _call(item: dict[str, Any], where: str) -> dict[str, Any]:
    if not isinstance(item.get("name"), str):
        raise InvalidRequest(f"{where}.name is required.", where)
    is_custom = item["type"] == "custom_tool_call"
    arguments = json.dumps({"input": item.get("input")}) if is_custom else item.get("arguments")
    name = full_name(item["name"], item.get("namespace"))
    return {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}


def _parts(content: object, where: str) -> list[Any]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise InvalidRequest(f"{where} should hold text or a list of parts.", where)
    return [_part(part, where) for part in content]


def _part(part: object, where: str) -> object:
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_file", "file_data": str(data), **rest}:
            return {"type": "file", "file": {"file_data": data, "filename": rest.get("filename")}}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": url}
    kind = part.get("type") if isinstance(part, dict) else None
    refusal = Unsupported(
        f"{where} has a part of type {kind!r:.100}. Only text, an input_image with an image_url, "
        "and an input_file with file_data are supported.",
        where,
    )
    return Unreadable.of(kind, refusal)
