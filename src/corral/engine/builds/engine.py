"""One way to run llama.cpp: the wheel on its GPUs or on the CPU, or a `llama-server` binary."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path

from corral.core.errors import EngineError
from corral.engine.builds.probe import list_devices, probe_wheel
from corral.planner.machine import Gpu

log = logging.getLogger("corral")


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    version: str
    identity: str
    """Changes with the version, the kernels or the binary, so it can key saved state."""
    kernels: Path | None = None
    program: Path | None = None
    """The binary, or None for the wheel."""
    flags: frozenset[str] = field(default=frozenset(), repr=False)
    may_use_gpus: bool = False
    has_llguidance: bool = False
    hooks: Path | None = None
    """The library built from `kernels/c/hooks.c`."""
    own_kernels: tuple[str, ...] = ()
    """Those of Corral's own that are in use, such as `product Q4_K`."""

    def types_of(self, operation: str) -> frozenset[str]:
        """The types for which Corral's own kernels do `product` or `attention`."""
        pairs = map(str.split, self.own_kernels)
        return frozenset(kind for done, kind in pairs if done == operation)

    def gpus(self) -> tuple[Gpu, ...]:
        """Those that a plan can use, in the order it counts them, with what is free now. Blocks."""
        if not self.may_use_gpus:
            return ()
        try:
            devices = list_devices(self.program) if self.program else probe_wheel(None).devices
        except EngineError as error:
            log.warning("The engine `%s` could not list its GPUs: %s", self.name, error.cause)
            return ()
        # Like llama.cpp, use an integrated GPU only where there is no other.
        found = [d for d in devices if d.kind == "gpu"] or [d for d in devices if d.kind == "igpu"]
        return tuple(
            Gpu(d.name, d.free_bytes, d.kind == "igpu" or d.name.startswith(("MTL", "Metal")))
            for d in found
        )
