"""A model that is ready to run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from corral.core.errors import InvalidModel
from corral.core.util.records import cache_record
from corral.gguf.header import Header, read_header
from corral.store.local import abilities
from corral.store.local.files import Hold
from corral.store.local.manifest import Manifest, fingerprint
from corral.store.local.package import Package
from corral.store.local.summary import Summary, summarise

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalModel:
    name: str
    """A reference that finds this model again."""
    weights: tuple[Path, ...]
    """The shards, in order. The engine is given the first and finds the rest beside it."""
    projector: Path | None = None
    adapters: tuple[Path, ...] = ()
    draft_head: Path | None = None
    identity: str
    """Hexadecimal digits that change whenever one of its files does."""
    size_bytes: int
    modified: float
    """In seconds since the epoch."""
    manifest: Manifest | None = None
    """None for a file that runs by its path."""
    problem: str | None = None
    """What is, or may be, wrong with its files."""
    probes: Path | None = field(default=None, compare=False)
    """The folder that keeps what the engine found out about templates."""

    @property
    def package(self) -> Package:
        return self.manifest.package if self.manifest else Package()

    @property
    def digest(self) -> str:
        """Like `identity`, but it also changes with the package."""
        return fingerprint([self.identity, repr(self.package)])

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self.weights, *filter(None, [self.projector, self.draft_head]), *self.adapters)

    def summary(self) -> Summary:
        if self.manifest and self.manifest.summary.abilities:
            summary = self.manifest.summary
        else:
            headers = [read_header(path, name=self.name) for path in self.weights]
            summary = summarise(headers, self.package.template, self.projector is not None)
        if not self.probes or "chat" not in summary.abilities:
            return summary
        found = abilities.corrected(summary.abilities, self.probes / self.digest)
        return replace(summary, abilities=found)

    def head_header(self) -> Header | None:
        """That of its draft head. The model does not need one, so a bad file is only reported."""
        try:
            return read_header(self.draft_head) if self.draft_head else None
        except InvalidModel as error:
            logger.warning("%s runs without its draft head. %s", self.name, error)
            return None

    def note_reasoning(self, reasons: bool) -> None:
        """The engine has tried its template, and that outranks the summary's guess."""
        if self.probes and reasons != ("reason" in self.summary().abilities):
            cache_record(self.probes / self.digest, abilities.Probed(reasons))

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
    draft_head: Header | None = None
    download_bytes: int = 0

    @classmethod
    def of(cls, model: LocalModel) -> Preview:
        return cls(
            model.name,
            tuple(map(read_header, model.weights)),
            read_header(model.projector) if model.projector else None,
            tuple(map(read_header, model.adapters)),
            model.package,
            draft_head=model.head_header(),
        )
