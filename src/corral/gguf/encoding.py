"""Encodes a GGUF header. Values come encoded, so that a copied one stays exactly as it was."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from corral.gguf.formats import TENSOR_TYPES
from corral.gguf.header import Tensor

ALIGNMENT = 32

_VERSION = 3
_UINT8, _UINT32, _STRING, _ARRAY = 0, 4, 8, 9
# The types that llama.cpp's own converter gives the items of an array.
_NUMBERS: dict[type, tuple[int, str]] = {int: (5, "i"), float: (6, "f"), bool: (7, "?")}
_TENSOR_NUMBERS = {kind.name: number for number, kind in TENSOR_TYPES.items()}


def encode_value(value: Any) -> bytes:
    """With its type. An integer is unsigned unless it is in an array."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _string(value)
    if isinstance(value, bytes):
        return struct.pack("<IIQ", _ARRAY, _UINT8, len(value)) + value
    if not isinstance(value, Sequence):
        kind, code = (_UINT32, "I") if type(value) is int else _NUMBERS[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    if not value or isinstance(value[0], str):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_string, value))
    kind, code = _NUMBERS[type(value[0])]
    return struct.pack(f"<IIQ{len(value)}{code}", _ARRAY, kind, len(value), *value)


def encode_header(values: Mapping[str, bytes], tensors: Sequence[Tensor]) -> bytes:
    """All that goes before the tensors' data, which must follow in order, each one padded."""
    parts = [struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(values))]
    parts += [_string(key) + value for key, value in values.items()]
    offset = 0
    for tensor in tensors:
        shape, number = tensor.shape, _TENSOR_NUMBERS[tensor.type]
        parts.append(_string(tensor.name))
        parts.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, number, offset))
        offset += padded_bytes([tensor.size_bytes])
    header = b"".join(parts)
    return header + padding(len(header))


def padding(size_bytes: int) -> bytes:
    return bytes(-size_bytes % ALIGNMENT)


def padded_bytes(sizes: Iterable[int]) -> int:
    return sum(size + -size % ALIGNMENT for size in sizes)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded
