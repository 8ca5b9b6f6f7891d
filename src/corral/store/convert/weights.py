"""Reads safetensors files a few rows at a time.

The `safetensors` package cannot give BF16 to numpy, and the format is only a JSON index before
the raw numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from corral.core.errors import InvalidModel
from corral.core.util.units import MIB
from corral.gguf.cursor import ReadRange
from corral.store.convert.checkpoint import Unconvertible
from corral.store.sources.file_sets import read_part

Floats: TypeAlias = NDArray[np.float32]
Shape: TypeAlias = tuple[int, ...]

# BF16 is the upper half of a float32, so it is read as an integer and shifted.
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
_LARGEST_INDEX_BYTES = 100 * MIB
# Small enough that quantising a block stays in the processor's cache.
_BLOCK_ELEMENTS = 1 << 17


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Index(BaseModel, extra="allow"):
    __pydantic_extra__: dict[str, _Entry]
    metadata: Any = Field(None, alias="__metadata__")


@dataclass(frozen=True, slots=True)
class _Stored:
    offset: int
    dtype: str
    shape: Shape


class Weights:
    def __init__(self, paths: Sequence[Path], rename: Callable[[str], str]) -> None:
        self._tensors = {
            rename(name): (path, stored)
            for path in paths
            for name, stored in read_index(partial(read_part, path), path.stat().st_size, str(path))
        }
        self.shapes = {name: stored.shape for name, (_, stored) in self._tensors.items()}

    def blocks(self, name: str, row_multiple: int = 1, first_row: int = 0) -> Iterator[Floats]:
        """A tensor in slices along its first axis, each a multiple of `row_multiple` long."""
        path, stored = self._tensors[name]
        if stored.dtype not in _STORAGE:
            raise Unconvertible(f"{name} is stored as {stored.dtype}, not as plain floats")
        storage = np.dtype(_STORAGE[stored.dtype])
        rows, *rest = stored.shape
        width = math.prod(rest)
        step = max(_BLOCK_ELEMENTS // (width * row_multiple), 1) * row_multiple
        with path.open("rb") as file:
            file.seek(stored.offset + first_row * width * storage.itemsize)
            for start in range(first_row, rows, step):
                length = min(step, rows - start) * width * storage.itemsize
                data = file.read(length)
                if len(data) < length:
                    raise InvalidModel(f"{path} was cut short while it was being read.")
                block = np.frombuffer(data, storage).reshape(-1, *rest)
                if stored.dtype == "BF16":
                    block = (block.astype(np.uint32) << 16).view(np.float32)
                yield block.astype(np.float32, copy=False)

    def whole(self, name: str) -> Floats:
        return np.concatenate(list(self.blocks(name)))

    def row(self, name: str, index: int) -> Floats:
        """As a matrix of one row."""
        return next(self.blocks(name, first_row=index))[:1]

    def transposed(self, name: str) -> Iterator[Floats]:
        """Like `blocks`, but the whole matrix is held meanwhile."""
        matrix = self.whole(name).T
        step = max(_BLOCK_ELEMENTS // matrix.shape[1], 1)
        for start in range(0, len(matrix), step):
            yield np.ascontiguousarray(matrix[start : start + step])


def read_index(read: ReadRange, size: int, path: str) -> Iterator[tuple[str, _Stored]]:
    opening = read(0, 8) if size >= 8 else b""
    if opening == b"version ":
        raise InvalidModel(f"{path} is a Git LFS pointer. Run `git lfs pull` to get it.")
    length = int.from_bytes(opening, "little")
    is_sound = 0 < length <= min(size - 8, _LARGEST_INDEX_BYTES)
    try:
        index = _Index.model_validate_json(read(8, length) if is_sound else b"")
    except ValidationError:
        raise InvalidModel(f"{path} is not a whole safetensors file. Get it again.") from None
    for name, entry in index.__pydantic_extra__.items():
        start, end = (8 + length + offset for offset in entry.data_offsets)
        if end > size:
            raise InvalidModel(f"{path} is cut short: {name} lies past its end. Get it again.")
        storage = _STORAGE.get(entry.dtype)
        if storage and end - start != math.prod(entry.shape) * np.dtype(storage).itemsize:
            raise InvalidModel(f"{path} is damaged: the size of {name} does not fit its shape.")
        yield name, _Stored(start, entry.dtype, entry.shape)
