"""What a worker's process says: its one answer, its log, and that it has exited.

asyncio's own `Process.wait` also waits for the pipes, which all that a script starts holds open.
"""

from __future__ import annotations

import asyncio
import logging
import re
from collections import deque
from typing import cast

log = logging.getLogger("corral.engine")

_STAMP = re.compile(r"^\d+\.\d\d\.\d{3}\.\d{3} ")
_STDOUT, _STDERR = 1, 2


class Pipes(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.answers = asyncio.StreamReader()
        self.lines: deque[str] = deque(maxlen=200)
        self.exited = asyncio.Event()
        self.log_closed = asyncio.Event()
        self._pending = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._child = cast(asyncio.SubprocessTransport, transport)

    def send(self, order: bytes) -> None:
        cast(asyncio.WriteTransport, self._child.get_pipe_transport(0)).write(order)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDOUT:
            self.answers.feed_data(data)
            return
        *lines, self._pending = (self._pending[-1000:] + data).split(b"\n")
        for line in lines:
            self._record(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDOUT:
            self.answers.feed_eof()
        elif fd == _STDERR:
            self._record(self._pending)
            self.log_closed.set()

    def process_exited(self) -> None:
        self.exited.set()

    def _record(self, raw: bytes) -> None:
        if line := _STAMP.sub("", raw[:500].decode(errors="replace").strip()):
            self.lines.append(line)
            log.debug("[%d] %s", self._child.get_pid(), line)
