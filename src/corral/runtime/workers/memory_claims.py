"""Finds the memory for a load. Loads that do not compete for it go on side by side."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from corral.core.util.tasks import Signal
from corral.planner.machine import Machine
from corral.planner.plan import Plan
from corral.runtime.workers.eviction import Resident, make_room
from corral.runtime.workers.loaded_model import LoadedModel

log = logging.getLogger("corral")


class CalledOff(Exception):
    """Nobody waits for this load any more."""


@dataclass(frozen=True, slots=True)
class LoadRequest:
    key: str
    context: int
    """What the longest of its requests needs."""
    is_wanted: Callable[[], bool]
    gpu_crash: str | None = None
    """The cause, if its workers keep crashing on a GPU."""


@dataclass(frozen=True, slots=True)
class _Claim:
    plan: Plan
    victims: list[LoadedModel]


class MemoryClaims:
    def __init__(
        self, models: Mapping[str, LoadedModel], most: int | None, changed: Signal
    ) -> None:
        self.models = models
        self._most = most
        self._changed = changed
        self._claims: dict[str, _Claim] = {}
        self._deciding = asyncio.Lock()

    @property
    def is_loading(self) -> bool:
        return bool(self._claims)

    @contextlib.asynccontextmanager
    async def claim(
        self,
        request: LoadRequest,
        measure: Callable[[], Awaitable[Machine]],
        fit: Callable[[Machine], Plan],
    ) -> AsyncIterator[tuple[Machine, Plan]]:
        """The plan, once its memory is free, and the part of the machine that it was made for.

        `measure` gives the machine as if it held no models. The claim counts as a model meanwhile.
        """
        while True:
            async with self._deciding:
                machine = await measure()
                if not request.is_wanted():
                    raise CalledOff
                if found := self._decide(request, machine, fit):
                    left, claim = found
                    self._claims[request.key] = claim
                    break
            await self._changed.wait()
        try:
            await self._evict(request, claim.victims)
            yield left, claim.plan
        finally:
            del self._claims[request.key]
            self._changed.notify()

    def _decide(
        self, request: LoadRequest, machine: Machine, fit: Callable[[Machine], Plan]
    ) -> tuple[Machine, _Claim] | None:
        """None while another load is in the way."""
        claimed = {victim for claim in self._claims.values() for victim in claim.victims}
        if (old := self.models.get(request.key)) in claimed:
            return None
        others = [m for m in self.models.values() if m is not old and m not in claimed]
        residents = [model.resident for model in others]
        residents += (self._as_resident(key, claim) for key, claim in self._claims.items())
        evicted, left, plan = make_room(machine, residents, self._most, fit, request.context)
        if any(resident.key in self._claims for resident in evicted):
            return None
        victims = [self.models[resident.key] for resident in evicted]
        return left, _Claim(plan, [*filter(None, [old]), *victims])

    def _as_resident(self, key: str, claim: _Claim) -> Resident:
        """It holds what its victims do, and later what its plan does."""
        leaving = [victim.worker.plan for victim in claim.victims if self._is_here(victim)]
        held = map(sum, zip_longest(*((p.ram_bytes, *p.vram_bytes) for p in leaving), fillvalue=0))
        planned = (claim.plan.ram_bytes, *claim.plan.vram_bytes)
        ram, *vram = map(max, zip_longest(held, planned, fillvalue=0))
        return Resident(key, ram, tuple(vram), busy=True, last_used=math.inf)

    async def _evict(self, request: LoadRequest, victims: list[LoadedModel]) -> None:
        """Another model finishes what it has. The replies of this one pause, and go on in its new
        worker; it stays open until those that cannot pause have finished."""

        async def until(is_done: Callable[[], bool]) -> None:
            await self._changed.until(lambda: is_done() or not request.is_wanted())
            if not request.is_wanted():
                raise CalledOff

        if not victims:
            return
        if old := self.models.get(request.key):
            holders = old.scheduler.holders.values()
            unpausable = [ticket for ticket in holders if not ticket.pausable]
            await until(lambda: not any(ticket in holders for ticket in unpausable))
            old.scheduler.evacuate()
        try:
            for victim in victims:
                victim.draining = True
            await until(lambda: not any(v.leases and v.worker.process.alive for v in victims))
        finally:
            for victim in victims:
                victim.draining = victim.scheduler.evacuating = False
        for victim in victims:
            log.info("Unloading %s to make room.", victim.spec.name)
            victim.retire()
        await self._changed.until(lambda: not any(map(self._is_here, victims)))

    def _is_here(self, model: LoadedModel) -> bool:
        return self.models.get(model.spec.key) is model
