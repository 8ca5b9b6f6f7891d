"""A conversation, and how it is read from the dictionaries that people write."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import pydantic
from pydantic_core import to_json

from corral.core.checks import limits, notices
from corral.core.checks.placeholders import newest_question, placeholder
from corral.core.errors import InvalidRequest, Unsupported

T = TypeVar("T")
Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Image:
    """An image file's bytes, its path, or a URL. Only a `Path` is ever opened as a file."""

    source: bytes | Path | str


@dataclass(frozen=True, slots=True)
class File:
    """A text file or a PDF: its bytes, its path, or base64 with or without a data URL's start."""

    source: bytes | Path | str
    name: str = ""


Part: TypeAlias = str | Image | File


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A part of a kind that Corral cannot show to any model, such as audio."""

    kind: str
    refusal: Unsupported

    @classmethod
    def of(cls, kind: object, refusal: Unsupported) -> Unreadable:
        """A part that does not even say what it is, is malformed."""
        if not (isinstance(kind, str) and re.fullmatch(r"[\w./-]{1,64}", kind)) or kind == "text":
            raise refusal
        return cls(kind, refusal)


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

    def invoke(self, function: Callable[..., T]) -> T:
        """Call `function` with the arguments, converted to its types. Await an async one's."""
        return pydantic.validate_call(function)(**self.arguments)

    def result(self, value: object) -> dict[str, Any]:
        """The message that answers this call. Anything but text is sent as JSON."""
        if inspect.isawaitable(value):
            raise InvalidRequest(
                f"{self.name} is an async function, whose result has not been awaited. "
                "Write: call.result(await call.invoke(function))",
                "value",
            )
        content = value if isinstance(value, str) else to_json(value, fallback=str).decode()
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What the model is told of a call. `is_error` if the tool failed or the call was refused."""

    call: ToolCall
    text: str
    is_error: bool = False


def call_as_dict(call: ToolCall) -> dict[str, Any]:
    """As it stands in a message, in OpenAI's shape."""
    function = {"name": call.name, "arguments": call.raw_arguments}
    return {"id": call.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    parts: tuple[Part, ...] = ()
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

    @property
    def files(self) -> list[File]:
        return [part for part in self.parts if isinstance(part, File)]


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
    roles = [str(m.get("role")).lower() if isinstance(m, Mapping) else None for m in messages]
    newest = newest_question(roles)
    read = tuple(
        _message(item, f"messages[{i}]", paths, i == newest) for i, item in enumerate(messages)
    )
    return _with_few_images(read) if notices.lenient() else read


def without_images(
    messages: Sequence[Message], refusal_of: Callable[[Message, Image], InvalidRequest | None]
) -> tuple[Message, ...]:
    """With a placeholder for each image that has a refusal, which is otherwise raised."""
    newest = newest_question([message.role for message in messages])

    def shown(at: int, part: Part) -> Part:
        if not isinstance(part, Image) or not (refusal := refusal_of(messages[at], part)):
            return part
        if at == newest:
            raise refusal
        return placeholder("image", refusal, str(refusal))

    return tuple(
        replace(message, parts=tuple(shown(at, part) for part in message.parts))
        for at, message in enumerate(messages)
    )


def with_whole_calls(messages: Sequence[Message]) -> tuple[Message, ...]:
    """A call that `max_tokens` cut short stays in an agent's history, so it loses its arguments."""

    def whole(call: ToolCall) -> ToolCall:
        try:
            _ = call.arguments
        except InvalidRequest as refusal:
            told = f"An earlier call to {call.name} is shown with no arguments: they are not JSON."
            notices.tolerate(refusal, "content", told)
            return replace(call, raw_arguments="{}")
        return call

    return tuple(
        replace(m, tool_calls=tuple(map(whole, m.tool_calls))) if m.tool_calls else m
        for m in messages
    )


def _with_few_images(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The oldest go, half of the limit at a time, so that most turns keep their cached prefix."""
    images = [image for message in messages for image in message.images]
    if (excess := len(images) - limits.IMAGES) <= 0:
        return messages
    earlier = len(images) - len(messages[-1].images)
    count = max(excess, min(excess + -excess % (limits.IMAGES // 2), earlier))
    oldest = set(map(id, images[:count]))
    refusal = InvalidRequest(f"There are more images than the limit of {limits.IMAGES}.", "images")
    return without_images(messages, lambda _, image: refusal if id(image) in oldest else None)


def read_image(source: object, where: str, *, paths: bool) -> Image:
    if isinstance(source, bytes | bytearray | memoryview):
        return Image(bytes(source))
    if isinstance(source, os.PathLike):
        return Image(Path(source))
    if isinstance(source, str):
        is_url = source[:8].lower().startswith(("data:", "http://", "https://", "file:"))
        return Image(Path(source) if paths and not is_url else source)
    raise InvalidRequest(f"{where} should be a path, bytes or a data URL.", where)


def read_file(source: object, where: str, *, paths: bool) -> File:
    if isinstance(source, File):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return File(bytes(source))
    if isinstance(source, str) and (source[:5].lower() == "data:" or not paths):
        return File(source)
    if isinstance(source, str | os.PathLike):
        return File(Path(source), Path(source).name)
    raise InvalidRequest(f"{where} should be a path, bytes or a data URL.", where)


def _message(item: object, where: str, paths: bool, is_newest: bool) -> Message:
    fields = _mapping(item, where)
    for key, value in fields.items():
        if value is not None and key not in _READ and key not in _REASONING and key not in _ECHOED:
            refusal = Unsupported(f"{where}.{key} is not supported.", f"{where}.{key}")
            notices.ignore(f"messages.{key}", refusal)
    role = _text(fields.get("role"), f"{where}.role").lower()
    role = "system" if role == "developer" else role
    if role not in get_args(Role):
        roles = ", ".join(get_args(Role))
        raise InvalidRequest(f"{where}.role should be one of {roles}.", f"{where}.role")
    parts: list[Part] = [
        read_image(image, f"{where}.images[{i}]", paths=paths)
        for i, image in enumerate(_list(fields.get("images"), f"{where}.images"))
    ]
    content = fields.get("content")
    if isinstance(content, str):
        parts += [content] if content else []
    elif content is None and role != "assistant" and not parts:
        raise InvalidRequest(f"{where}.content is required.", f"{where}.content")
    else:
        listed = _list(content, f"{where}.content", "text or a list of parts")
        read = (_part(part, f"{where}.content[{i}]", paths) for i, part in enumerate(listed))
        parts += (_readable(part, is_newest) for part in read)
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


def _readable(part: Part | Unreadable, is_newest: bool) -> Part:
    if not isinstance(part, Unreadable):
        return part
    if is_newest:
        raise part.refusal
    return placeholder(part.kind, part.refusal, "Corral cannot show it to a model.")


def _part(item: object, where: str, paths: bool) -> Part | Unreadable:
    if isinstance(item, str | File | Unreadable):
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
        case "file" if isinstance(file := part.get("file"), Mapping):
            if isinstance(data := file.get("file_data"), str):
                return File(data, _text(file.get("filename") or "", f"{where}.file.filename"))
            cause = f"{where} is a file with no file_data. Send its content as a data URL."
            return Unreadable("file", Unsupported(cause, where))
        case other:
            cause = f"{where} has type {other!r:.100}; only text, image_url and file are supported."
            return Unreadable.of(other, Unsupported(cause, where))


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
