"""Accepts connections, and drops those whose clients stall or take the room of others.

uvicorn has no timeout for headers or for a client that stops reading, and no way to shed idle
connections, so its protocol is extended here.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import socket
import sys
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from corral.core.checks import limits
from corral.core.util.units import format_bytes

log = logging.getLogger("corral.server")

_WANTED_FILES = 65_536
# In this time, a client that has just connected sends its request.
_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.02


class Connection(HttpToolsProtocol):
    """HTTP that hangs up on a client who takes `seconds` over a request's headers, or reads
    nothing for that long. A body that stalls is its reader's to refuse."""

    def __init__(self, link: socket.socket, seconds: float, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self._link, self._seconds = link, seconds
        self._heard_at = self.loop.time()
        self._head_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._write_watch: asyncio.TimerHandle | None = None

    @property
    def waiting_since(self) -> float:
        """Since when the next move has been the client's. Infinite while it is the server's."""
        if self._has_request:
            return self._heard_at if self.cycle.more_body else math.inf
        is_sending = self.transport and self.transport.get_write_buffer_size()
        return math.inf if is_sending else self._heard_at

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()
        else:
            # This ends the TLS handshake, which has the socket so far.
            with contextlib.suppress(OSError):
                self._link.shutdown(socket.SHUT_RDWR)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(self._seconds, self.drop)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._clear_deadline()
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.HEAD_BYTES and not self.transport.is_closing():
            most = format_bytes(limits.HEAD_BYTES)
            self.send_400_response(f"The request's address and headers are over {most}.")
        # Any byte stops uvicorn's own timer for an idle connection.
        if not (self._has_request or self._deadline):
            self._deadline = self.loop.call_later(self._seconds, self.drop)

    def on_headers_complete(self) -> None:
        self._note_progress()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._note_progress()
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._heard_at = self.loop.time()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_writing(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_watch:
            self._write_watch.cancel()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _note_progress(self) -> None:
        self._heard_at, self._head_bytes = self.loop.time(), 0
        self._clear_deadline()

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _watch_writing(self, before: int | None) -> None:
        if not (unsent := self.transport.get_write_buffer_size()):
            return
        if before is not None and unsent >= before:
            self.drop()
        else:
            self._write_watch = self.loop.call_later(self._seconds, self._watch_writing, unsent)


class Acceptor:
    """asyncio's own would accept until no descriptor is left for a model's file or its engine.

    This one holds `most` connections. Then the one that has waited longest for its client goes.
    """

    def __init__(
        self, connect: Callable[[socket.socket], Connection], most: float, **tls: Any
    ) -> None:
        self._connect, self._most, self._tls = connect, most, tls
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._said: set[str] = set()

    async def accept(self, listener: socket.socket) -> None:
        """Until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            await self._make_room()
            try:
                link, _ = await loop.sock_accept(listener)
            except ConnectionError:
                continue
            except OSError as error:
                self._warn_once(f"Cannot accept a connection: {error.strerror}.")
                await asyncio.sleep(_POLL_SECONDS)
                continue
            connection = self._connect(link)
            self._open[connection] = asyncio.create_task(self._hold(connection, link))

    async def _hold(self, connection: Connection, link: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        try:
            with contextlib.suppress(OSError):
                await loop.connect_accepted_socket(lambda: connection, link, **self._tls)
                await connection.closed
        finally:
            del self._open[connection]

    async def _make_room(self) -> None:
        while len(self._open) >= self._most:
            self._warn_once(
                f"{len(self._open)} connections are open, which is half of `ulimit -n`. "
                "Idle ones now give way to new ones."
            )
            idlest = min(self._open, key=lambda connection: connection.waiting_since)
            if asyncio.get_running_loop().time() - idlest.waiting_since > _GRACE_SECONDS:
                idlest.drop()
            await asyncio.wait([self._open[idlest]], timeout=_POLL_SECONDS)

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def room_for_connections() -> float:
    """Half of the files that this process may open, once it has asked for more."""
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return math.inf
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
