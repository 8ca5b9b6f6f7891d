"""Builds and tests, once for a machine, what makes its engines fast. All of it blocks."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from corral.core.errors import EngineError
from corral.core.util.progress import Progress, Update
from corral.engine.builds import background
from corral.engine.builds.engine import GpuBuild
from corral.engine.kernels.toolchain import Toolchain

if TYPE_CHECKING:
    from corral.engine.builds.engines import Engines

log = logging.getLogger("corral")


def tune(engines: Engines, progress: Progress, *, again: bool = False) -> None:
    """Build the native kernels and the hooks, if they were never tried. Failures are recorded.

    With `again`, it repeats what has failed, and raises if the kernels still do.
    """
    with Toolchain(engines.home, engines.settings, progress) as toolchain:
        try:
            if is_due := engines.is_untuned or (again and not engines.kernels.library):
                engines.kernels.build(toolchain, progress, again=again)
            if is_due or again:
                engines.gpu.amend(partial(_with_kernels, engines), progress)
        except EngineError:
            if again:
                raise
        for engine in filter(engines.takes_hooks, engines.chain()):
            if again or engines.hooks.are_untried(engine):
                engines.hooks.prove(engine, toolchain, progress, again=again)


def tune_in_background(engines: Engines) -> None:
    """No load waits for it. A failure is told by the first load after it."""
    if reason := engines.kernels.take_news():
        warn_of_stock_kernels(reason)
    if engines.needs_tuning and not background.progress_of(engines.kernels.folder):
        with contextlib.suppress(OSError):
            engines.kernels.folder.mkdir(parents=True, exist_ok=True)
            background.start(engines.home, engines.kernels.folder, engines.settings)
            log.warning(
                "Faster kernels for this CPU are being built in the background, which takes a few "
                "minutes. Models move to them by themselves."
            )


def get_gpu_engine(engines: Engines, progress: Progress) -> None:
    """Get a build for this machine's GPU, if that was never tried. Loads tell of failure."""
    if engines.runs_the_plain_wheel:
        engines.gpu.prepare(progress)


def check_gpu_build(
    engines: Engines, build: GpuBuild, progress: Progress, is_asked: bool
) -> GpuBuild:
    """The build as it is to be used: beside the native kernels, if it passes with them."""
    from corral.engine.gpu.selftest import check

    progress(Update("Testing the GPU's engine", 0, None, "items"))
    test = partial(
        check, on_cpu=engines.on_cpu()[0], home=engines.home, must_be_faster=not is_asked
    )
    try:
        # Kernels that come later are tested with it then.
        build = replace(build, takes_kernels=bool(engines.kernels.library))
        test(engine := engines.on_gpu(build))
    except EngineError:
        if not engine.kernels:
            raise
        test(engine := engines.on_gpu(build := replace(build, takes_kernels=False)))
    if engines.takes_hooks(engine) and engines.hooks.are_compiled:
        with Toolchain(engines.home, engines.settings, progress) as toolchain:
            engines.hooks.prove(engine, toolchain, progress)
    return build


def _with_kernels(engines: Engines, build: GpuBuild) -> GpuBuild:
    from corral.engine.gpu.selftest import check

    wanted = replace(build, takes_kernels=True)
    try:
        check(engines.on_gpu(wanted), engines.on_cpu()[0], engines.home, must_be_faster=False)
    except EngineError:
        return replace(build, takes_kernels=False)
    return wanted


def warn_of_stock_kernels(reason: str) -> None:
    log.warning(
        "Using the stock kernels, not native ones: %s. `corral engine tune` tries again.",
        reason.rstrip("."),
    )
