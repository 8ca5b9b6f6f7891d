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
from corral.engine.launch import Files
from corral.planner.plan import Needs
from corral.runtime.resident import Resident
from corral.runtime.spec import Spec

log = logging.getLogger("corral")

_LONGEST_BACKOFF_SECONDS = 30


@dataclass(eq=False, slots=True)
class _Waiter:
    spec: Spec
    needs: Needs
    lease: asyncio.Future[Resident]


@dataclass(frozen=True, slots=True)
class Crash:
    model: str
    cause: str
    streak: int
    """Workers in a row that died without finishing a reply."""
    retry_at: float


class Pool:
    def __init__(self, load: Callable[[Pool, Spec, Needs], Awaitable[Resident]]) -> None:
        self._load = load
        self.residents: dict[str, Resident] = {}
        self.crashes: dict[str, Crash] = {}
        self.loads = self.crash_count = 0
        self._waiting: list[_Waiter] = []
        self._dispatcher: asyncio.Task[None] | None = None
        self._supervisors: dict[Resident, asyncio.Task[None]] = {}
        self._released = asyncio.Event()
        self._closed = False

    @asynccontextmanager
    async def lease(self, spec: Spec, needs: Needs) -> AsyncIterator[Resident]:
        resident = await self._acquire(spec, needs | Needs(spec.context))
        try:
            yield resident
        finally:
            self._release(resident)

    async def files(self, spec: Spec) -> Files:
        """The model's checked files, with no need to load it."""
        resident = self.residents.get(spec.key)
        if resident and resident.spec.loads_like(spec):
            return resident.worker.launch.files
        return await asyncio.to_thread(spec.files)

    async def unload(self, *keys: str) -> None:
        """Take no more work for these models, let what runs finish, and stop their workers."""
        leaving = [self.residents[key] for key in keys if key in self.residents]
        for resident in leaving:
            resident.retiring |= resident.worker.process.alive
        for resident in leaving:
            supervisor = self._supervisors.get(resident)
            while resident.leases and resident.worker.process.alive:
                self._released.clear()
                await self._released.wait()
            if resident.worker.process.alive:
                await resident.stop()
            if supervisor:
                await asyncio.shield(supervisor)

    def troubles(self) -> list[str]:
        """What is wrong with the workers at this moment."""
        hung = [r.spec.name for r in self.residents.values() if r.watchdog.worried]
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
        for resident in self.residents.values():
            resident.retiring = True
            if resident.leases:
                resident.worker.process.kill("Corral shut down before the reply was finished.")
        await self.unload(*self.residents)

    async def _acquire(self, spec: Spec, needs: Needs) -> Resident:
        resident = self.residents.get(spec.key)
        if resident and not resident.worker.process.alive:
            await asyncio.shield(self._supervisors[resident])
        if (crash := self.crashes.get(spec.key)) and crash.retry_at > time.monotonic():
            await asyncio.sleep(crash.retry_at - time.monotonic())
        if self._closed:
            raise Unavailable("Corral is shutting down.")
        resident = self.residents.get(spec.key)
        if resident and resident.serves(spec, needs):
            resident.acquire(spec)
            return resident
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

    def _release(self, resident: Resident) -> None:
        resident.release()
        self._released.set()

    def _waiting_for(self, spec: Spec) -> list[_Waiter]:
        alike = (w for w in self._waiting if w.spec.key == spec.key and w.spec.loads_like(spec))
        return [waiter for waiter in alike if not waiter.lease.done()]

    async def _dispatch(self) -> None:
        """Load for the longest waiter, then hand the worker to all whom it serves."""
        while head := next((w for w in self._waiting if not w.lease.done()), None):
            spec, old = head.spec, self.residents.get(head.spec.key)
            await self.unload(spec.key)
            # Needs only add up, or two kinds of request would replace each other's worker forever.
            kept = old.needs if old and old.spec.loads_like(spec) else Needs()
            needs = reduce(or_, (waiter.needs for waiter in self._waiting_for(spec)), kept)
            try:
                resident = self.residents[spec.key] = await self._load(self, spec, needs)
            except Exception as error:
                _fail(self._waiting_for(spec), error)
                continue
            self.loads += 1
            resident.acquire(spec)
            for waiter in self._waiting_for(spec):
                if resident.worker.plan.covers(waiter.needs):
                    resident.acquire(waiter.spec)
                    waiter.lease.set_result(resident)
            resident.release()
            self._supervisors[resident] = asyncio.create_task(self._supervise(resident))

    async def _supervise(self, resident: Resident) -> None:
        spec, process = resident.spec, resident.worker.process
        try:
            await resident.supervise()
            earlier = self.crashes.pop(spec.key, None)
            if not resident.retiring:
                failure = await process.failure()
                streak = earlier.streak + 1 if earlier and not resident.worker.has_served else 1
                retry_at = time.monotonic() + backoff_seconds(streak)
                self.crashes[spec.key] = Crash(spec.name, failure.cause, streak, retry_at)
                self.crash_count += 1
                log.warning("%s: %s", spec.name, failure.cause)
        finally:
            del self._supervisors[resident], self.residents[spec.key]
            self._released.set()


def backoff_seconds(streak: int) -> float:
    """The first crash may be chance, and costs no wait."""
    return 0 if streak < 2 else min(2.0 ** (min(streak, 10) - 3), _LONGEST_BACKOFF_SECONDS)


def _fail(waiters: list[_Waiter], error: Exception) -> None:
    for waiter in waiters:
        if not waiter.lease.done():
            waiter.lease.set_exception(error)
