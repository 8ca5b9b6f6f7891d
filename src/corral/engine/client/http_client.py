"""HTTP to one worker. Streamed events are handed on as they arrive, with no task in between.

On a CPU this code takes its time from the engine, so a token costs one callback and one parse.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

import httptools
import orjson

# Takes one event of a stream, and says whether to go on.
Listener: TypeAlias = Callable[[Any], bool]


class Refused(Exception):
    """The engine answered with an error."""

    def __init__(self, status: int, body: Any) -> None:
        error = body.get("error") if isinstance(body, dict) else None
        super().__init__(error.get("message") if isinstance(error, dict) else f"status {status}")
        self.status = status


class HttpClient:
    """Raises `Refused`, or `OSError` if the connection is lost."""

    def __init__(self, address: str | tuple[str, int], key: str) -> None:
        self._address = address
        # The engine drops some connections that are reused right after a stream.
        self._headers = f"Host: localhost\r\nAuthorization: Bearer {key}\r\nConnection: close\r\n"
        self._open: set[_Exchange] = set()
        self._is_closed = False

    def close(self) -> None:
        """For when the engine has ended. Over TCP, a connection may never hear of that."""
        self._is_closed = True
        for exchange in self._open:
            exchange.connection_lost(None)

    async def call(
        self, path: str, body: Any = None, listener: Listener | None = None, *, raw: bool = False
    ) -> Any:
        """The answer's JSON, its `raw` bytes or, given a listener, nothing. Leaving ends the
        engine's work."""
        content = b"" if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        head = (
            f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n{self._headers}"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
        )
        loop = asyncio.get_running_loop()
        if self._is_closed:
            # Another program may have its port by now.
            raise ConnectionRefusedError("the engine has ended")
        exchange = _Exchange(loop.create_future(), listener, raw)
        try:
            if isinstance(self._address, str):
                transport, _ = await loop.create_unix_connection(lambda: exchange, self._address)
            else:
                transport, _ = await loop.create_connection(lambda: exchange, *self._address)
        except asyncio.CancelledError:
            # The half-made connection is closed, and nobody would hear of its loss.
            if not exchange.outcome.cancel():
                exchange.outcome.exception()
            raise
        self._open.add(exchange)
        try:
            if self._is_closed:
                exchange.connection_lost(None)
            transport.write(head.encode() + content)
            return await exchange.outcome
        finally:
            try:
                if listener and not exchange.over.is_set():
                    # The engine hangs up once it has dropped the request, so its slot is then
                    # idle. What is sent to a busy slot may be reordered, or never answered.
                    transport.write_eof()
                    await exchange.over.wait()
            finally:
                self._open.remove(exchange)
                transport.abort()


class _Exchange(asyncio.Protocol):
    def __init__(self, outcome: asyncio.Future[Any], listener: Listener | None, raw: bool) -> None:
        self.outcome = outcome
        self.over = asyncio.Event()
        self._listener, self._raw = listener, raw
        self._parser: Any = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._status = 0

    def data_received(self, data: bytes) -> None:
        try:
            if not self.outcome.done():
                self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            # The parser wraps what its callbacks raise.
            self._fail(error.__context__ or error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail(ConnectionResetError("the engine closed the connection"))
        self._parser = None
        self.over.set()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._body += data
        if self._listener is None or self._status != 200:
            return
        *records, self._body = self._body.split(b"\n\n")
        for record in records:
            if self.outcome.done() or not record.startswith(b"data: {"):
                continue
            event = orjson.loads(record[6:])
            if "error" in event:
                raise Refused(event["error"].get("code", 500), event)
            if not self._listener(event):
                self.outcome.set_result(None)

    def on_message_complete(self) -> None:
        self.over.set()
        if self._raw and self._status == 200:
            body: Any = self._body
        else:
            body = orjson.loads(self._body) if self._body.startswith((b"{", b"[")) else None
        if self._status != 200:
            raise Refused(self._status, body)
        if not self.outcome.done():
            self.outcome.set_result(body)

    def _fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)
