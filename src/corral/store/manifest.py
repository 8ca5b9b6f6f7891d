"""The record that ties a name to its blobs. docs/models.md describes the stored format."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from corral.core.errors import StorageError

# Raise this when an older Corral would misread a manifest. A field it may ignore needs no change.
FORMAT = 1

Role: TypeAlias = Literal["weights", "projector"]


@dataclass(frozen=True, slots=True)
class Layer:
    role: Role
    digest: str
    size_bytes: int

    def __post_init__(self) -> None:
        # A digest becomes a file's name, so no layer exists with an unchecked one.
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", self.digest):
            raise ValueError(f"{self.digest!r} is not a SHA-256 digest")


@dataclass(frozen=True, slots=True)
class Manifest:
    name: str
    variant: str
    """The tag that the layers answer to, which for a name without one is the default chosen."""
    source: str
    """Where the model came from, down to the commit."""
    recipe: str
    """A fingerprint of all that went into the layers. Equal recipes give equal layers."""
    layers: tuple[Layer, ...]

    @property
    def identity(self) -> str:
        return fingerprint([(layer.role, layer.digest) for layer in self.layers])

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
        layers = tuple(Layer(x["role"], x["digest"], x["size_bytes"]) for x in fields["layers"])
        name, variant, source, recipe = (
            str(fields[key]) for key in ("name", "variant", "source", "recipe")
        )
    except (ValueError, KeyError, TypeError):
        return None
    has_weights = any(layer.role == "weights" for layer in layers)
    return Manifest(name, variant, source, recipe, layers) if has_weights else None


def fingerprint(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
