"""A conversation, and how it is read from the dictionaries that people write."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import pydantic
from pydantic_core import to_json

from corral.core import limits
from corral.core.errors import InvalidRequest, Unsupported

T = TypeVar("T")
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Image:
    """An image file's bytes, its path, or a URL. Only a `Path` is ever opened as a file."""

    source: bytes | Path | str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asked for. `raw_arguments` is JSON, cut short if the reply was."""

    id: str
    name: str
    raw_arguments: str

    @property
    def arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.raw_arguments)
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise InvalidRequest(
                f"The arguments of the call to {self.name} are not a whole JSON object. "
                "If the reply ended with 'length', raise max_tokens.",
                "tool_calls",
            )
        return arguments

    def as_dict(self) -> dict[str, Any]:
        """The call as it stands in a message, in OpenAI's shape."""
        function = {"name": self.name, "arguments": self.raw_arguments}
        return {"id": self.id, "type": "function", "function": function}

    def invoke(self, function: Callable[..., T]) -> T:
        """Call `function` with the arguments, converted to the types that it declares."""
        return pydantic.validate_call(function)(**self.arguments)

    def result(self, value: object) -> dict[str, Any]:
        """The message that answers this call. Anything but text is sent as JSON."""
        content = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    parts: tuple[str | Image, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]


_READ = {"role", "content", "images", "name", "tool_calls", "tool_call_id"}
_REASONING = ("reasoning", "reasoning_content")
# Clients hand back whole reply objects, and these fields of them mean nothing to a model.
_ECHOED = {"annotations", "refusal", "parsed", "cache_control"}


def read_messages(messages: object, *, paths: bool) -> tuple[Message, ...]:
    """Read messages in OpenAI's shape. With `paths`, an image may be named by a file path."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise InvalidRequest("messages should be a list of messages.", "messages")
    if len(messages) > limits.MESSAGES:
        raise InvalidRequest(
            f"There are {len(messages)} messages; the limit is {limits.MESSAGES}.", "messages"
        )
    return tuple(_message(item, f"messages[{i}]", paths) for i, item in enumerate(messages))


def read_image(source: object, where: str, *, paths: bool) -> Image:
    if isinstance(source, bytes | bytearray | memoryview):
        return Image(bytes(source))
    if isinstance(source, os.PathLike):
        return Image(Path(source))
    if isinstance(source, str):
        is_url = source[:8].lower().startswith(("data:", "http://", "https://", "file:"))
        return Image(Path(source) if paths and not is_url else source)
    raise InvalidRequest(f"{where} should be a path, bytes or a data URL.", where)


def _message(item: object, where: str, paths: bool) -> Message:
    fields = _mapping(item, where)
    for key, value in fields.items():
        if value is not None and key not in _READ and key not in _REASONING and key not in _ECHOED:
            raise Unsupported(f"{where}.{key} is not supported.", f"{where}.{key}")
    role = _text(fields.get("role"), f"{where}.role").lower()
    role = "system" if role == "developer" else role
    if role not in get_args(Role):
        roles = ", ".join(get_args(Role))
        raise InvalidRequest(f"{where}.role should be one of {roles}.", f"{where}.role")
    parts: list[str | Image] = [
        read_image(image, f"{where}.images[{i}]", paths=paths)
        for i, image in enumerate(_list(fields.get("images"), f"{where}.images"))
    ]
    content = fields.get("content")
    if isinstance(content, str):
        parts.append(content)
    elif content is None and role != "assistant" and not parts:
        raise InvalidRequest(f"{where}.content is required.", f"{where}.content")
    else:
        listed = _list(content, f"{where}.content", "text or a list of parts")
        parts += [_part(part, f"{where}.content[{i}]", paths) for i, part in enumerate(listed)]
    calls = _list(fields.get("tool_calls"), f"{where}.tool_calls")
    reasoning = next((fields[key] for key in _REASONING if fields.get(key)), "")
    return Message(
        role,  # type: ignore[arg-type]
        tuple(parts),
        _text(reasoning, f"{where}.reasoning"),
        tuple(_call(call, f"{where}.tool_calls[{i}]", i) for i, call in enumerate(calls)),
        _text(fields.get("tool_call_id") or "", f"{where}.tool_call_id") or None,
        _text(fields.get("name") or "", f"{where}.name") or None,
    )


def _part(item: object, where: str, paths: bool) -> str | Image:
    if isinstance(item, str):
        return item
    part = _mapping(item, where)
    match part.get("type"):
        case "text":
            return _text(part.get("text"), f"{where}.text")
        case "image":
            return read_image(part.get("image"), f"{where}.image", paths=paths)
        case "image_url":
            target = part.get("image_url")
            url = target.get("url") if isinstance(target, Mapping) else target
            return read_image(url, f"{where}.image_url", paths=paths)
        case other:
            raise Unsupported(
                f"{where} has type {other!r}; only text, image and image_url are supported.", where
            )


def _call(item: object, where: str, position: int) -> ToolCall:
    if isinstance(item, ToolCall):
        return item
    call = _mapping(item, where)
    function = _mapping(call.get("function"), f"{where}.function")
    arguments = function.get("arguments") or "{}"
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"{where} has arguments that are not JSON.", where) from error
    return ToolCall(
        _text(call.get("id") or f"call_{position}", f"{where}.id"),
        _text(function.get("name"), f"{where}.function.name"),
        arguments,
    )


def _mapping(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidRequest(f"{where} should be an object.", where)
    return value


def _list(value: object, where: str, expected: str = "a list") -> Sequence[object]:
    if value is not None and not isinstance(value, list | tuple):
        raise InvalidRequest(f"{where} should be {expected}.", where)
    return value or ()


def _text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{where} should be a string.", where)
    return value
