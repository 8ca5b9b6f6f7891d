"""Starts a model's worker: plans it, makes room for it, and falls back when the load fails."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace

from corral.core.errors import DoesNotFit, EngineError
from corral.core.settings import Settings
from corral.core.units import format_bytes
from corral.engine.builds.engine import Engine
from corral.engine.builds.engines import Engines
from corral.engine.client.worker import Worker
from corral.engine.process.launch import Files, Launch
from corral.engine.process.process import OutOfMemory
from corral.planner.cores import usable_cores
from corral.planner.fit import Parts, fit
from corral.planner.hardware import free_ram_bytes
from corral.planner.machine import Machine
from corral.planner.plan import Needs, Plan
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.spec import Spec
from corral.runtime.workers.eviction import held_on, make_room
from corral.runtime.workers.loaded_model import LoadedModel
from corral.runtime.workers.pool import Pool
from corral.store.store import Store

log = logging.getLogger("corral")

_SMALLER_TRIES = 3
_SMALLER = 0.75


class Loader:
    def __init__(
        self, settings: Settings, store: Store, engines: Engines, cache: PrefixCache
    ) -> None:
        self._settings = settings
        self._store = store
        self._engines = engines
        self._cache = cache
        self.tuning: asyncio.Task[None] | None = None

    async def __call__(self, pool: Pool, spec: Spec, needs: Needs) -> LoadedModel:
        hold = spec.hold()
        try:
            loaded = await self._load(pool, spec, needs)
        except BaseException:
            hold.close()
            raise
        loaded.worker.process.ended.add_done_callback(lambda _: hold.close())
        return loaded

    async def _load(self, pool: Pool, spec: Spec, needs: Needs) -> LoadedModel:
        await asyncio.to_thread(self._store.require_intact, spec.model)
        files = await asyncio.to_thread(spec.files)
        parts = await asyncio.to_thread(spec.parts, files)
        if self.tuning:
            await asyncio.shield(self.tuning)
        failures: list[tuple[Engine, EngineError]] = []
        for engine in await asyncio.to_thread(self._engines.chain):
            if failures:
                log.info(
                    "%s: %s Trying the %s engine.", spec.name, failures[-1][1].cause, engine.name
                )
            try:
                worker = await self._start(pool, engine, spec, files, parts, needs)
            except EngineError as error:
                failures.append((engine, error))
                continue
            # Only now is it known that the model was not to blame.
            for failed, failure in failures:
                if not isinstance(failure, OutOfMemory):
                    self._engines.blame(failed, failure)
            return LoadedModel(spec, needs, worker, self._cache, self._settings.stall_timeout)
        raise failures[0][1]

    async def _start(
        self, pool: Pool, engine: Engine, spec: Spec, files: Files, parts: Parts, needs: Needs
    ) -> Worker:
        def plan_for(machine: Machine) -> Plan:
            return fit(parts, spec.load, needs, machine)

        machine = await self._capacity(pool, engine)
        tenants = [loaded.tenant for loaded in pool.models.values()]
        victims, plan = make_room(machine, tenants, self._settings.max_models, plan_for)
        for victim in victims:
            log.info("Unloading %s to make room.", pool.models[victim.key].spec.name)
        await pool.unload(*(victim.key for victim in victims))
        tries = _SMALLER_TRIES
        while True:
            log.info("Loading %s: %s.", spec.name, _describe(plan))
            try:
                launch = Launch(files, spec.load, plan, self._settings.stall_timeout)
                return await self._engines.start(engine, launch)
            except OutOfMemory as error:
                machine = _smaller(machine, plan)
                if not (tries := tries - 1):
                    raise
                try:
                    plan = plan_for(machine)
                except DoesNotFit:
                    raise error from None
                log.warning("%s ran out of memory as it loaded. Trying a smaller plan.", spec.name)

    async def _capacity(self, pool: Pool, engine: Engine) -> Machine:
        """What would be free if this pool held nothing."""
        gpus = await asyncio.to_thread(engine.gpus)
        models = pool.models.values()
        tenants = [loaded.tenant for loaded in models]
        ram_bytes = free_ram_bytes() + sum(loaded.private_bytes() for loaded in models)
        return Machine(
            min(ram_bytes, self._settings.memory_limit or ram_bytes),
            usable_cores(),
            tuple(
                replace(gpu, free_bytes=gpu.free_bytes + held_on(at, tenants))
                for at, gpu in enumerate(gpus)
            ),
        )


def _smaller(machine: Machine, plan: Plan) -> Machine:
    """A machine that holds less than `plan` took. A GPU, if one was used, is the likelier cause."""
    if not any(plan.vram_bytes):
        return replace(machine, ram_bytes=int(plan.ram_bytes * _SMALLER))
    used = zip(machine.gpus, plan.vram_bytes, strict=True)
    return replace(machine, gpus=tuple(replace(g, free_bytes=int(b * _SMALLER)) for g, b in used))


def _describe(plan: Plan) -> str:
    on_gpu = (
        f" and {format_bytes(sum(plan.vram_bytes))} of GPU memory" if any(plan.vram_bytes) else ""
    )
    size = f"{plan.slots} slots of {plan.context} tokens"
    return f"{size}, {format_bytes(plan.ram_bytes)} of RAM{on_gpu}"
