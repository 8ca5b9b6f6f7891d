"""Reads numbers from a header, and names the key that holds anything else."""

from __future__ import annotations

from collections.abc import Sequence

from corral.core.errors import InvalidModel
from corral.gguf.header import Header


def per_layer(header: Header, key: str, count: int, default: int = 0) -> list[int]:
    """A key holds one number for all layers, or one for each."""
    value = header.get(key, default)
    values = list(value[:count]) if isinstance(value, Sequence) else [value] * count
    if len(values) < count or not all(isinstance(x, int) and x >= 0 for x in values):
        raise damaged(header, key)
    return values


def listed(header: Header, key: str) -> list[int]:
    """A list of any length, or none."""
    value = header.get(key, ())
    return per_layer(header, key, len(value) if isinstance(value, Sequence) else 1)


def number(header: Header, key: str, default: int = 0) -> int:
    return per_layer(header, key, 1, default)[0]


def damaged(header: Header, key: str) -> InvalidModel:
    found = f"{header.architecture}.{key} is {header.get(key, 'missing')!s:.60}"
    return InvalidModel(f"The model's header is damaged: {found}. Get another copy of the model.")
