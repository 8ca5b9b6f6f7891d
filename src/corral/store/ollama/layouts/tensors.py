"""Tensors of a file that is yet to be written. Each can give any run of its rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corral.gguf.formats import TENSOR_TYPES, TensorType
from corral.gguf.header import Tensor

Bytes: TypeAlias = NDArray[np.uint8]
Floats: TypeAlias = NDArray[np.float32]

# Ollama's first gpt-oss files hold MXFP4 as OpenAI packs it, under a number that ggml withdrew.
PACKED_MXFP4 = "PACKED_MXFP4"
OLLAMAS_TYPES = TENSOR_TYPES | {4: TensorType(PACKED_MXFP4, 32, 17)}
_BY_NAME = {kind.name: kind for kind in OLLAMAS_TYPES.values()}


@dataclass(frozen=True, slots=True)
class Rows:
    shape: tuple[int, ...]
    """In ggml's order: the length of a row comes first."""
    type: str
    read: Callable[[BinaryIO, int, int], Bytes]
    """Given the source file, a first row and a count, returns a line of bytes for each row."""

    @property
    def count(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def row_bytes(self) -> int:
        kind = _BY_NAME[self.type]
        return math.prod(self.shape[:1]) // kind.block_elements * kind.block_bytes

    @property
    def size_bytes(self) -> int:
        return self.count * self.row_bytes


def copied(tensor: Tensor) -> Rows:
    def read(file: BinaryIO, start: int, count: int) -> Bytes:
        file.seek(tensor.offset + start * rows.row_bytes)
        return np.frombuffer(file.read(count * rows.row_bytes), np.uint8).reshape(count, -1)

    rows = Rows(tensor.shape, tensor.type, read)
    return rows


def as_floats(rows: Rows, kind: str = "F32") -> Rows:
    """In F32 or F16."""

    def read(file: BinaryIO, start: int, count: int) -> Bytes:
        import gguf

        values = gguf.dequantize(
            rows.read(file, start, count), gguf.GGMLQuantizationType[rows.type]
        )
        return values.astype(np.float32 if kind == "F32" else np.float16).view(np.uint8)

    return rows if rows.type == kind else Rows(rows.shape, kind, read)


def computed(rows: Rows, shape: tuple[int, ...], compute: Callable[[Floats], Floats]) -> Rows:
    """From all the values of a small tensor, in numpy's order of dimensions."""

    def read(file: BinaryIO, start: int, count: int) -> Bytes:
        values = as_floats(rows).read(file, 0, rows.count).view(np.float32)
        result = np.ascontiguousarray(compute(values.reshape(rows.shape[::-1])))
        return result.reshape(-1, shape[0]).view(np.uint8)[start : start + count]

    return Rows(shape, "F32", read)


def first_rows(rows: Rows, count: int) -> Rows:
    return replace(rows, shape=(rows.shape[0], min(count, rows.count)))


def one_row(rows: Rows, index: int) -> Rows:
    if index >= rows.count:
        raise IndexError(index)
    return Rows(rows.shape[:1], rows.type, lambda file, *_: rows.read(file, index, 1))


def every_other(rows: Rows, first: int) -> Rows:
    """One of two matrices whose rows take turns."""
    length, height, *rest = rows.shape
    return Rows(
        (length, height // 2, *rest),
        rows.type,
        lambda file, start, count: rows.read(file, 2 * start, 2 * count)[first::2],
    )


def stacked(parts: Sequence[Rows]) -> Rows:
    """Matrices of one shape, or vectors, one after the other. Mixed types become F16."""
    (shape,) = {part.shape for part in parts}
    if len({part.type for part in parts}) > 1:
        parts = [as_floats(part, "F16" if shape[1:] else "F32") for part in parts]

    def read(file: BinaryIO, start: int, count: int) -> Bytes:
        whole = np.concatenate([part.read(file, 0, part.count) for part in parts])
        return whole.reshape(rows.count, -1)[start : start + count]

    rows = Rows((*shape[:-1], shape[-1] * len(parts)), parts[0].type, read)
    return rows


def paired_for_rope(rows: Rows, heads: int) -> Rows:
    """In each head, row i and row i + half become neighbours."""

    def read(file: BinaryIO, start: int, count: int) -> Bytes:
        halves = rows.read(file, 0, rows.count).reshape(heads, 2, -1, rows.row_bytes)
        return halves.swapaxes(1, 2).reshape(rows.count, -1)[start : start + count]

    return replace(rows, read=read)


def as_ggml_mxfp4(rows: Rows) -> Rows:
    """OpenAI packs neighbouring values into a byte, and ggml packs value i with value i + 16."""

    def read(file: BinaryIO, start: int, count: int) -> Bytes:
        blocks = rows.read(file, start, count).reshape(-1, 17)
        low, high, result = blocks[:, 1:9], blocks[:, 9:], blocks.copy()
        result[:, 1::2] = (low & 0x0F) | (high << 4)
        result[:, 2::2] = (low >> 4) | (high & 0xF0)
        return result.reshape(count, -1)

    return Rows(rows.shape, "MXFP4", read)
