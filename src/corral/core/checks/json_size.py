"""Counts what JSON holds without parsing it.

A parser makes up to 70 bytes of objects from one byte of text, and no other thread runs meanwhile.
So a bound on a document's bytes is not enough, and a check after parsing comes too late.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from corral.core.checks import limits
from corral.core.errors import InvalidRequest
from corral.core.util.units import format_bytes

_SLICE_BYTES = 1 << 16
_WIDE_ESCAPE = re.compile(rb"\\u0?[^0]")


class JsonCounter:
    """Takes a document in blocks, cut anywhere, and refuses it as soon as it is over a limit.

    `subject` opens that refusal. An empty list or object counts as holding one value.
    """

    def __init__(self, subject: str, parameter: str | None = None) -> None:
        self._subject, self._parameter = subject, parameter
        self.values = 1
        self.structures = 0
        """Strings, objects and lists. The name of a field is a string."""
        self.text_bytes = 0
        self._in_string = False
        self._encoded_bytes: int | None = None
        """Of the open string, for as long as that may be an image."""
        self._open_escape = b""

    def add(self, block: bytes) -> None:
        for start in range(0, len(block), _SLICE_BYTES):
            self._count(block[start : start + _SLICE_BYTES])
            if self.structures > limits.JSON_STRUCTURES:
                raise self._refusal(
                    f"{limits.JSON_STRUCTURES:,} strings, objects and lists",
                    "fewer messages, tools or texts",
                )
            if self.values > limits.JSON_VALUES:
                raise self._refusal(f"{limits.JSON_VALUES:,} values", "fewer token ids")
            if self.text_bytes > limits.JSON_TEXT_BYTES:
                raise self._refusal(
                    f"{format_bytes(limits.JSON_TEXT_BYTES)} of text", "less at a time"
                )

    def _count(self, block: bytes) -> None:
        size_bytes = len(block)
        if self._open_escape or b"\\" in block:
            block = (self._open_escape + block).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._open_escape = b"\\" if block.endswith(b"\\") else b""
        # The pieces lie inside and outside of strings by turns.
        pieces = block.split(b'"')
        outside = b"".join(pieces[self._in_string :: 2])
        containers = outside.count(b"[") + outside.count(b"{")
        self.values += containers + outside.count(b",")
        self.structures += containers + (len(pieces) - self._in_string) // 2
        self._in_string ^= len(pieces) % 2 == 0
        self._count_text(pieces, size_bytes)

    def _count_text(self, pieces: list[bytes], size_bytes: int) -> None:
        if self._encoded_bytes is not None:
            if not _may_be_base64(pieces[0]):
                self.text_bytes, self._encoded_bytes = self.text_bytes + self._encoded_bytes, None
            elif len(pieces) == 1:
                self._encoded_bytes += size_bytes
                return
        self.text_bytes += size_bytes
        if len(pieces) > 1:
            self._encoded_bytes = 0 if self._in_string and _may_be_base64(pieces[-1]) else None

    def _refusal(self, most: str, less: str) -> InvalidRequest:
        message = f"{self._subject} holds over {most}, which is the limit. Send {less}."
        return InvalidRequest(message, self._parameter)


def check_json(documents: Iterable[str], parameter: str) -> None:
    """For JSON that a request carries inside strings."""
    counter = JsonCounter(f"The JSON in {parameter}", parameter)
    for document in documents:
        counter.add(document.encode(errors="replace"))


def _may_be_base64(piece: bytes) -> bool:
    """Some encoders escape its `+`, `/` and `=`. One wide character makes a whole string wide."""
    is_narrow = piece.isascii() and not (b"\\" in piece and _WIDE_ESCAPE.search(piece))
    return is_narrow and b" " not in piece
