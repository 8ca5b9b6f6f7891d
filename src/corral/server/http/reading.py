"""Reads a request's body, within limits."""

from __future__ import annotations

import asyncio
import logging
import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import orjson
from starlette.requests import Request

from corral.core.checks.json_size import JsonCounter
from corral.core.checks.validation import validated
from corral.core.configuration.settings import Settings
from corral.core.util.tasks import in_named_thread
from corral.core.util.units import format_bytes
from corral.server.http.bodies import Body
from corral.server.http.dialect import SMALL_BYTES, Route
from corral.server.http.json_shape import check_shape
from corral.server.http.problems import HttpError

log = logging.getLogger("corral.server")

_SMALL_VALUES = 2000
_HIGH, _LOW = rb"d[89ab][0-9a-f]{2}", rb"d[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(
    rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW), re.IGNORECASE
)


async def read_fields(http: Request, settings: Settings) -> dict[str, Any]:
    fields = await parse_json(await read_body(http, settings))
    if settings.log_prompts:
        log.info("%s asks %r", http.scope.get("request_id"), fields)
    return fields


async def as_body(route: Route, fields: dict[str, Any]) -> Body:
    assert route.shape
    validate = partial(validated, route.shape, fields)
    return validate() if _is_small(fields) else await in_named_thread("bodies", validate)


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


async def read_body(http: Request, settings: Settings) -> bytearray:
    """JSON that is cheap to parse. What is not is refused as it arrives."""
    too_large = HttpError(
        413, f"The request's body is over {format_bytes(settings.max_body)}, the setting max_body."
    )
    announced = http.headers.get("content-length", "")
    if announced.isdecimal() and int(announced) > settings.max_body:
        raise too_large
    content, counter = bytearray(), JsonCounter("The request")
    async for block in blocks(http, settings.client_timeout):
        if len(content) + len(block) > settings.max_body:
            raise too_large
        counter.add(block)
        content += block
    return content


async def parse_json(content: bytearray) -> dict[str, Any]:
    parse = partial(_parsed, content)
    return parse() if len(content) < SMALL_BYTES else await in_named_thread("bodies", parse)


def _parsed(content: bytearray) -> dict[str, Any]:
    try:
        fields = orjson.loads(memoryview(content)[len(BOM_UTF8) * content.startswith(BOM_UTF8) :])
    except orjson.JSONDecodeError as error:
        if "surrogate" in error.msg and (mended := _with_whole_characters(content)) != content:
            return _parsed(mended)
        raise HttpError(400, f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The request's body should be a JSON object.")
    check_shape(fields)
    return fields


def _with_whole_characters(content: bytearray) -> bytearray:
    """JavaScript cuts a string in the middle of an emoji, and then sends it in every later turn."""
    # Escaped backslashes stand aside meanwhile, as a byte that no UTF-8 holds.
    if b"\xff" in content:
        return content
    mended = _LONE_SURROGATE.sub(rb"\\ufffd", content.replace(b"\\\\", b"\xff"))
    return bytearray(mended.replace(b"\xff", b"\\\\"))


def _is_small(fields: dict[str, Any]) -> bool:
    unseen: list[Any] = [fields]
    room = _SMALL_VALUES
    while unseen:
        if isinstance(value := unseen.pop(), dict | list):
            if (room := room - len(value)) < 0:
                return False
            unseen += value.values() if isinstance(value, dict) else value
    return True
