"""A model that is ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from corral.gguf.header import Header, read_header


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


@dataclass(frozen=True, slots=True)
class Preview:
    """The headers that a model has, or will have once it is pulled."""

    name: str
    weights: tuple[Header, ...]
    projector: Header | None = None
    adapters: tuple[Header, ...] = ()
    variant: str | None = None
    variants: Mapping[str, int] = field(default_factory=dict)
    """The bytes of weights under each tag that its source can give, `variant` among them."""

    @classmethod
    def of(cls, model: LocalModel) -> Preview:
        return cls(
            model.name,
            tuple(map(read_header, model.weights)),
            read_header(model.projector) if model.projector else None,
            tuple(map(read_header, model.adapters)),
        )
