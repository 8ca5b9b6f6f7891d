"""A JSON answer of any size, which is encoded and sent in parts so that other requests go on."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from itertools import islice
from typing import Self

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from corral.server.http.dialect import dumps

_ITEMS_IN_PART = 256
_PART_BYTES = 1 << 18


class JsonResponse(Response):
    media_type = "application/json"

    def __init__(self, parts: list[bytes]) -> None:
        super().__init__(headers={"content-length": str(sum(map(len, parts)))})
        self._parts = parts

    @classmethod
    async def of(cls, content: object) -> Self:
        """In `content` and its fields, an iterator stands for a list, and is run here."""
        parts, part = [], bytearray()
        for piece in _pieces(content):
            if len(part) >= _PART_BYTES:
                parts.append(bytes(part))
                part.clear()
                await asyncio.sleep(0)
            part += piece
        return cls([*parts, bytes(part)])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for left, part in zip(range(len(self._parts))[::-1], self._parts, strict=True):
            await send({"type": "http.response.body", "body": part, "more_body": left > 0})
            if left:
                await asyncio.sleep(0)


def _is_long(value: object) -> bool:
    return isinstance(value, Iterator) or (isinstance(value, list) and len(value) > _ITEMS_IN_PART)


def _pieces(value: object) -> Iterator[bytes]:
    if isinstance(value, dict) and any(map(_is_long, value.values())):
        for at, (name, field) in enumerate(value.items()):
            yield (b"," if at else b"{") + dumps(name) + b":"
            yield from _pieces(field)
        yield b"}"
    elif isinstance(value, list | Iterator) and _is_long(value):
        items, comma = iter(value), b""
        yield b"["
        while some := list(islice(items, _ITEMS_IN_PART)):
            yield comma + dumps(some)[1:-1]
            comma = b","
        yield b"]"
    else:
        yield dumps(value)
