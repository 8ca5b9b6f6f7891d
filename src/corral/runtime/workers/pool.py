"""The loaded models. A request leases one, and waits if it must first be loaded or replaced.

Each model's loads follow one another in a task of their own, so one model never waits for another
unless they compete for memory. That is settled in `memory_claims.py`.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from corral.core.errors import Unavailable
from corral.core.util.tasks import Signal
from corral.engine.process.launch import Files
from corral.runtime.models.spec import Spec
from corral.runtime.workers.loaded_model import LoadedModel, User
from corral.runtime.workers.memory_claims import CalledOff, LoadRequest, MemoryClaims
from corral.runtime.workers.status import PoolStatus

log = logging.getLogger("corral")

_LONGEST_BACKOFF_SECONDS = 30


@dataclass(eq=False, slots=True)
class _Waiter:
    spec: Spec
    context: int
    lease: asyncio.Future[tuple[LoadedModel, User]]


@dataclass(frozen=True, slots=True)
class Crash:
    model: str
    cause: str
    streak: int
    """Workers in a row that died without finishing a reply."""
    retry_at: float
    on_gpu: bool = False


class Pool:
    def __init__(
        self,
        load: Callable[[MemoryClaims, Spec, LoadRequest], Awaitable[LoadedModel]],
        most: int | None,
    ) -> None:
        self._load = load
        self.models: dict[str, LoadedModel] = {}
        self.crashes: dict[str, Crash] = {}
        self.loads = self.crash_count = 0
        self._changed = Signal()
        self._claims = MemoryClaims(self.models, most, self._changed)
        self._waiting: list[_Waiter] = []
        self._leases: dict[object, User] = {}
        self._providers: dict[str, asyncio.Task[None]] = {}
        self._supervisors: set[asyncio.Task[None]] = set()
        self._closed = False

    def running(self, key: str, caller: str) -> tuple[int, int]:
        """A caller's replies that hold a slot of that worker, and its requests for vectors."""
        if not (loaded := self.models.get(key)):
            return 0, 0
        holders = loaded.scheduler.holders.values()
        return sum(ticket.caller == caller for ticket in holders), loaded.batches.requests[caller]

    @asynccontextmanager
    async def lease(self, spec: Spec, context: int = 0) -> AsyncIterator[LoadedModel]:
        """A worker that covers `context`."""
        loaded, user = await self._acquire(spec, context)
        self._leases[lease := object()] = user
        try:
            loaded.needs.tell_unmet(spec)
            yield loaded
        finally:
            del self._leases[lease]
            self._release(loaded, user)

    async def files(self, spec: Spec) -> Files:
        """The model's checked files, with no need to load it."""
        if loaded := self.models.get(spec.key):
            return loaded.worker.launch.files
        return await asyncio.to_thread(spec.files)

    async def unload(self, chosen: Callable[[Spec], bool]) -> None:
        """Let these models' requests finish, and stop the workers that no other model shares. A
        model that has newer requests by then goes when it is first idle, with no wait for that."""
        leaving = self._dismiss(chosen)
        running = {lease for lease, user in self._leases.items() if chosen(user.spec)}

        def has_left(loaded: LoadedModel, user: User) -> bool:
            is_wanted_anew = user.leases > 0 and running.isdisjoint(self._leases)
            is_here = user in loaded.users.values() and loaded in self.models.values()
            return is_wanted_anew or not is_here

        await self._changed.until(lambda: all(has_left(*pair) for pair in leaving))

    def status(self) -> PoolStatus:
        models = (status for loaded in self.models.values() for status in loaded.statuses())
        return PoolStatus(tuple(models), self.loads, self.crash_count, tuple(self.troubles()))

    def troubles(self) -> list[str]:
        """What is wrong with the workers at this moment."""
        hung = [loaded.spec.name for loaded in self.models.values() if loaded.watchdog.worried]
        failing = [crash for crash in self.crashes.values() if crash.retry_at > time.monotonic()]
        return [f"{name} makes no progress." for name in hung] + [
            f"{crash.model} keeps crashing. {crash.cause}" for crash in failing
        ]

    async def close(self) -> None:
        """Stop every worker now."""
        self._closed = True
        if providers := [*self._providers.values()]:
            for provider in providers:
                provider.cancel()
            await asyncio.wait(providers)
        _fail(self._waiting, Unavailable("Corral is shutting down."))
        for loaded in self.models.values():
            loaded.retire()
            if loaded.leases:
                loaded.worker.process.kill("Corral shut down before the reply was finished.")
        await self._changed.until(lambda: not self.models)

    async def _acquire(self, spec: Spec, context: int) -> tuple[LoadedModel, User]:
        if self._closed:
            raise Unavailable("Corral is shutting down.")
        # Its settings or its files have changed.
        self._dismiss(lambda other: other.label == spec.label and other.key != spec.key)
        loaded = self.models.get(spec.key)
        if loaded and loaded.is_open and loaded.suits(spec, context):
            return loaded, loaded.acquire(spec)
        waiter = _Waiter(spec, context, asyncio.get_running_loop().create_future())
        self._waiting.append(waiter)
        if spec.key not in self._providers:
            self._providers[spec.key] = asyncio.create_task(self._provide(spec.key))
        try:
            return await waiter.lease
        except asyncio.CancelledError:
            if not waiter.lease.cancelled() and not waiter.lease.exception():
                self._release(*waiter.lease.result())
            raise
        finally:
            self._waiting.remove(waiter)
            self._changed.notify()

    def _release(self, loaded: LoadedModel, user: User) -> None:
        loaded.release(user)
        self._changed.notify()

    def _dismiss(self, chosen: Callable[[Spec], bool]) -> list[tuple[LoadedModel, User]]:
        users = ((m, user) for m in self.models.values() for user in m.users.values())
        found = [(loaded, user) for loaded, user in users if chosen(user.spec)]
        for loaded, user in found:
            loaded.dismiss(user)
        return found

    def _waiting_for(self, key: str) -> list[_Waiter]:
        return [w for w in self._waiting if w.spec.key == key and not w.lease.done()]

    def _unsuited(self, key: str) -> list[_Waiter]:
        """Those who wait for something other than the worker that is there."""
        loaded, waiters = self.models.get(key), self._waiting_for(key)
        if not loaded or loaded.retiring or not loaded.worker.process.alive:
            return waiters
        return [waiter for waiter in waiters if not loaded.suits(waiter.spec, waiter.context)]

    async def _provide(self, key: str) -> None:
        try:
            while waiters := self._waiting_for(key):
                loaded, crash = self.models.get(key), self.crashes.get(key)
                if (loaded and not loaded.is_open) or self._is_saving(waiters[0].spec):
                    await self._changed.wait()
                elif not loaded and crash and crash.retry_at > time.monotonic():
                    await asyncio.sleep(crash.retry_at - time.monotonic())
                elif loaded and (suited := [w for w in waiters if loaded.suits(w.spec, w.context)]):
                    _hand_over(loaded, suited)
                else:
                    await self._load_for(waiters)
        finally:
            del self._providers[key]

    def _is_saving(self, spec: Spec) -> bool:
        """Whether a worker of the same weights is stopping, whose prompts the next one can use."""
        stopping = (m for m in self.models.values() if m.retiring and not m.leases)
        return any(loaded.spec.model.identity == spec.model.identity for loaded in stopping)

    async def _load_for(self, waiters: list[_Waiter]) -> None:
        spec = waiters[0].spec
        key, context = spec.key, max(spec.context, *(waiter.context for waiter in waiters))
        try:
            crash = self.crashes.get(key)
            gpu_crash = crash.cause if crash and crash.on_gpu and crash.streak > 1 else None
            request = LoadRequest(key, context, lambda: bool(self._unsuited(key)), gpu_crash)
            loaded = self.models[key] = await self._load(self._claims, spec, request)
        except CalledOff:
            return
        except Exception as error:
            # One request's preferences may be to blame, and then the others get a try of their own.
            _fail([w for w in self._unsuited(key) if w.spec.preferences == spec.preferences], error)
            return
        self.loads += 1
        # Its keep-alive starts even if all have left.
        user = loaded.acquire(spec)
        _hand_over(loaded, [w for w in self._waiting_for(key) if loaded.suits(w.spec, w.context)])
        loaded.release(user)
        self._supervisors.add(task := asyncio.create_task(self._supervise(loaded)))
        task.add_done_callback(self._supervisors.discard)

    async def _supervise(self, loaded: LoadedModel) -> None:
        key, process = loaded.spec.key, loaded.worker.process
        try:
            await loaded.supervise()
            earlier = self.crashes.pop(key, None)
            if not loaded.retiring:
                failure, name = await process.failure(), loaded.spec.name
                streak = earlier.streak + 1 if earlier and not loaded.worker.has_served else 1
                retry_at = time.monotonic() + backoff_seconds(streak)
                on_gpu = loaded.worker.plan.gpu_layers > 0
                self.crashes[key] = Crash(name, failure.cause, streak, retry_at, on_gpu)
                self.crash_count += 1
                log.warning("%s: %s", name, failure.cause)
            await loaded.cache.snapshots.close()
        finally:
            del self.models[key]
            self._changed.notify()


def backoff_seconds(streak: int) -> float:
    """The first crash may be chance, and costs no wait."""
    return 0 if streak < 2 else min(2.0 ** (min(streak, 10) - 3), _LONGEST_BACKOFF_SECONDS)


def _hand_over(loaded: LoadedModel, waiters: list[_Waiter]) -> None:
    for waiter in waiters:
        waiter.lease.set_result((loaded, loaded.acquire(waiter.spec)))


def _fail(waiters: list[_Waiter], error: Exception) -> None:
    for waiter in waiters:
        if not waiter.lease.done():
            waiter.lease.set_exception(error)
