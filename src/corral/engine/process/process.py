"""A worker's operating-system process: its start, its load and its end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import secrets
import signal
import sys
import tempfile
from functools import cached_property
from pathlib import Path

from corral.core.errors import EngineError, InvalidSetting, StorageError
from corral.core.util.processes import apart
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import CHILD_COMMAND, child_environment, order
from corral.engine.client.http_client import HttpClient, Refused
from corral.engine.hooks.board import Board
from corral.engine.process.exits import NO_MEMORY_EXITS, describe_exit, is_crash
from corral.engine.process.launch import Endpoint, Launch, binary_command, wheel_params
from corral.engine.process.pipes import Pipes
from corral.engine.process.scratch import Scratch, with_room
from corral.engine.process.stall import stalled
from corral.engine.process.usage import Family, family_of
from corral.engine.process.windows_job import end_with_this_process

_TAIL_LINES = 12
# A socket's path may have about 100 bytes.
_LONGEST_SOCKET_PARENT = 60
# The log closes once all below a script have freed their memory, unless one has left its group.
_LOG_CLOSE_SECONDS = 5
_STALL_SECONDS = 120.0
_NO_MEMORY = re.compile(
    r"out of memory|OutOf\w*Memory|bad_alloc|insufficient memory|cannot allocate memory"
    r"|(failed|unable) to allocate|memory allocation .*failed",
    re.I,
)


class WorkerDied(EngineError):
    """A running worker's process has ended. The pool starts another."""


class OutOfMemory(EngineError):
    """A load failed for lack of memory. A smaller plan may work."""


class Crashed(EngineError):
    """A load ended with a signal."""


class Interrupted(Crashed):
    """A load was stopped, or ended with a signal that only comes from outside."""


class Process:
    """Use `start`. The process ends with `stop`, or with its parent."""

    http: HttpClient

    def __init__(
        self, child: asyncio.SubprocessTransport, pipes: Pipes, folders: list[Scratch]
    ) -> None:
        self.pid = child.get_pid()
        self.slot_folder = folders[1].path
        self._child = child
        self._pipes = pipes
        self._folders = folders
        self._killed_for: str | None = None
        self.board: Board | None = None
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(cls, engine: Engine, launch: Launch, home: Path) -> Process:
        folders: list[Scratch] = []
        try:
            folders.append(Scratch(with_room(_socket_parent())))
            folders.append(Scratch(with_room(home / "run")))
            child, pipes = await asyncio.get_running_loop().subprocess_exec(
                Pipes,
                *CHILD_COMMAND,
                env=child_environment(gpus=engine.may_use_gpus and launch.plan.gpu_layers > 0),
                **apart(),
            )
            end_with_this_process(child.get_pid())
        except BaseException as error:
            for folder in folders:
                folder.remove()
            if isinstance(error, OSError):
                raise StorageError(f"Cannot start the engine: {error}.") from error
            raise
        process = cls(child, pipes, folders)
        try:
            await process._load(engine, launch)
        except BaseException:
            await process.stop()
            raise
        return process

    @property
    def alive(self) -> bool:
        return self._child.get_returncode() is None and self._killed_for is None

    @cached_property
    def family(self) -> Family:
        """Once it has loaded: itself and, if it is a script, the real server below it."""
        return family_of(self.pid)

    def allow_drafts(self, slot: int, allowed: bool) -> None:
        """Without the hook `drafts`, a worker that speculates always does."""
        if self.board is not None:
            self.board.no_drafts[slot] = not allowed

    def kill(self, reason: str) -> None:
        """End it now. `reason` becomes the error of the requests that it was serving."""
        if self.alive:
            self._killed_for = reason
            self._kill_group()

    async def stop(self) -> None:
        # It holds nothing worth saving, and a polite exit would wait for its clients.
        self.kill("The model was unloaded.")
        await asyncio.shield(self.ended)

    async def failure(self) -> EngineError:
        """Why a connection to it was lost."""
        await asyncio.wait([self.ended], timeout=2)
        code = self._child.get_returncode()
        if self._killed_for:
            return WorkerDied(self._killed_for, self.tail)
        if code is None:
            return EngineError("The engine dropped a connection.", self.tail)
        hint = " The system may have run out of memory." if code in NO_MEMORY_EXITS else ""
        return WorkerDied(f"The engine {describe_exit(code)}.{hint}", self.tail)

    @property
    def tail(self) -> str:
        return "\n".join(list(self._pipes.lines)[-_TAIL_LINES:])

    async def _load(self, engine: Engine, launch: Launch) -> None:
        host = (
            "127.0.0.1" if sys.platform == "win32" else str(self._folders[0].path / "engine.sock")
        )
        gpus = tuple(device.name for device in launch.plan.devices[1:] if launch.plan.gpu_layers)
        key = secrets.token_urlsafe(32)
        endpoint = Endpoint(host, key, self._folders[0].path, self.slot_folder, gpus)
        watchdog = asyncio.create_task(self._kill_if_stalled(launch))
        try:
            load = self._load_binary if engine.program else self._load_wheel
            if not await load(engine, launch, endpoint):
                raise await self._load_failure(engine)
            await self._check_stretch(launch)
        except (OSError, Refused) as error:
            raise EngineError(f"The model failed to load: {error}.", self.tail) from error
        finally:
            watchdog.cancel()

    async def _load_wheel(self, engine: Engine, launch: Launch, endpoint: Endpoint) -> bool:
        shared = endpoint.private_folder / "board"
        self.board = Board.create(shared) if engine.hooks else None
        params = wheel_params(launch, endpoint)
        self._pipes.send(
            order(
                engine.kernels,
                engine.build,
                params=params,
                own_kernels=engine.own_kernels,
                exact_gelu=launch.files.header.architecture == "bert",
                hooks=engine.hooks,
                board=shared,
            )
        )
        if not (line := await self._pipes.answers.readline()):
            return False
        answer = json.loads(line)
        port = answer["address"].rpartition(":")[2]
        on_tcp = sys.platform == "win32"
        self.http = HttpClient(
            (endpoint.host, int(port)) if on_tcp else endpoint.host, endpoint.key
        )
        return True

    async def _load_binary(self, engine: Engine, launch: Launch, endpoint: Endpoint) -> bool:
        self._pipes.send(order(None, command=binary_command(engine, launch, endpoint)))
        self.http = HttpClient(endpoint.host, endpoint.key)
        pause = 0.01
        while self.alive:
            # There is no socket at first, and then a 503 until the model is loaded.
            with contextlib.suppress(OSError, Refused):
                await self.http.call("/health")
                return True
            await asyncio.sleep(pause := min(pause * 1.1, 0.25))
        return False

    async def _kill_if_stalled(self, launch: Launch) -> None:
        await stalled(self.pid, seconds := min(_STALL_SECONDS, launch.stall_seconds))
        self.kill(f"The engine neither computed nor read anything for {seconds:g} seconds.")

    async def _load_failure(self, engine: Engine) -> EngineError:
        failure = await self.failure()
        if self._killed_for:
            return Interrupted(f"The model failed to load: {failure.cause}", failure.log)
        # A warning may tell of an allocation that the engine then managed without.
        lines = (line for line in self._pipes.lines if not line.startswith("W "))
        code = self._child.get_returncode() or 0
        short = code in NO_MEMORY_EXITS or any(map(_NO_MEMORY.search, lines))
        # Some releases crash when they cannot make a context, before their log is written.
        crashed = engine.program is not None and code == -signal.SIGSEGV
        short |= crashed and self._first_error() is None
        cause = self._first_error() or failure.cause
        kind: type[EngineError] = OutOfMemory if short else EngineError
        if not short and is_crash(code):
            kind = Crashed
        elif not short and code < 0:
            kind = Interrupted
        return kind(f"The model failed to load: {cause}", failure.log)

    async def _check_stretch(self, launch: Launch) -> None:
        """The engine caps a slot at what it takes for the trained length, and only logs that."""
        if launch.settings.rope_scale:
            granted = (await self.http.call("/props"))["default_generation_settings"]["n_ctx"]
            if granted < launch.plan.context:
                raise InvalidSetting(
                    f"rope_scale: the engine stretches this model to {granted:,} tokens, not "
                    f"{launch.plan.context:,}. Lower `ctx`, or raise `rope_scale`."
                )

    def _first_error(self) -> str | None:
        """The engine's later errors only say that an earlier step failed."""
        line = next((line for line in self._pipes.lines if line.startswith("E ")), None)
        return line and re.sub(r"^E (srv|cmn)? *\w+: ", "", line)

    async def _watch(self) -> None:
        try:
            await self._pipes.exited.wait()
            self._kill_group()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._pipes.log_closed.wait(), _LOG_CLOSE_SECONDS)
        finally:
            self._child.close()
            if hasattr(self, "http"):
                self.http.close()
            for folder in self._folders:
                folder.remove()

    def _kill_group(self) -> None:
        """A binary may be a script, with the real server below it."""
        # macOS refuses a group that holds only the dead.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._child.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)


def _socket_parent() -> Path:
    folder = tempfile.gettempdir()
    too_long = sys.platform != "win32" and len(folder.encode()) > _LONGEST_SOCKET_PARENT
    return Path("/tmp" if too_long else folder)
