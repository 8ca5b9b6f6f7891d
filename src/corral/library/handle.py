"""One caller's hold on a model: its work in flight, and its share in keeping the model loaded."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from corral.core.errors import Unavailable
from corral.core.progress import Progress
from corral.library.portal import Portal
from corral.runtime.runtime import Runtime
from corral.runtime.spec import Spec
from corral.runtime.workers.status_files import Status

T = TypeVar("T")

_holders: Counter[tuple[Runtime, str]] = Counter()


class Handle:
    """Its coroutines run on the portal's loop."""

    def __init__(self, portal: Portal, runtime: Runtime, spec: Spec) -> None:
        self.portal = portal
        self.runtime = runtime
        self.spec = spec
        self._closed = False
        self._hold = spec.hold()
        self._running: dict[asyncio.Task[Any], object] = {}
        _holders[runtime, spec.label] += 1

    @classmethod
    async def open(
        cls, portal: Portal, reference: str, settings: Mapping[str, Any], progress: Progress
    ) -> Handle:
        runtime = portal.runtime()
        settings = {"keep_alive": math.inf, **settings}
        # A mistyped setting should not cost a download.
        if draft := runtime.config.for_model(reference, settings).draft:
            await runtime.obtain(draft, progress)
        handle = cls(
            portal, runtime, runtime.specify(await runtime.obtain(reference, progress), settings)
        )
        try:
            await runtime.load(handle.spec)
        except BaseException:
            await handle.close()
            raise
        return handle

    @property
    def status(self) -> Status | None:
        """Of its worker, while it has one."""
        return self.runtime.status().of(self.spec)

    @property
    def slots(self) -> int:
        worker = self.status
        return worker.slots if worker else self.spec.load.slots or 8

    async def do(self, work: Callable[[Runtime, Spec], Awaitable[T]], reader: object = None) -> T:
        """`reader` is the thread or task that reads this work as a stream, if one does."""
        if self._closed:
            raise Unavailable(f"{self.spec.name} is closed. Load it again.")
        task = asyncio.ensure_future(work(self.runtime, self.spec))
        self._running[task] = reader
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller and caller.cancelling():
                raise
            raise Unavailable(f"{self.spec.name} was closed in mid-reply.") from None
        finally:
            del self._running[task]

    async def close(self, closer: object = None, *, drain: bool = False) -> None:
        """Refuse new work, let the rest finish if `drain`, and unload unless others hold on."""
        if self._closed:
            return
        self._closed = True
        try:
            # Whoever closes the model has stopped reading its own streams.
            others = [task for task, reader in self._running.items() if reader != closer]
            if drain and others:
                await asyncio.wait(others, timeout=self.runtime.config.settings.drain_timeout)
        finally:
            for task in self._running:
                task.cancel()
            self._hold.close()
            _holders[self.runtime, self.spec.label] -= 1
            if not _holders[self.runtime, self.spec.label]:
                await self.runtime.release(self.spec)
