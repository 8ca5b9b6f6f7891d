"""A worker in the pool: who uses it, what they still need of it, and when it should go."""

from __future__ import annotations

import asyncio
import math
import time
from dataclasses import dataclass, replace

from corral.engine.chat.template import Abilities
from corral.engine.client.prompts import Prompter
from corral.engine.client.worker import Worker
from corral.engine.process import usage
from corral.runtime.cache.kv_cache import KvCache
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.models.spec import Spec
from corral.runtime.workers import status_files
from corral.runtime.workers.batches import Batches
from corral.runtime.workers.eviction import Resident
from corral.runtime.workers.location import Location
from corral.runtime.workers.needs import Needs
from corral.runtime.workers.status import ModelStatus
from corral.runtime.workers.watchdog import Watchdog

_TICK_SECONDS = 0.25
# A save stalls the engine, so slots are saved once nobody has asked for this long.
_QUIET_SECONDS = 1


@dataclass(eq=False, slots=True)
class User:
    """One of the models that a worker serves. They differ only in what each request carries."""

    spec: Spec
    leases: int = 0
    last_used: float = 0.0
    expires_at: float | None = None
    dismissed: bool = False
    has_abilities: bool = False


class LoadedModel:
    def __init__(
        self,
        spec: Spec,
        worker: Worker,
        needs: Needs,
        location: Location,
        disk: PrefixCache,
        stall_seconds: float,
    ) -> None:
        self.spec = spec
        self.worker = worker
        self.needs = needs
        self.location = location
        self.prompter = Prompter(worker)
        self.cache = KvCache(spec, worker, self.prompter, disk, self._arriving)
        self.scheduler = self.cache.scheduler
        self.batches = Batches(worker)
        self.watchdog = Watchdog(stall_seconds)
        self.users: dict[str, User] = {}
        self.last_used = time.monotonic()
        self.draining = False
        """A load waits for its memory. That may yet be called off."""
        self.retiring = False
        """It stops once its requests have finished."""
        self._saving: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._saved_until = self.last_used
        self._published: status_files.Status | None = None

    @property
    def leases(self) -> int:
        return sum(user.leases for user in self.users.values())

    @property
    def is_open(self) -> bool:
        return self.worker.process.alive and not (self.draining or self.retiring)

    def suits(self, spec: Spec, context: int) -> bool:
        """False if it must be replaced for this request, or should be while that costs little."""
        if not self.worker.plan.covers(context):
            return False
        if self.needs.context_has_lapsed(max(context, spec.context)):
            return not all(ticket.pausable for ticket in self.scheduler.tickets)
        if self.leases:
            return True
        return not (self.needs.asks_for_change(spec) or self.location.is_outdated())

    def acquire(self, spec: Spec) -> User:
        user = self.users.setdefault(spec.label, User(spec))
        user.spec, user.expires_at = spec, None
        user.leases += 1
        self.spec = spec
        self.needs.note_preferences(spec)
        self.needs.note_context(spec.context)
        return user

    def release(self, user: User) -> None:
        """Keep-alive counts from the end of the last request."""
        user.leases -= 1
        self.last_used = user.last_used = time.monotonic()
        if not user.leases and not math.isinf(seconds := user.spec.settings.keep_alive):
            user.expires_at = time.time() + seconds
        if user.dismissed or self.retiring:
            self._tidy()

    def dismiss(self, user: User) -> None:
        """It leaves once it has no request, and serves new ones until then. The worker leaves
        with its last user."""
        user.dismissed = True
        self._tidy()

    def retire(self) -> None:
        self.retiring |= self.worker.process.alive
        self._tidy()

    async def abilities(self, spec: Spec) -> Abilities:
        """What the template can do. The model's listing is told too, since it can only guess."""
        found, user = await self.prompter.template.abilities(), self.users[spec.label]
        if not (user.has_abilities or spec.load.template):
            user.has_abilities = True
            await asyncio.to_thread(spec.model.note_reasoning, found.reasons)
        return found

    @property
    def resident(self) -> Resident:
        plan = self.worker.plan
        # One that is leaving anyway is the first to wait for.
        is_leaving = self.retiring or all(user.dismissed for user in self.users.values())
        busy, used = (False, -math.inf) if is_leaving else (self.leases > 0, self.last_used)
        return Resident(self.spec.key, plan.ram_bytes, plan.vram_bytes, busy, used)

    @property
    def status(self) -> status_files.Status:
        plan, users = self.worker.plan, self.users.values()
        ends = [math.inf if user.expires_at is None else user.expires_at for user in users]
        names = sorted({user.spec.name for user in users}) or [self.spec.name]
        return status_files.Status(
            names[0],
            self.worker.process.pid,
            self.worker.engine.name,
            plan.context,
            plan.slots,
            plan.ram_bytes,
            sum(plan.vram_bytes),
            self.scheduler.busy + min(self.batches.requests.total(), plan.slots),
            self.scheduler.waiting,
            None if math.isinf(end := max(ends, default=math.inf)) else end,
            plan.tokens,
            tuple(names[1:]),
            self.location.device,
            self.location.slowdown,
        )

    def statuses(self) -> list[ModelStatus]:
        whole = self.status
        return [
            ModelStatus(
                user.spec,
                replace(whole, model=user.spec.name, expires_at=user.expires_at, shared_with=()),
                user.leases > 0,
                user.last_used or self.last_used,
            )
            for user in self.users.values()
        ]

    def private_bytes(self) -> int:
        """The RAM that its end would free."""
        # What an integrated GPU holds has left the free RAM, yet may not count as the process's.
        own = max(usage.private_bytes(self.worker.process.family), self.worker.plan.shared_bytes)
        return own + self.cache.snapshots.ram.size_bytes

    async def supervise(self) -> None:
        """Watch the worker until its process ends, for whatever reason."""
        worker, process = self.worker, self.worker.process
        while not process.ended.done():
            if (status := self.status) != self._published:
                status_files.publish(process.slot_folder, status)
                self._published = status
            if status_files.is_asked_to_stop(process.slot_folder):
                for user in self.users.values():
                    user.dismissed = True
            self._tidy()
            is_saving = self._saving and not self._saving.done()
            if self._is_quiet() and self._saved_until != self.last_used and not is_saving:
                self._saved_until = self.last_used
                self._saving = asyncio.create_task(self.cache.save_while(self._is_quiet))
            hung = self.watchdog.tick(
                _TICK_SECONDS,
                working=worker.calls > 0,
                progress=worker.progress,
                cpu_seconds=usage.cpu_seconds(process.family) if worker.calls else 0,
            )
            if hung:
                process.kill(hung)
            await asyncio.wait([process.ended], timeout=_TICK_SECONDS)

    def _tidy(self) -> None:
        for label, user in [*self.users.items()]:
            expired = user.expires_at is not None and time.time() >= user.expires_at
            if not user.leases and (expired or user.dismissed):
                if len(self.users) > 1:
                    del self.users[label]
                else:
                    self.retiring |= self.worker.process.alive
        if self.retiring and not self.leases and not self._stopping:
            self._stopping = asyncio.create_task(self._stop())

    async def _stop(self) -> None:
        """Save what the slots hold, then end the process. The watchdog still bounds the wait."""
        try:
            if self.worker.process.alive:
                await self.cache.save_all()
        finally:
            await self.worker.process.stop()

    def _is_quiet(self) -> bool:
        idle = not (self.leases or self.retiring)
        return idle and self.last_used < time.monotonic() - _QUIET_SECONDS

    def _arriving(self) -> int:
        return max(self.leases - self.scheduler.busy - self.scheduler.waiting, 0)
