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


@dataclass(frozen=True, slots=True)
class Machine:
    ram_bytes: int
    cores: int
    gpus: tuple[Gpu, ...] = ()
    snapshot_limit: int | None = None
    """The most bytes of RAM for one model's snapshots."""
