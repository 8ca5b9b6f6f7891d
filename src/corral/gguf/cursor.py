"""Decodes GGUF's values from the start of a byte source, trusting no length that it reads."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias, overload

from corral.core.util.units import KIB, MIB, format_bytes

# Returns the bytes at (offset, length). A range never reaches past the source's stated size.
ReadRange: TypeAlias = Callable[[int, int], bytes]

# The largest vocabularies in use make a header of about 16 MiB.
MAX_HEADER_BYTES = 128 * MIB
MAX_ARRAY_STRINGS = 1 << 22
# Each read may be a network round trip, so the amount held grows fourfold.
_FIRST_READ_BYTES = 256 * KIB
_GROWTH = 4
# Up to this length an array is a plain list, which covers every per-layer setting.
_LONGEST_EAGER_ARRAY = 1024

_STRING, _ARRAY = 8, 9
_NUMBER_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Malformed(Exception):
    """What is wrong with a file, worded to follow its name."""


class LazyArray(Sequence[Any]):
    """A long array, which knows its length and is decoded when an item is first wanted."""

    def __init__(self, length: int, decode: Callable[[], list[Any]]) -> None:
        self._length = length
        self._decode = decode

    @cached_property
    def _items(self) -> list[Any]:
        return self._decode()

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Any]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __repr__(self) -> str:
        return f"<array of {self._length} items>"


class Cursor:
    def __init__(self, read: ReadRange, size: int) -> None:
        self._read = read
        self._size = size
        self._held = bytearray()
        self.position = 0

    def peek(self, length: int) -> bytes:
        """The next bytes, or as many as there are."""
        end = min(self.position + length, self._size)
        self._hold(end)
        return bytes(self._held[self.position : end])

    def unpack(self, codes: str) -> tuple[Any, ...]:
        layout = f"<{codes}"
        return struct.unpack_from(layout, self._held, self._advance(struct.calcsize(layout)))

    def string(self) -> str:
        (length,) = self.unpack("Q")
        start = self._advance(length)
        return self._held[start : self.position].decode(errors="replace")

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array()
        return self.unpack(_number_code(kind))[0]

    def _array(self) -> Sequence[Any]:
        kind, count = self.unpack("IQ")
        if kind == _STRING:
            decode = partial(_decode_strings, self._held, self.position, count)
            self._skip_strings(count)
        else:
            code = _number_code(kind)
            start = self._advance(count * struct.calcsize(f"<{code}"))
            decode = partial(_decode_numbers, self._held, start, count, code)
        return decode() if count <= _LONGEST_EAGER_ARRAY else LazyArray(count, decode)

    def _skip_strings(self, count: int) -> None:
        if count > MAX_ARRAY_STRINGS:
            raise Malformed(f"is damaged: it claims an array of {count:,} strings")
        held, position, length_at = self._held, self.position, _LENGTH.unpack_from
        # This loop is nearly all of a header's cost, so it leaves the bounds check to struct.
        for _ in range(count):
            try:
                position += 8 + length_at(held, position)[0]
            except (struct.error, OverflowError):
                self._hold(position + 8)
                position += 8 + length_at(held, position)[0]
        self._advance(position - self.position)

    def _advance(self, length: int) -> int:
        start = self.position
        self._hold(start + length)
        self.position += length
        return start

    def _hold(self, end: int) -> None:
        held = len(self._held)
        if end <= held:
            return
        if end > self._size:
            raise Malformed(
                f"is cut short or damaged: its header runs past its end at {self._size:,} bytes"
            )
        if end > MAX_HEADER_BYTES:
            raise Malformed(f"is damaged: its header claims over {format_bytes(MAX_HEADER_BYTES)}")
        wanted = min(max(end, held * _GROWTH, _FIRST_READ_BYTES), self._size, MAX_HEADER_BYTES)
        self._held += self._read(held, wanted - held)
        if len(self._held) < end:
            raise Malformed(f"is cut short: it ended at {len(self._held):,} bytes while being read")


def _number_code(kind: int) -> str:
    if kind not in _NUMBER_CODES:
        raise Malformed(f"is damaged: it holds a value of unknown type {kind}")
    return _NUMBER_CODES[kind]


def _decode_numbers(data: bytearray, position: int, count: int, code: str) -> list[Any]:
    return list(struct.unpack_from(f"<{count}{code}", data, position))


def _decode_strings(data: bytearray, position: int, count: int) -> list[Any]:
    strings, length_at = [], _LENGTH.unpack_from
    for _ in range(count):
        start = position + 8
        position = start + length_at(data, position)[0]
        strings.append(data[start:position].decode("utf-8", "replace"))
    return strings
