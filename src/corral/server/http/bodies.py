"""Reads a request's body, within limits, into a type that honours or refuses each field."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any, ClassVar, TypeAlias

import orjson
from pydantic import BaseModel, ConfigDict, model_validator
from starlette.requests import Request

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.sampling import Sampling
from corral.core.settings import Settings
from corral.core.units import format_bytes
from corral.core.validation import validated
from corral.server.http.problems import HttpError

Neutral: TypeAlias = dict[str, tuple[object, ...]]

_DEEPEST = 128


def _document(schema: dict[str, Any], shape: type[Body]) -> None:
    for name in sorted(shape.IGNORED):
        schema["properties"][name] = {"description": "Accepted. It cannot change the answer."}
    for name, values in shape.ONLY.items():
        schema["properties"][name] = {"enum": [*values, None]}


class Body(BaseModel):
    """An unknown field is refused by name, and a null is an absent field."""

    model_config = ConfigDict(
        extra="forbid", protected_namespaces=(), defer_build=True, json_schema_extra=_document
    )

    IGNORED: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the answer."""
    ONLY: ClassVar[Neutral] = {}
    """Fields that Corral cannot honour, each with the values at which it asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for name, value in fields.items():
            if value is None or name in cls.IGNORED:
                continue
            if name not in cls.ONLY:
                kept[name] = value
            elif value not in cls.ONLY[name]:
                neutral = json.dumps(cls.ONLY[name][0])
                raise Unsupported(f"{name} is not supported, except as {neutral}.", name)
        return kept


def read_sampling(values: Mapping[str, Any], spellings: Mapping[str, str]) -> Sampling:
    """`values` go by Corral's names. An error uses the caller's, from `spellings`."""
    reads_only = values.get("max_tokens") == 0
    try:
        sampling = validated(Sampling, {**values, "max_tokens": None} if reads_only else values)
    except InvalidRequest as error:
        ours = (error.parameter or "").partition(".")[0]
        theirs = spellings.get(ours, ours)
        raise InvalidRequest(str(error).replace(ours, theirs, 1), theirs) from None
    return sampling.model_copy(update={"max_tokens": 0}) if reads_only else sampling


async def blocks(http: Request, seconds: float) -> AsyncIterator[bytes]:
    stream = http.stream()
    while True:
        try:
            async with asyncio.timeout(seconds):
                block = await anext(stream, None)
        except TimeoutError:
            raise HttpError(408, f"The request's body stalled for {seconds:g} s.") from None
        if block is None:
            return
        yield block


async def read_body(http: Request, settings: Settings) -> bytes:
    too_large = HttpError(
        413, f"The request's body is over {format_bytes(settings.max_body)}, the setting max_body."
    )
    content = bytearray()
    async for block in blocks(http, settings.client_timeout):
        content += block
        if len(content) > settings.max_body:
            raise too_large
    return bytes(content)


def parse_json(content: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The request's body should be a JSON object.")
    level: list[Any] = [fields]
    for _ in range(_DEEPEST):
        inner = (v for item in level for v in (item.values() if type(item) is dict else item))
        if not (level := [value for value in inner if type(value) in (dict, list)]):
            return fields
    raise HttpError(400, f"The request's JSON is nested over {_DEEPEST} levels deep.")
