"""Fits a saved slot to a worker with another number of slots.

Each attention cache in the file lists one stream per slot, all empty but one, and the engine
refuses a file with more or fewer. Nothing else in it depends on the plan.
"""

from __future__ import annotations

import mmap
import struct
from pathlib import Path

_VERSION = 4
_CHECKPOINTS = b"SCKP\x01\x00\x00\x00"
_LARGEST_ROW_BYTES = 1 << 24

# Replace the bytes from `start` to `end` with `new`.
_Edit = tuple[int, int, bytes]


def refit(source: Path, target: Path, slots: int, wanted: int, *, has_values: bool) -> bool:
    """Says whether the layout was understood. Latent attention stores no values."""
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            edits = _Layout(data, slots, wanted, has_values).edits()
        except (struct.error, ValueError):
            return False
        with target.open("wb") as output:
            position = 0
            for start, end, new in [*edits, (len(data), len(data), b"")]:
                file.seek(position)
                while position < start:
                    position += output.write(file.read(min(start - position, 1 << 20)))
                output.write(new)
                position = end
    return True


class _Layout:
    def __init__(self, data: mmap.mmap, slots: int, wanted: int, has_values: bool) -> None:
        self._data, self._slots, self._wanted, self._has_values = data, slots, wanted, has_values
        self._at = 0

    def edits(self) -> list[_Edit]:
        _, version, count = self._take("III")
        if version != _VERSION:
            raise ValueError
        self._at += 4 * count
        edits = self._caches()
        # Recurrent state follows the caches and has no streams, nor have its checkpoints.
        if self._data[self._at : self._at + 8] == _CHECKPOINTS:
            self._at += 8
            for _ in range(self._take("I")[0]):
                self._at += 16
                for _ in range(3):
                    edits += self._buffer()
        return edits

    def _buffer(self) -> list[_Edit]:
        (size,) = self._take("Q")
        start = self._at
        self._at += 8
        inner = self._caches() if size > 8 else []
        self._at = start + size
        growth = sum(len(new) - (end - begin) for begin, end, new in inner)
        return [(start - 8, start, struct.pack("=Q", size + growth)), *inner]

    def _caches(self) -> list[_Edit]:
        edits: list[_Edit] = []
        while True:
            start = self._at
            try:
                edits += self._cache()
            except (struct.error, ValueError):
                self._at = start
                return edits

    def _cache(self) -> list[_Edit]:
        start = self._at
        if self._take("I") != (self._slots,):
            raise ValueError
        empty = 0
        while not (cells := self._take("I")[0]):
            empty += 1
            if empty == self._slots:
                raise ValueError
        opening = (start, self._at - 4, struct.pack("=I", self._wanted))
        self._skip_cells(cells)
        self._skip_tensors(cells)
        end = self._at
        if any(self._take(f"{self._slots - empty - 1}I")):
            raise ValueError
        return [opening, (end, self._at, bytes(4 * (self._wanted - 1)))]

    def _skip_cells(self, cells: int) -> None:
        """A cell is a position, a count of one and a sequence; some models add three numbers."""
        for width in (3, 6):
            numbers = struct.unpack_from(f"={width * cells}I", self._data, self._at)
            if set(numbers[1::width]) == {1} and len(set(numbers[width - 1 :: width])) == 1:
                self._at += 4 * width * cells
                return
        raise ValueError

    def _skip_tensors(self, cells: int) -> None:
        transposed, layers, _, _ = self._take("IIII")
        for layer in range(layers * (2 if self._has_values else 1)):
            if transposed and layer >= layers:
                _, element_bytes, width = self._take("III")
                row_bytes = element_bytes * width
            else:
                _, row_bytes = self._take("IQ")
            if not 0 < row_bytes < _LARGEST_ROW_BYTES:
                raise ValueError
            self._at += cells * row_bytes

    def _take(self, codes: str) -> tuple[int, ...]:
        values = struct.unpack_from(f"={codes}", self._data, self._at)
        self._at += struct.calcsize(f"={codes}")
        return values
