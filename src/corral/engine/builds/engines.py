"""The engines that this home can run, best first."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import importlib.metadata
import json
import logging
from dataclasses import replace
from pathlib import Path

from corral.core.errors import EngineError, StorageError
from corral.core.home import replace_file
from corral.core.progress import Progress
from corral.core.settings import LoadSettings
from corral.engine.builds.binaries import Binaries
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import probe_wheel, stamp
from corral.engine.client.worker import Worker
from corral.engine.kernels.build import Kernels
from corral.engine.kernels.flash import attention_seconds
from corral.engine.kernels.hooks import hooks_library
from corral.engine.process.launch import Launch
from corral.engine.process.process import Crashed, Interrupted, OutOfMemory
from corral.planner.cores import usable_cores
from corral.planner.fit import Parts
from corral.planner.machine import CpuKernels
from corral.planner.shape import shape_of

log = logging.getLogger("corral")


class Engines:
    def __init__(self, home: Path, *, native: bool) -> None:
        self._home = home
        self._native = native
        self.kernels = Kernels(home)
        self.binaries = Binaries(home)

    @property
    def wants_tuning(self) -> bool:
        return self._native and self.kernels.untried and self.binaries.chosen is None

    def tune(self, progress: Progress) -> None:
        """Build the native kernels. A failure is worth one line, since the stock ones work."""
        try:
            if self.examine_wheel()[0]:
                self.kernels.build(progress)
        except EngineError as error:
            _warn_stock(error.cause)

    def chain(self) -> list[Engine]:
        """The chosen binary or the wheel on its GPUs, then native kernels, then stock ones."""
        version, build = _wheel()
        cpu_only, has_llguidance = self.examine_wheel()

        def wheel(name: str, kernels: Path | None = None) -> Engine:
            identity = f"{name}-{build}" + (f"-{stamp([kernels])}" if kernels else "")
            return Engine(
                name,
                version,
                identity,
                kernels,
                may_use_gpus=name == "gpu",
                has_llguidance=has_llguidance,
                hooks=hooks_library(self._home) if self._native and name != "stock" else None,
                own_kernels=self.kernels.own if kernels else (),
            )

        chain = []
        if chosen := self.binaries.chosen:
            chain.append(chosen)
        elif not cpu_only:
            chain.append(wheel("gpu"))
        if self._native and cpu_only and (library := self.kernels.library):
            chain.append(wheel("native", library))
        return [*chain, wheel("stock")]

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
            return await Worker.start(engine, launch, self._home)
        except Crashed as error:
            # Only a second time shows that it was the engine's own doing.
            log.info("%s Trying once more.", error.cause)
        return await Worker.start(engine, launch, self._home)

    def blame(self, engine: Engine, error: EngineError) -> None:
        """`engine` failed a load that a later one managed, so the model was not at fault."""
        cause = error.cause.rstrip(".")
        # A lack of memory or somebody's signal says nothing about the kernels.
        if engine.kernels and not isinstance(error, OutOfMemory | Interrupted):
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
