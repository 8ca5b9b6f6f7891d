"""The loaded models. A worker either covers a request's needs, or is replaced once it drains."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from corral.core.errors import Unavailable
from corral.engine.launch import Files
from corral.planner.plan import Needs
from corral.runtime.resident import Resident
from corral.runtime.spec import Spec


@dataclass(eq=False, slots=True)
class _Waiter:
    spec: Spec
    needs: Needs
    lease: asyncio.Future[Resident]


class Pool:
    def __init__(self, load: Callable[[Spec, Needs], Awaitable[Resident]]) -> None:
        self._load = load
        self.residents: dict[str, Resident] = {}
        self._waiting: list[_Waiter] = []
        self._dispatcher: asyncio.Task[None] | None = None
        self._released = asyncio.Event()

    @asynccontextmanager
    async def lease(self, spec: Spec, needs: Needs) -> AsyncIterator[Resident]:
        resident = await self._acquire(spec, needs)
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

    async def unload(self, key: str) -> None:
        """Take no more work for this model, let what runs finish, and stop its worker."""
        if resident := self.residents.get(key):
            resident.retiring = True
            while resident.leases:
                self._released.clear()
                await self._released.wait()
            await resident.worker.process.stop()
            if self.residents.get(key) is resident:
                del self.residents[key]

    async def close(self) -> None:
        """Stop every worker now."""
        if self._dispatcher:
            self._dispatcher.cancel()
            await asyncio.wait([self._dispatcher])
        self._fail(self._waiting, Unavailable("Corral is shutting down."))
        residents, self.residents = list(self.residents.values()), {}
        for resident in residents:
            resident.worker.process.kill("Corral shut down before the reply was finished.")
        for resident in residents:
            await resident.worker.process.stop()

    async def _acquire(self, spec: Spec, needs: Needs) -> Resident:
        resident = self.residents.get(spec.key)
        if resident and resident.serves(spec, needs):
            resident.leases += 1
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
        resident.leases -= 1
        self._released.set()

    async def _dispatch(self) -> None:
        """Load for the longest waiter, then hand the worker to all whom it serves."""
        while head := next((w for w in self._waiting if not w.lease.done()), None):
            try:
                await self.unload(head.spec.key)
                resident = self.residents[head.spec.key] = await self._load(head.spec, head.needs)
            except Exception as error:
                self._fail([w for w in self._waiting if w.spec == head.spec], error)
                continue
            for waiter in self._waiting:
                wanted = waiter.spec.key == head.spec.key and not waiter.lease.done()
                if wanted and (waiter is head or resident.serves(waiter.spec, waiter.needs)):
                    resident.leases += 1
                    waiter.lease.set_result(resident)

    def _fail(self, waiters: list[_Waiter], error: Exception) -> None:
        for waiter in waiters:
            if not waiter.lease.done():
                waiter.lease.set_exception(error)
