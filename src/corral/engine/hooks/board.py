"""The memory that Corral shares with its hooks in an engine. `c/hook.h` has the same layout."""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from corral.core.checks import limits

_MOST_SLOTS, _MOST_ROWS = 256, 512
SCORE = struct.Struct("if")
"""A token and its logprob. A row is that of a prompt's token, and then of the likeliest ones."""
_UNSCORED = SCORE.pack(-1, 0)


class Board(ctypes.Structure):
    _fields_ = (
        ("no_drafts", ctypes.c_bool * _MOST_SLOTS),
        ("draft_price", ctypes.c_float),
        ("most_rows", ctypes.c_int32),
        *((name, ctypes.c_int32) for name in ("slot", "first", "alternatives", "rows")),
        ("scores", ctypes.c_uint8 * (_MOST_ROWS * (1 + limits.TOP_LOGPROBS) * SCORE.size)),
    )

    @classmethod
    def create(cls, path: Path) -> Self:
        with path.open("w+b") as file:
            file.truncate(ctypes.sizeof(cls))
            return cls.from_buffer(mmap.mmap(file.fileno(), 0))

    def order(self, slot: int, start: int, tokens: Sequence[int], alternatives: int) -> None:
        """Have `tokens`, the first at position `start`, scored as the slot reads up to them."""
        blank = b"".join(SCORE.pack(token, 0) + _UNSCORED * alternatives for token in tokens)
        ctypes.memmove(self.scores, blank, len(blank))
        self.slot, self.first, self.alternatives = slot, start - 1, alternatives
        self.rows = len(tokens)

    def collect(self) -> list[bytes]:
        """Ends the order. Gives the rows up to the first that the engine did not reach."""
        size, count, self.rows = (1 + self.alternatives) * SCORE.size, self.rows, 0
        scores, rows = ctypes.string_at(self.scores, count * size), []
        for at in range(0, len(scores), size):
            if scores.startswith(_UNSCORED, at + SCORE.size):
                break
            rows.append(scores[at : at + size])
        return rows
