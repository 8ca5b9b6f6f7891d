"""Starts a model's worker: plans it, makes room for it, and falls back when the load fails."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

from corral.core.configuration.settings import LoadSettings, Settings
from corral.core.errors import DoesNotFit, EngineError, Unsupported
from corral.core.util.progress import Progress
from corral.core.util.tasks import in_thread, run_cancellable
from corral.core.util.units import format_bytes
from corral.engine.builds import forecast, setup
from corral.engine.builds.engine import Engine
from corral.engine.builds.engines import Engines
from corral.engine.builds.starting import blame, blame_hooks, is_engines_fault, start_worker
from corral.engine.builds.status import unused_gpu
from corral.engine.process.launch import Files, Launch
from corral.engine.process.process import Interrupted, OutOfMemory
from corral.planner import defaults
from corral.planner.fit import Parts, fit
from corral.planner.hardware import free_ram_bytes, this_machine
from corral.planner.machine import Machine
from corral.planner.plan import Plan
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.models.gpu_hints import within_reach
from corral.runtime.models.spec import Spec
from corral.runtime.workers.loaded_model import LoadedModel
from corral.runtime.workers.location import Location, device_of, shortfall
from corral.runtime.workers.memory_claims import LoadRequest, MemoryClaims
from corral.runtime.workers.needs import Needs
from corral.store.store import Store

log = logging.getLogger("corral")

_SMALLER_TRIES = 3
_SMALLER = 0.75


class _HeadFailed(Exception):
    """A load failed with a draft head that nobody had asked for."""


@dataclass(frozen=True, slots=True)
class _Load:
    claims: MemoryClaims
    spec: Spec
    files: Files
    parts: Parts
    request: LoadRequest


class Loader:
    def __init__(
        self, settings: Settings, store: Store, engines: Engines, cache: PrefixCache
    ) -> None:
        self._settings = settings
        self._store = store
        self._engines = engines
        self._cache = cache
        self._capacities: dict[str, Machine] = {}
        # Each engine and spec that loaded only once the draft head was left out.
        self._headless: set[tuple[str, str]] = set()
        self._preparing: asyncio.Task[None] | None = None
        self._tuning: asyncio.Task[None] | None = None

    def prepare_engines(self, progress: Progress) -> None:
        """Start on the GPU's engine, if that was never tried. Loads wait for its download."""
        get = partial(setup.get_gpu_engine, self._engines)
        self._preparing = self._preparing or asyncio.create_task(run_cancellable(get, progress))

    def start_tuning(self) -> None:
        """At the first load's end, since a build would share the network with its pull."""
        tune = partial(setup.tune_in_background, self._engines)
        self._tuning = self._tuning or asyncio.create_task(in_thread(tune))

    async def close(self) -> None:
        if self._preparing:
            self._preparing.cancel()
            await asyncio.wait([self._preparing])
        if self._tuning:
            await asyncio.wait([self._tuning])

    async def __call__(self, claims: MemoryClaims, spec: Spec, request: LoadRequest) -> LoadedModel:
        hold = spec.hold()
        try:
            loaded = await self._load(claims, spec, request)
        except BaseException:
            hold.close()
            raise
        loaded.worker.process.ended.add_done_callback(lambda _: hold.close())
        self.start_tuning()
        return loaded

    async def _load(self, claims: MemoryClaims, spec: Spec, request: LoadRequest) -> LoadedModel:
        await asyncio.to_thread(self._store.require_intact, spec.model)
        files = await asyncio.to_thread(spec.files)
        parts = await asyncio.to_thread(spec.parts, files)
        if self._preparing:
            await asyncio.shield(self._preparing)
        load = _Load(claims, spec, files, parts, request)
        failures: list[tuple[Engine, EngineError]] = []
        # Asked first, so that a build that ends in between is not missed.
        awaits_build = await asyncio.to_thread(lambda: self._engines.needs_tuning)
        for engine in (chain := await asyncio.to_thread(self._engines.chain)):
            if failures:
                log.info(
                    "%s: %s Trying the %s engine.", spec.name, failures[-1][1].cause, engine.name
                )
            try:
                if engine.may_use_gpus and request.gpu_crash:
                    raise EngineError(f"It crashed twice in a row. {request.gpu_crash}")
                loaded = await self._start_with_any_hooks(engine, load)
            except EngineError as error:
                await asyncio.to_thread(self._engines.devices.forget, engine)
                failures.append((engine, error))
                continue
            except (DoesNotFit, Unsupported):
                # The settings or the model may need the GPU that has just failed.
                if failures:
                    break
                raise
            # Only now is it known that the model was not to blame.
            for failed, failure in failures:
                if failed.may_use_gpus:
                    cause = f"The engine `{failed.name}` failed, so no GPU is used. {failure.cause}"
                    loaded.location = replace(loaded.location, slowdown=cause)
                elif not isinstance(failure, OutOfMemory):
                    blame(self._engines, failed, failure)
            if awaits_build:
                is_outdated = partial(self._has_better, chain[0], loaded.location.is_outdated)
                loaded.location = replace(loaded.location, is_outdated=is_outdated)
            _announce(spec.name, loaded.location)
            return loaded
        raise failures[0][1]

    def _has_better(self, best: Engine, has_gpu: Callable[[], bool]) -> bool:
        """Once both the kernels and the hooks are there, so that a model moves only once."""
        return has_gpu() or (not self._engines.needs_tuning and self._engines.chain()[0] != best)

    async def _start_with_any_hooks(self, engine: Engine, load: _Load) -> LoadedModel:
        """The hooks only add speed, and their faults must not pass for the kernels'."""
        try:
            return await self._start_with_any_head(engine, load)
        except EngineError as error:
            if not (engine.hooks and is_engines_fault(error)):
                raise
            try:
                loaded = await self._start_with_any_head(replace(engine, hooks=()), load)
            except (DoesNotFit, Unsupported):
                raise error from None
            blame_hooks(self._engines, engine, error)
            return loaded

    async def _start_with_any_head(self, engine: Engine, load: _Load) -> LoadedModel:
        """A draft head only adds speed, so an engine that cannot run it does without."""
        spec, headless = load.spec, replace(load, parts=replace(load.parts, head=None))
        pair = engine.identity, spec.key
        try:
            return await self._start(engine, headless if pair in self._headless else load)
        except _HeadFailed as failure:
            loaded = await self._start(engine, headless)
            if not isinstance(failure.__cause__, OutOfMemory):
                self._headless.add(pair)
            log.warning("%s runs without its draft head. With it: %s", spec.name, failure)
            return loaded

    async def _start(self, engine: Engine, load: _Load) -> LoadedModel:
        spec, files, parts, request = load.spec, load.files, load.parts, load.request
        settings = spec.load.model_copy(update=spec.preferences)
        if files.projector and not (
            engine.has_hook("drafts") or settings.draft or settings.speculate
        ):
            # Drafts could not be kept from a request for logprobs, nor be scored after an image.
            settings = settings.model_copy(update={"speculate": False})
        kernels = await asyncio.to_thread(
            forecast.describe_cpu, self._engines, engine, parts, settings
        )
        stall_seconds = self._settings.stall_timeout

        def settings_for(machine: Machine, context: int = request.context) -> LoadSettings:
            return within_reach(parts, settings, spec.gpu_hints, context, machine)

        def plan_for(machine: Machine, context: int = request.context) -> Plan:
            return fit(parts, settings_for(machine, context), context, machine)

        async def capacity() -> Machine:
            free = await self._capacity(load.claims, engine)
            return forecast.with_engine(free, engine, kernels)

        async with load.claims.claim(request, capacity, plan_for) as (machine, plan):
            tries, started = _SMALLER_TRIES, time.monotonic()
            while True:
                log.info("Loading %s: %s.", spec.name, _describe(plan))
                try:
                    launch = Launch(_in_use(files, parts, plan), settings, plan, stall_seconds)
                    worker = await start_worker(self._engines, engine, launch)
                    break
                except EngineError as error:
                    if plan.draft_head and not (settings.draft or isinstance(error, Interrupted)):
                        raise _HeadFailed(error.cause) from error
                    if not isinstance(error, OutOfMemory):
                        raise
                    await asyncio.to_thread(self._engines.devices.forget, engine)
                    machine = _smaller(machine, plan)
                    if not (tries := tries - 1):
                        raise
                    try:
                        plan = plan_for(machine)
                    except DoesNotFit:
                        raise error from None
                    log.warning(
                        "%s ran out of memory as it loaded. Trying a smaller plan.", spec.name
                    )
        packaged = spec.model.package.context
        has_grown = request.context > max(packaged, defaults.CONTEXT)
        usual = plan_for(machine, packaged) if has_grown else plan
        needs = Needs(plan, usual, spec.preferences, time.monotonic() - started)
        try:
            location = await asyncio.to_thread(
                self._locate, engine, plan, machine, settings_for(machine)
            )
        except BaseException:
            await worker.process.stop()
            raise
        return LoadedModel(spec, worker, needs, location, self._cache, stall_seconds)

    def _locate(
        self, engine: Engine, plan: Plan, machine: Machine, settings: LoadSettings
    ) -> Location:
        if machine.gpus:
            return Location(device_of(plan, machine.gpus), shortfall(plan, settings))
        installer, unused = self._engines.gpu, unused_gpu(self._engines, engine)
        if unused and not (engine.program or installer.record.build):
            return Location("CPU", unused, lambda: installer.record.build is not None)
        return Location("CPU", unused)

    async def _capacity(self, claims: MemoryClaims, engine: Engine) -> Machine:
        """What would be free if the pool held nothing."""
        # Nobody can say how much of its memory a worker has taken in the middle of its load.
        if claims.is_loading and engine.identity in self._capacities:
            return self._capacities[engine.identity]
        plans = [loaded.worker.plan for loaded in claims.models.values()]
        held = [*map(sum, zip_longest(*(plan.vram_bytes for plan in plans), fillvalue=0))]
        gpus = await asyncio.to_thread(self._engines.devices.gpus, engine, held)
        held_bytes = sum(loaded.private_bytes() for loaded in claims.models.values())
        self._capacities[engine.identity] = machine = replace(
            this_machine(free_ram_bytes() + held_bytes, self._settings), gpus=gpus
        )
        return machine


def _announce(name: str, location: Location) -> None:
    if location.slowdown:
        log.warning("%s runs on: %s. %s", name, location.device, location.slowdown)
    else:
        log.info("%s runs on: %s.", name, location.device)


def _in_use(files: Files, parts: Parts, plan: Plan) -> Files:
    """Without the file of a draft head that the plan leaves out."""
    is_used = parts.draft or (plan.draft_head and parts.head and parts.head.header)
    return files if is_used else replace(files, draft=None)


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
    size = f"{plan.slots} slots in {plan.tokens} tokens, a context of {plan.context}"
    size += ", a draft head" if plan.draft_head else ""
    return f"{size}, {format_bytes(plan.ram_bytes)} of RAM{on_gpu}"
