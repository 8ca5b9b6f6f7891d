"""Reads a request's body, within limits."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import orjson
from starlette.requests import Request

from corral.core.settings import Settings
from corral.core.units import format_bytes
from corral.core.validation import validated
from corral.server.http.bodies import Body
from corral.server.http.dialect import Route
from corral.server.http.problems import HttpError

log = logging.getLogger("corral.server")

_DEEPEST = 128


async def read_fields(http: Request, settings: Settings) -> dict[str, Any]:
    fields = parse_json(await read_body(http, settings))
    if settings.log_prompts:
        log.info("%s asks %r", http.scope.get("request_id"), fields)
    return fields


async def as_body(route: Route, fields: dict[str, Any]) -> Body:
    assert route.shape
    return validated(route.shape, fields)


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
