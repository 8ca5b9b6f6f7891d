"""A model that is ready to run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from corral.gguf.header import Header, read_header
from corral.store.files import Hold
from corral.store.manifest import Manifest, fingerprint
from corral.store.package import Package
from corral.store.summary import Summary, summarise


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalModel:
    name: str
    """A reference that finds this model again."""
    weights: tuple[Path, ...]
    """The shards, in order. The engine is given the first and finds the rest beside it."""
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    identity: str
    """Hexadecimal digits that change whenever one of its files does."""
    size_bytes: int
    modified: float
    """In seconds since the epoch."""
    manifest: Manifest | None = None
    """None for a file that runs by its path."""
    problem: str | None = None
    """What is, or may be, wrong with its files."""

    @property
    def package(self) -> Package:
        return self.manifest.package if self.manifest else Package()

    @property
    def digest(self) -> str:
        """Like `identity`, but it also changes with the package."""
        return fingerprint([self.identity, repr(self.package)])

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.weights, *filter(None, [self.projector]), *self.adapters)

    def summary(self) -> Summary:
        if self.manifest and self.manifest.summary.abilities:
            return self.manifest.summary
        headers = [read_header(path, name=self.name) for path in self.weights]
        return summarise(headers, self.package.template, self.projector is not None)

    def hold(self) -> Hold:
        """Until it is closed, no removal takes the model's files."""
        return Hold(self.files)


@dataclass(frozen=True, slots=True)
class Preview:
    """The headers that a model has, or will have once it is pulled."""

    name: str
    weights: tuple[Header, ...]
    projector: Header | None = None
    adapters: tuple[Header, ...] = ()
    package: Package = field(default_factory=Package)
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
            model.package,
        )
