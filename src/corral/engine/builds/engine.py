"""One way to run llama.cpp: the wheel on its GPUs or on the CPU, or a `llama-server` binary."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeAlias

Hook: TypeAlias = Literal["lazy_memory", "token_text", "drafts", "prefix_sharing", "scoring"]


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

    def relocated(self, move: Callable[[Path], Path]) -> GpuBuild:
        wheel, plugin = (path and move(path) for path in (self.wheel, self.plugin))
        return replace(self, wheel=wheel, plugin=plugin, libraries=tuple(map(move, self.libraries)))


@dataclass(frozen=True, slots=True)
class BuildFailure:
    reason: str
    retry_at: float | None = None
    """For one that may pass by itself, in seconds since the epoch."""

    @classmethod
    def of(cls, error: Exception, *, is_passing: bool = False) -> BuildFailure:
        reason = " ".join(getattr(error, "cause", str(error)).split()).rstrip(".")
        return cls(reason, time.time() + 24 * 3600 if is_passing else None)

    @property
    def stands(self) -> bool:
        return self.retry_at is None or self.retry_at > time.time()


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
    hooks: tuple[Path, ...] = ()
    """The libraries of the hooks that have proved themselves on it."""
    own_kernels: tuple[str, ...] = ()
    """Those of Corral's own that are in use, such as `matmul Q4_K`."""
    build: GpuBuild | None = None

    def has_hook(self, name: Hook) -> bool:
        return any(library.stem == name for library in self.hooks)

    def types_of(self, operation: str) -> frozenset[str]:
        """The types for which Corral's own kernels do an operation, such as `matmul`."""
        pairs = map(str.split, self.own_kernels)
        return frozenset(kind for done, kind in pairs if done == operation)
