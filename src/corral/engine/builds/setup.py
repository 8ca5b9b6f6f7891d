"""Builds and tests, once for a machine, what makes its engines fast. All of it blocks."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from corral.core.errors import EngineError
from corral.core.util.progress import Progress, Update
from corral.engine.builds.engine import GpuBuild

if TYPE_CHECKING:
    from corral.engine.builds.engines import Engines

log = logging.getLogger("corral")


def tune(engines: Engines, progress: Progress) -> None:
    """Build the native kernels and the hooks, if they were never tried. Failures are logged."""
    try:
        if engines.is_untuned:
            engines.kernels.build(progress)
    except EngineError as error:
        warn_of_stock_kernels(error.cause)
    for engine in filter(engines.takes_hooks, engines.chain()):
        if engines.hooks.are_untried(engine):
            engines.hooks.prove(engine, progress)


def get_gpu_engine(engines: Engines, progress: Progress) -> None:
    """Get a build for this machine's GPU, if that was never tried. Loads tell of failure."""
    if engines.runs_the_plain_wheel:
        engines.gpu.prepare(progress)


def check_gpu_build(
    engines: Engines, build: GpuBuild, progress: Progress, is_asked: bool
) -> GpuBuild:
    """The build as it is to be used: beside the native kernels, if it passes with them."""
    from corral.engine.gpu.selftest import check

    tune(engines, progress)
    progress(Update("Testing the GPU's engine", 0, None, "items"))
    test = partial(
        check, on_cpu=engines.on_cpu()[0], home=engines.home, must_be_faster=not is_asked
    )
    try:
        test(engine := engines.on_gpu(build))
    except EngineError:
        if not engine.kernels:
            raise
        test(engine := engines.on_gpu(build := replace(build, takes_kernels=False)))
    if engines.takes_hooks(engine) and engines.hooks.are_untried(engine):
        engines.hooks.prove(engine, progress)
    return build


def warn_of_stock_kernels(reason: str) -> None:
    log.warning(
        "Using the stock kernels, not native ones: %s. `corral engine tune` tries again.",
        reason.rstrip("."),
    )
