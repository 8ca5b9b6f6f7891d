"""The engines that this home can run, best first."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from corral.core.errors import EngineError, StorageError
from corral.core.home import replace_file
from corral.core.progress import Progress, Step
from corral.core.settings import LoadSettings, Settings
from corral.engine.builds.binaries import Binaries
from corral.engine.builds.engine import Engine, GpuBuild
from corral.engine.builds.probe import probe_wheel, stamp
from corral.engine.client.device_sampling import calibrate
from corral.engine.client.worker import Worker
from corral.engine.gpu.devices import Devices, expected_gpus
from corral.engine.gpu.installer import Installer
from corral.engine.kernels import own
from corral.engine.kernels.build import Kernels, cannot_compile
from corral.engine.kernels.flash import attention_seconds
from corral.engine.kernels.hooks import hooks_library
from corral.engine.process.launch import Launch
from corral.engine.process.process import Crashed, Interrupted, OutOfMemory
from corral.planner.cores import usable_cores
from corral.planner.fit import Parts
from corral.planner.machine import CpuKernels, Gpu
from corral.planner.shape import shape_of

log = logging.getLogger("corral")


class Engines:
    """Its methods block, but for `start`."""

    def __init__(self, home: Path, settings: Settings) -> None:
        self._home = home
        self._native = settings.native
        self.kernels = Kernels(home)
        self.binaries = Binaries(home)
        self.gpu = Installer(home, settings, self._test)
        self.devices = Devices(home)

    def tune(self, progress: Progress) -> None:
        """Build the native kernels, if they were never tried. A failure is worth one line."""
        try:
            if self._is_untuned():
                self.kernels.build(progress)
        except EngineError as error:
            _warn_stock(error.cause)

    def get_gpu_engine(self, progress: Progress) -> None:
        """Get a build for this machine's GPU, if that was never tried. Loads tell of failure."""
        if self._runs_the_plain_wheel():
            self.gpu.prepare(progress)

    def chain(self) -> list[Engine]:
        """The chosen binary or the GPU's engine, then native kernels, then stock ones."""
        cpu_only, chain = self.examine_wheel()[0], self._on_cpu()
        if chosen := self.binaries.chosen:
            return [chosen, *chain]
        if not cpu_only:
            return [self._wheel_as("gpu"), *chain]
        build = self.gpu.record.build
        return [self._with(build), *chain] if build else chain

    def expected_engine(self) -> Engine:
        """What the next load would plan for, though its CPU kernels may still be to build."""
        engine = self.chain()[0]
        if self._is_untuned() and not cannot_compile():
            return replace(engine, hooks=hooks_library(self._home), own_kernels=own.expected())
        return engine

    def expected_gpus(self) -> tuple[Gpu, ...]:
        """Those that the next load would plan for, though their engine may still be to come."""
        if self._runs_the_plain_wheel() and self.gpu.is_coming:
            return expected_gpus(self.gpu.cards)
        try:
            return self.devices.gpus(self.chain()[0])
        except EngineError as error:
            log.warning("The engine could not list its GPUs: %s", error.cause)
            return ()

    def unused_gpu(self, engine: Engine) -> str | None:
        """For an engine that lists no GPU: a sentence about one that this machine has."""
        if not self.gpu.cards:
            return None
        if engine.program:
            cause = f"the chosen engine `{engine.name}` cannot use it. See `corral engine use`"
        elif engine.may_use_gpus:
            cause = "its engine does not find it. `corral engine install` tests that again"
        else:
            cause = self.gpu.why_none()
        return f"The {self.gpu.cards[0].model} is not used: {cause}."

    def describe_cpu(self, engine: Engine, parts: Parts, settings: LoadSettings) -> CpuKernels:
        """What the planner needs to know of this engine's kernels, for one model. Blocks."""
        known = CpuKernels(mapped_types=engine.types_of("product"))
        is_settled = engine.program or engine.may_use_gpus or settings.flash_attention is not None
        if is_settled or "F16" in engine.types_of("attention"):
            return known
        shape, threads = shape_of(parts.weights), settings.threads or usable_cores()
        if not (shape.generates and shape.widest_heads):
            return known
        seconds = attention_seconds(self._home, engine, shape.widest_heads, threads)
        return replace(known, flash_speedup=seconds[1] / seconds[0]) if seconds else known

    async def start(self, engine: Engine, launch: Launch) -> Worker:
        if engine.program:
            engine = await asyncio.to_thread(self.binaries.current, engine)
        try:
            return await self._start(engine, launch)
        except Crashed as error:
            # Only a second time shows that it was the engine's own doing.
            log.info("%s Trying once more.", error.cause)
        return await self._start(engine, launch)

    def blame(self, engine: Engine, error: EngineError) -> None:
        """`engine` failed a load that a later one managed, so the model was not at fault."""
        cause = error.cause.rstrip(".")
        # A lack of memory or somebody's signal says nothing about the kernels.
        if engine.name == "native" and not isinstance(error, OutOfMemory | Interrupted):
            reason = f"they failed where the stock ones work ({cause})"
            self.kernels.condemn(reason)
            _warn_stock(reason)
        else:
            log.warning("The engine `%s` failed, so a slower one is used. %s.", engine.name, cause)

    def examine_wheel(self, *, again: bool = False) -> tuple[bool, bool]:
        """Whether it is for the CPU only, and whether it has llguidance. Kept on disk."""
        path = self._home / "engines" / "wheels" / f"{_wheel()[1]}.json"
        if not again:
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                kept = json.loads(path.read_bytes())
                return bool(kept["cpu_only"]), bool(kept["llguidance"])
        try:
            probe = probe_wheel(None)
        except EngineError:
            # A load will report the same failure, unless a binary serves it.
            return True, False
        facts = {"version": 1, "cpu_only": probe.cpu_only, "llguidance": probe.has_llguidance}
        with contextlib.suppress(StorageError):
            replace_file(path, json.dumps(facts).encode())
        return probe.cpu_only, probe.has_llguidance

    async def _start(self, engine: Engine, launch: Launch) -> Worker:
        worker = await Worker.start(engine, launch, self._home)
        try:
            worker.device_sampling = await calibrate(worker, self._home)
        except BaseException:
            await worker.process.stop()
            raise
        return worker

    def _is_untuned(self) -> bool:
        return self._native and self.kernels.untried and self._runs_the_plain_wheel()

    def _runs_the_plain_wheel(self) -> bool:
        return self.binaries.chosen is None and self.examine_wheel()[0]

    def _on_cpu(self) -> list[Engine]:
        stock = self._wheel_as("stock")
        if self._native and self.examine_wheel()[0] and (library := self.kernels.library):
            return [self._wheel_as("native", library), stock]
        return [stock]

    def _with(self, build: GpuBuild) -> Engine:
        kernels = self.kernels.library if self._native and build.takes_kernels else None
        engine = self._wheel_as("gpu", kernels)
        return replace(engine, identity=f"{engine.identity}-{build.name}", build=build)

    def _wheel_as(self, name: str, kernels: Path | None = None) -> Engine:
        version, build = _wheel()
        return Engine(
            name,
            version,
            f"{name}-{build}" + (f"-{stamp([kernels])}" if kernels else ""),
            kernels,
            may_use_gpus=name == "gpu",
            has_llguidance=self.examine_wheel()[1],
            hooks=hooks_library(self._home) if self._native and name != "stock" else None,
            own_kernels=self.kernels.own if kernels else (),
        )

    def _test(self, build: GpuBuild, progress: Progress, is_asked: bool) -> GpuBuild:
        from corral.engine.gpu.selftest import check

        # It is tested as it will run, so the CPU's kernels come first.
        self.tune(progress)
        progress(Step("Testing the GPU's engine", 0, None, "items"))
        test = partial(
            check, on_cpu=self._on_cpu()[0], home=self._home, must_be_faster=not is_asked
        )
        if (engine := self._with(build)).kernels:
            with contextlib.suppress(EngineError):
                test(engine)
                return build
            build = replace(build, takes_kernels=False)
        test(self._with(build))
        return build


@functools.cache
def _wheel() -> tuple[str, str]:
    """Its version, and a name for its build: CPU and GPU wheels share their versions."""
    wheel = importlib.metadata.distribution("xllamacpp")
    # Installers add and reorder rows, but the hashes of the native code are the build's own.
    rows = (wheel.read_text("RECORD") or "").splitlines()
    native = sorted(row for row in rows if ".so" in row or ".pyd" in row)
    return wheel.version, f"{wheel.version}-{hashlib.sha256(str(native).encode()).hexdigest()[:12]}"


def _warn_stock(reason: str) -> None:
    log.warning(
        "Using the stock kernels, not native ones: %s. `corral engine tune` tries again.",
        reason.rstrip("."),
    )
