"""What a machine has free for models."""

from __future__ import annotations

from dataclasses import dataclass

from corral.core.util.units import MIB


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    """The engine's name for it, such as `CUDA0`."""
    free_bytes: int
    unified: bool = False
    """Whether its memory is the machine's RAM."""
    description: str = ""

    @property
    def driver_bytes(self) -> int:
        """For its driver's context, kernels and workspaces. CUDA took up to 661 MiB on an H200.
        Metal has no context of its own, and only its compiled shaders are allowed for."""
        return (64 if self.name.startswith(("MTL", "Metal")) else 672) * MIB


@dataclass(frozen=True, slots=True)
class CpuKernels:
    mapped_types: frozenset[str] = frozenset()
    """Types of weights that the CPU multiplies fastest as they are in the file."""
    flash_speedup: float | None = None
    """How many times as fast this model's attention measured on the CPU with flash attention."""


@dataclass(frozen=True, slots=True)
class Machine:
    ram_bytes: int
    cores: int
    gpus: tuple[Gpu, ...] = ()
    snapshot_limit: int | None = None
    """The most bytes of RAM for one model's snapshots."""
    kernels: CpuKernels = CpuKernels()
    has_lazy_memory: bool = True
    """Whether a KV cache in RAM takes memory only as it fills."""
    can_switch_drafts: bool = True
    """Whether drafts can be turned off for one slot."""
