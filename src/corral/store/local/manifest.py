"""The record that ties a name to its files. docs/store.md describes the stored format."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Literal, TypeAlias

from corral.core.errors import StorageError
from corral.core.util.records import from_plain
from corral.store.local.package import Package
from corral.store.local.summary import Summary

# Raise this when an older Corral would misread a manifest, or not know a role in it.
FORMAT = 1
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")

Role: TypeAlias = Literal["weights", "projector", "adapter", "draft"]


@dataclass(frozen=True, slots=True)
class Layer:
    """A blob, known by its digest; or somebody else's file, known by its path."""

    role: Role
    digest: str | None
    size_bytes: int
    path: str | None = None

    def __post_init__(self) -> None:
        # A digest becomes a file's name, so no layer exists with an unchecked one.
        if not (DIGEST.fullmatch(self.digest) if self.digest else isinstance(self.path, str)):
            raise ValueError(f"{self.digest!r} is not a SHA-256 digest")


@dataclass(frozen=True, slots=True)
class Manifest:
    name: str
    layers: tuple[Layer, ...]
    package: Package = field(default_factory=Package)
    variant: str = ""
    """The tag that the layers answer to, which for a name without one is the default chosen."""
    source: str = ""
    """Where the model came from, down to the commit. Empty for one that was made here."""
    recipe: str = ""
    """A fingerprint of all that went into the layers. Equal recipes give equal layers."""
    summary: Summary = field(default_factory=Summary)

    @property
    def blobs(self) -> set[str]:
        return {layer.digest for layer in self.layers if layer.digest and not layer.path}

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=2).encode() + b"\n"


def decode_manifest(data: bytes, where: str) -> Manifest | None:
    """None for a damaged manifest, which the next pull replaces."""
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            raise StorageError(
                f"{where} was stored by a newer Corral, in format {fields['format']}; this one "
                f"reads up to {FORMAT}. Upgrade Corral, or set CORRAL_HOME to another folder."
            )
        manifest = from_plain(fields, Manifest)
    except (ValueError, KeyError, TypeError):
        return None
    return manifest if any(layer.role == "weights" for layer in manifest.layers) else None


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
