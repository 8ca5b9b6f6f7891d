"""A model that is ready to run."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalModel:
    name: str
    """A reference that finds this model again."""
    weights: tuple[Path, ...]
    """The shards, in order. The engine is given the first and finds the rest beside it."""
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    template: str | None = None
    """A chat template that replaces the one in the weights."""
    identity: str
    """Hexadecimal digits that change whenever the weights or the projector do."""
    size_bytes: int
    modified: float
    """In seconds since the epoch."""
