"""A worker's operating-system process: its start, its log and its end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import re
import secrets
import sys
import tempfile
from collections import deque
from pathlib import Path

from corral.core.errors import EngineError, StorageError
from corral.engine.launch import Launch, wheel_params
from corral.engine.probe import CHILD_COMMAND, child_environment, describe_exit, order
from corral.engine.scratch import Scratch
from corral.engine.wire import Wire

log = logging.getLogger("corral.engine")

_TAIL_LINES = 12
# A socket's path may have about 100 bytes.
_LONGEST_SOCKET_PARENT = 60
_STAMP = re.compile(r"^\d+\.\d\d\.\d{3}\.\d{3} ")


class Process:
    """Use `start`. The process ends with `stop`, or with its parent."""

    wire: Wire

    def __init__(self, child: asyncio.subprocess.Process, folders: list[Scratch]) -> None:
        self.pid = child.pid
        self.slot_folder = folders[1].path
        self._child = child
        self._folders = folders
        self._lines: deque[str] = deque(maxlen=200)
        self._killed_for: str | None = None
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, launch: Launch, kernels: Path | None, home: Path) -> Process:
        folders: list[Scratch] = []
        try:
            folders.append(Scratch(_socket_parent()))
            folders.append(Scratch(home / "run"))
            child = await asyncio.create_subprocess_exec(
                *CHILD_COMMAND,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=child_environment(),
                # Ctrl-C in a terminal is for the parent to act on.
                start_new_session=True,
            )
        except BaseException as error:
            for folder in folders:
                folder.remove()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot start the engine: {error}.") from error
            raise
        process = cls(child, folders)
        try:
            await process._load(launch, kernels)
        except BaseException:
            await process.stop()
            raise
        return process

    @property
    def alive(self) -> bool:
        return self._child.returncode is None and self._killed_for is None

    def kill(self, reason: str) -> None:
        """End it now. `reason` becomes the error of the requests that it was serving."""
        if self.alive:
            self._killed_for = reason
            with contextlib.suppress(ProcessLookupError):
                self._child.kill()

    async def stop(self) -> None:
        # It holds nothing worth saving, and a polite exit would wait for its clients.
        self.kill("The model was unloaded.")
        await asyncio.shield(self.ended)

    async def failure(self) -> EngineError:
        """Why a connection to it was lost."""
        await asyncio.wait([self.ended], timeout=2)
        code = self._child.returncode
        if self._killed_for or code is None:
            return EngineError(self._killed_for or "The engine dropped a connection.", self.tail)
        hint = " The system may have run out of memory." if code == -9 else ""
        return EngineError(f"The engine {describe_exit(code)}.{hint}", self.tail)

    @property
    def tail(self) -> str:
        return "\n".join(list(self._lines)[-_TAIL_LINES:])

    async def _load(self, launch: Launch, kernels: Path | None) -> None:
        assert self._child.stdin
        assert self._child.stdout
        key = secrets.token_urlsafe(32)
        on_tcp = sys.platform == "win32"
        host = "127.0.0.1" if on_tcp else str(self._folders[0].path / "engine.sock")
        params = wheel_params(launch, host, key, self.slot_folder)
        self._child.stdin.write(order(kernels, params=params))
        answer = await self._child.stdout.readline()
        if not answer:
            failure = await self.failure()
            cause = self._first_error() or failure.cause
            raise EngineError(f"The model failed to load: {cause}", failure.log)
        port = json.loads(answer)["address"].rpartition(":")[2]
        self.wire = Wire((host, int(port)) if on_tcp else host, key)

    def _first_error(self) -> str | None:
        """The engine's later errors only say that an earlier step failed."""
        line = next((line for line in self._lines if line.startswith("E ")), None)
        return line and re.sub(r"^E (srv|cmn)? *\w+: ", "", line)

    async def _watch(self) -> None:
        assert self._child.stderr
        pending = b""
        try:
            while block := await self._child.stderr.read(1 << 16):
                *lines, pending = (pending[-1000:] + block).split(b"\n")
                for line in lines:
                    self._record(line)
            self._record(pending)
            await self._child.wait()
        finally:
            for folder in self._folders:
                folder.remove()

    def _record(self, raw: bytes) -> None:
        if line := _STAMP.sub("", raw[:500].decode(errors="replace").strip()):
            self._lines.append(line)
            log.debug("[%d] %s", self.pid, line)


def _socket_parent() -> Path:
    folder = tempfile.gettempdir()
    too_long = sys.platform != "win32" and len(folder.encode()) > _LONGEST_SOCKET_PARENT
    return Path("/tmp" if too_long else folder)
