"""The loaded models. A worker either covers a request's needs, or is replaced once it drains.

Those who need a load wait in one line. Its head may evict: the victim takes no new work, which
then joins the line behind, and finishes what it has. So nothing is cut, and no model starves.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_

from corral.core.errors import Unavailable
from corral.engine.process.launch import Files
from corral.planner.plan import Needs
from corral.runtime.spec import Spec
from corral.runtime.workers.loaded_model import LoadedModel
from corral.runtime.workers.status import ModelStatus, PoolStatus

log = logging.getLogger("corral")

_LONGEST_BACKOFF_SECONDS = 30


@dataclass(eq=False, slots=True)
class _Waiter:
    spec: Spec
    needs: Needs
    lease: asyncio.Future[LoadedModel]


@dataclass(frozen=True, slots=True)
class Crash:
    model: str
    cause: str
    streak: int
    """Workers in a row that died without finishing a reply."""
    retry_at: float


class Pool:
    def __init__(self, load: Callable[[Pool, Spec, Needs], Awaitable[LoadedModel]]) -> None:
        self._load = load
        self.models: dict[str, LoadedModel] = {}
        self.crashes: dict[str, Crash] = {}
        self.loads = self.crash_count = 0
        self._waiting: list[_Waiter] = []
        self._dispatcher: asyncio.Task[None] | None = None
        self._supervisors: dict[LoadedModel, asyncio.Task[None]] = {}
        self._released = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def lease(self, spec: Spec, needs: Needs) -> AsyncIterator[LoadedModel]:
        loaded = await self._acquire(spec, needs | Needs(spec.context))
        try:
            yield loaded
        finally:
            self._release(loaded)

    async def files(self, spec: Spec) -> Files:
        """The model's checked files, with no need to load it."""
        loaded = self.models.get(spec.key)
        if loaded and loaded.spec.loads_like(spec):
            return loaded.worker.launch.files
        return await asyncio.to_thread(spec.files)

    async def unload(self, *keys: str) -> None:
        """Take no more work for these models, let what runs finish, and stop their workers."""
        leaving = [self.models[key] for key in keys if key in self.models]
        for loaded in leaving:
            loaded.retiring |= loaded.worker.process.alive
        for loaded in leaving:
            supervisor = self._supervisors.get(loaded)
            while loaded.leases and loaded.worker.process.alive:
                self._released.clear()
                await self._released.wait()
            if loaded.worker.process.alive:
                await loaded.stop()
            if supervisor:
                await asyncio.shield(supervisor)

    def status(self) -> PoolStatus:
        models = (
            ModelStatus(loaded.spec, loaded.status, loaded.leases > 0, loaded.last_used)
            for loaded in self.models.values()
        )
        return PoolStatus(tuple(models), self.loads, self.crash_count, tuple(self.troubles()))

    def troubles(self) -> list[str]:
        """What is wrong with the workers at this moment."""
        hung = [r.spec.name for r in self.models.values() if r.watchdog.worried]
        failing = [crash for crash in self.crashes.values() if crash.retry_at > time.monotonic()]
        return [f"{name} makes no progress." for name in hung] + [
            f"{crash.model} keeps crashing. {crash.cause}" for crash in failing
        ]

    async def close(self) -> None:
        """Stop every worker now."""
        self._closed = True
        if self._dispatcher:
            self._dispatcher.cancel()
            await asyncio.wait([self._dispatcher])
        _fail(self._waiting, Unavailable("Corral is shutting down."))
        for loaded in self.models.values():
            loaded.retiring = True
            if loaded.leases:
                loaded.worker.process.kill("Corral shut down before the reply was finished.")
        await self.unload(*self.models)

    async def _acquire(self, spec: Spec, needs: Needs) -> LoadedModel:
        loaded = self.models.get(spec.key)
        if loaded and not loaded.worker.process.alive:
            await asyncio.shield(self._supervisors[loaded])
        if (crash := self.crashes.get(spec.key)) and crash.retry_at > time.monotonic():
            await asyncio.sleep(crash.retry_at - time.monotonic())
        if self._closed:
            raise Unavailable("Corral is shutting down.")
        loaded = self.models.get(spec.key)
        if loaded and loaded.serves(spec, needs):
            loaded.acquire(spec)
            return loaded
        waiter = _Waiter(spec, needs, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        if not self._dispatcher or self._dispatcher.done():
            self._dispatcher = asyncio.create_task(self._dispatch())
        try:
            return await waiter.lease
        except asyncio.CancelledError:
            if not waiter.lease.cancelled() and not waiter.lease.exception():
                self._release(waiter.lease.result())
            raise
        finally:
            self._waiting.remove(waiter)

    def _release(self, loaded: LoadedModel) -> None:
        loaded.release()
        self._released.set()

    def _waiting_for(self, spec: Spec) -> list[_Waiter]:
        alike = (w for w in self._waiting if w.spec.key == spec.key and w.spec.loads_like(spec))
        return [waiter for waiter in alike if not waiter.lease.done()]

    async def _dispatch(self) -> None:
        """Load for the longest waiter, then hand the worker to all whom it serves."""
        while head := next((w for w in self._waiting if not w.lease.done()), None):
            spec, old = head.spec, self.models.get(head.spec.key)
            await self.unload(spec.key)
            # Needs only add up, or two kinds of request would replace each other's worker forever.
            kept = old.needs if old and old.spec.loads_like(spec) else Needs()
            needs = reduce(or_, (waiter.needs for waiter in self._waiting_for(spec)), kept)
            try:
                loaded = self.models[spec.key] = await self._load(self, spec, needs)
            except Exception as error:
                _fail(self._waiting_for(spec), error)
                continue
            self.loads += 1
            loaded.acquire(spec)
            for waiter in self._waiting_for(spec):
                if loaded.worker.plan.covers(waiter.needs):
                    loaded.acquire(waiter.spec)
                    waiter.lease.set_result(loaded)
            loaded.release()
            self._supervisors[loaded] = asyncio.create_task(self._supervise(loaded))

    async def _supervise(self, loaded: LoadedModel) -> None:
        spec, process = loaded.spec, loaded.worker.process
        try:
            await loaded.supervise()
            earlier = self.crashes.pop(spec.key, None)
            if not loaded.retiring:
                failure = await process.failure()
                streak = earlier.streak + 1 if earlier and not loaded.worker.has_served else 1
                retry_at = time.monotonic() + backoff_seconds(streak)
                self.crashes[spec.key] = Crash(spec.name, failure.cause, streak, retry_at)
                self.crash_count += 1
                log.warning("%s: %s", spec.name, failure.cause)
        finally:
            del self._supervisors[loaded], self.models[spec.key]
            self._released.set()


def backoff_seconds(streak: int) -> float:
    """The first crash may be chance, and costs no wait."""
    return 0 if streak < 2 else min(2.0 ** (min(streak, 10) - 3), _LONGEST_BACKOFF_SECONDS)


def _fail(waiters: list[_Waiter], error: Exception) -> None:
    for waiter in waiters:
        if not waiter.lease.done():
            waiter.lease.set_exception(error)
