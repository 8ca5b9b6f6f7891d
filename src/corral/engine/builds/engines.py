"""The engines that this home can run, best first."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from corral.core.configuration.settings import Settings
from corral.engine.builds.binaries import Binaries
from corral.engine.builds.engine import Engine, GpuBuild
from corral.engine.builds.probe import stamp
from corral.engine.builds.setup import check_gpu_build
from corral.engine.builds.wheel import examine_wheel, wheel_build
from corral.engine.gpu.devices import Devices
from corral.engine.gpu.installer import Installer
from corral.engine.hooks.build import Hooks
from corral.engine.kernels.build import Kernels, cannot_load


class Engines:
    """Its methods block."""

    def __init__(self, home: Path, settings: Settings) -> None:
        self.home, self.settings = home, settings
        self._native = settings.native
        self.kernels = Kernels(home)
        self.hooks = Hooks(home)
        self.binaries = Binaries(home)
        self.gpu = Installer(home, settings, partial(check_gpu_build, self))
        self.devices = Devices(home)

    def chain(self) -> list[Engine]:
        """The chosen binary or the GPU's engine, then native kernels, then stock ones."""
        chain = self.on_cpu()
        if chosen := self.binaries.chosen:
            return [chosen, *chain]
        if not examine_wheel(self.home).cpu_only:
            return [self._wheel_as("gpu"), *chain]
        build = self.gpu.record.build
        return [self.on_gpu(build), *chain] if build else chain

    def on_cpu(self) -> list[Engine]:
        stock = self._wheel_as("stock")
        if self._native and examine_wheel(self.home).cpu_only and (library := self.kernels.library):
            return [self._wheel_as("native", library), stock]
        return [stock]

    def on_gpu(self, build: GpuBuild) -> Engine:
        kernels = self.kernels.library if self._native and build.takes_kernels else None
        return self._wheel_as("gpu", kernels, build)

    def takes_hooks(self, engine: Engine) -> bool:
        return self._native and not engine.program and engine.name != "stock"

    @property
    def is_untuned(self) -> bool:
        is_wanted = self._native and self.kernels.untried and self.runs_the_plain_wheel
        return is_wanted and not cannot_load()

    @property
    def needs_tuning(self) -> bool:
        hooked = filter(self.takes_hooks, self.chain())
        return self.is_untuned or any(map(self.hooks.are_untried, hooked))

    @property
    def runs_the_plain_wheel(self) -> bool:
        return self.binaries.chosen is None and examine_wheel(self.home).cpu_only

    def _wheel_as(
        self, name: str, kernels: Path | None = None, build: GpuBuild | None = None
    ) -> Engine:
        version, wheel = wheel_build()
        parts = (name, wheel, stamp([kernels]) if kernels else "", build.name if build else "")
        engine = Engine(
            name,
            version,
            "-".join(filter(None, parts)),
            kernels,
            may_use_gpus=name == "gpu",
            has_llguidance=examine_wheel(self.home).llguidance,
            own_kernels=self.kernels.own if kernels else (),
            build=build,
        )
        hooks = self.hooks.working(engine) if self.takes_hooks(engine) else ()
        return replace(engine, hooks=hooks)
