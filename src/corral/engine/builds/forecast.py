"""What the planner needs to know of the engine that a load will use. All of it blocks."""

import logging
from dataclasses import replace

from corral.core.configuration.settings import LoadSettings
from corral.core.errors import EngineError
from corral.engine.builds.engine import Engine
from corral.engine.builds.engines import Engines
from corral.engine.gpu import devices
from corral.engine.hooks.build import HOOKS
from corral.engine.kernels import custom
from corral.engine.kernels.flash import attention_seconds
from corral.planner.fit import Parts
from corral.planner.hybrid_cpus import performance_cores
from corral.planner.machine import CpuKernels, Gpu, Machine
from corral.planner.shape import shape_of

log = logging.getLogger("corral")


def expected_engine(engines: Engines) -> Engine:
    """What the next load would plan for, though its kernels and hooks may still be to build."""
    engine, hooks = engines.chain()[0], engines.hooks
    if engines.is_untuned:
        engine = replace(engine, name="native", own_kernels=custom.expected())
    if engines.takes_hooks(engine) and hooks.are_untried(engine):
        return replace(engine, hooks=tuple(map(hooks.library, HOOKS)))
    return engine


def drafts_with_images(engines: Engines) -> bool:
    return expected_engine(engines).has_hook("drafts")


def expected_gpus(engines: Engines) -> tuple[Gpu, ...]:
    """Those that the next load would plan for, though their engine may still be to come."""
    if engines.runs_the_plain_wheel and engines.gpu.is_coming:
        return devices.expected_gpus(engines.gpu.cards)
    try:
        return engines.devices.gpus(engines.chain()[0])
    except EngineError as error:
        log.warning("The engine could not list its GPUs: %s", error.cause)
        return ()


def with_engine(machine: Machine, engine: Engine, kernels: CpuKernels) -> Machine:
    return replace(
        machine,
        kernels=kernels,
        has_lazy_memory=engine.has_hook("lazy_memory"),
        can_switch_drafts=engine.has_hook("drafts"),
    )


def describe_cpu(
    engines: Engines, engine: Engine, parts: Parts, settings: LoadSettings
) -> CpuKernels:
    """This engine's kernels, for one model."""
    known = CpuKernels(mapped_types=engine.types_of("matmul"))
    is_settled = engine.program or engine.may_use_gpus or settings.flash_attention is not None
    if is_settled or "F16" in engine.types_of("attention"):
        return known
    shape, threads = shape_of(parts.weights), settings.threads or performance_cores()
    if not (shape.generates and shape.widest_heads):
        return known
    seconds = attention_seconds(engines.home, engine, shape.widest_heads, threads)
    return replace(known, flash_speedup=seconds[1] / seconds[0]) if seconds else known
