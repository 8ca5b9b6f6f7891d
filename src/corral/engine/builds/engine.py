"""One way to run llama.cpp: the wheel on its GPUs or on the CPU, or a `llama-server` binary."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class GpuBuild:
    """What gives the engine a GPU: another wheel in place of the installed one, or a plug-in."""

    name: str
    backend: str
    wheel: Path | None = None
    """The folder in which it is unpacked."""
    libraries: tuple[Path, ...] = ()
    """Those that it needs and the system lacks, in the order in which to load them."""
    plugin: Path | None = None
    registrations: tuple[tuple[str, ...], ...] = ()
    """The plug-in's functions that give its devices, each with its arguments."""
    takes_kernels: bool = True
    """Whether it works beside the native CPU kernels."""

    @property
    def paths(self) -> tuple[Path, ...]:
        return (*filter(None, (self.wheel, self.plugin)), *self.libraries)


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
    build: GpuBuild | None = None

    def types_of(self, operation: str) -> frozenset[str]:
        """The types for which Corral's own kernels do an operation, such as `product`."""
        pairs = map(str.split, self.own_kernels)
        return frozenset(kind for done, kind in pairs if done == operation)
