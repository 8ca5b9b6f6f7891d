"""What a machine has free for models."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    """The engine's name for it, such as `CUDA0`."""
    free_bytes: int
    unified: bool = False
    """Whether its memory is the machine's RAM."""
    description: str = ""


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
    """Whether the engine can be kept from drafting in a slot, and takes RAM only as it writes."""
