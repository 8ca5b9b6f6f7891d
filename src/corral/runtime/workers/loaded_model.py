"""A worker in the pool, with what the runtime keeps about it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time

import psutil

from corral.engine.client.prompts import Prompter
from corral.engine.client.template import Abilities
from corral.engine.client.worker import Worker
from corral.planner.plan import Needs
from corral.runtime.cache.prefill import Prefiller
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.cache.slots import Slots
from corral.runtime.cache.snapshots import Snapshots
from corral.runtime.spec import Spec
from corral.runtime.workers import status_files
from corral.runtime.workers.eviction import Tenant
from corral.runtime.workers.watchdog import Watchdog

_TICK_SECONDS = 0.25
# A save stalls the engine, so slots are saved once nobody has asked for this long.
_QUIET_SECONDS = 1


class LoadedModel:
    def __init__(
        self, spec: Spec, needs: Needs, worker: Worker, cache: PrefixCache, stall_seconds: float
    ) -> None:
        self.spec = spec
        self.needs = needs
        self.worker = worker
        self.prompter = Prompter(worker)
        self.slots = Slots(worker.plan.slots)
        self.snapshots = Snapshots(spec, worker, cache)
        self.prefiller = Prefiller(worker, self.slots, self.snapshots, self._arriving)
        self._upkeep: asyncio.Task[None] | None = None
        self.batch_turn = asyncio.Semaphore(2)
        self.watchdog = Watchdog(stall_seconds)
        self._listed: set[str] = set()
        self.leases = 0
        self.last_used = time.monotonic()
        self.expires_at: float | None = None
        self.retiring = False
        self._saved_until = self.last_used
        self._published: status_files.Status | None = None

    def serves(self, spec: Spec, needs: Needs) -> bool:
        usable = self.worker.process.alive and not self.retiring
        return usable and self.spec.loads_like(spec) and self.worker.plan.covers(needs)

    def acquire(self, spec: Spec) -> None:
        self.leases += 1
        self.spec, self.expires_at = spec, None

    def release(self) -> None:
        """Keep-alive counts from the end of the last request."""
        self.leases -= 1
        self.last_used = time.monotonic()
        if not self.leases and not math.isinf(self.spec.settings.keep_alive):
            self.expires_at = time.time() + self.spec.settings.keep_alive

    @property
    def tenant(self) -> Tenant:
        plan = self.worker.plan
        return Tenant(
            self.spec.key, plan.ram_bytes, plan.vram_bytes, self.leases > 0, self.last_used
        )

    @property
    def status(self) -> status_files.Status:
        plan = self.worker.plan
        return status_files.Status(
            self.spec.name,
            self.worker.process.pid,
            self.worker.engine.name,
            plan.context,
            plan.slots,
            plan.ram_bytes,
            sum(plan.vram_bytes),
            self.slots.busy,
            self.slots.waiting,
            self.expires_at,
        )

    async def abilities(self, spec: Spec) -> Abilities:
        """What the template can do. The model's listing is told too, since it can only guess."""
        found = await self.prompter.template.abilities()
        if spec.name not in self._listed and not spec.load.template:
            self._listed.add(spec.name)
            await asyncio.to_thread(spec.model.note_reasoning, found.reasons)
        return found

    def private_bytes(self) -> int:
        """The RAM that its exit would free, beyond file pages, which count as free already."""
        try:
            memory = psutil.Process(self.worker.process.pid).memory_info()
        except psutil.Error:
            return 0
        return int(memory.rss - getattr(memory, "shared", 0))

    async def supervise(self) -> None:
        """Watch the worker until its process ends, for whatever reason."""
        worker, process = self.worker, self.worker.process
        while not process.ended.done():
            if (status := self.status) != self._published:
                status_files.publish(process.slot_folder, status)
                self._published = status
            expired = self.expires_at is not None and time.time() >= self.expires_at
            if expired or status_files.is_asked_to_stop(process.slot_folder):
                self.retiring = True
            if not self.leases and (self._upkeep is None or self._upkeep.done()):
                if self.retiring:
                    self._upkeep = asyncio.create_task(self.stop())
                elif self._saved_until != self.last_used < time.monotonic() - _QUIET_SECONDS:
                    self._saved_until = self.last_used
                    self._upkeep = asyncio.create_task(self.prefiller.save_idle())
            hung = self.watchdog.tick(
                _TICK_SECONDS,
                working=worker.calls > 0,
                progress=worker.progress,
                cpu_seconds=self._cpu_seconds() if worker.calls else 0,
            )
            if hung:
                process.kill(hung)
            await asyncio.wait([process.ended], timeout=_TICK_SECONDS)

    async def stop(self) -> None:
        """Save what the slots hold, then end the process. The watchdog still bounds the wait."""
        self.retiring = True
        try:
            await self.prefiller.save_idle()
        finally:
            await self.worker.process.stop()

    def _arriving(self) -> int:
        return max(self.leases - self.slots.busy - self.slots.waiting, 0)

    def _cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return sum(psutil.Process(self.worker.process.pid).cpu_times()[:2])
        return 0
