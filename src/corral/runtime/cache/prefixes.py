"""Token sequences as the scheduler compares them, and how much of one a saved state can serve."""

from __future__ import annotations

import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

_WIDTH = 4


def pack(tokens: Iterable[int]) -> bytes:
    """As bytes, sequences compare at memory speed, and sort next to those with the same start."""
    return array.array("i", tokens).tobytes()


def length(packed: bytes) -> int:
    return len(packed) // _WIDTH


def first(packed: bytes, count: int) -> bytes:
    return packed[: count * _WIDTH]


def shared(left: bytes, right: bytes) -> int:
    counts = range(1, min(length(left), length(right)) + 1)
    return bisect_left(counts, True, key=lambda count: not left.startswith(first(right, count)))


@dataclass(frozen=True, slots=True)
class State:
    """What a slot or a snapshot holds."""

    scope: str = ""
    """Names all that shaped it besides the tokens. States of different scopes share nothing."""
    tokens: bytes = b""
    stops: tuple[int, ...] | None = None
    """The earlier positions that it can go back to, if not all. Sliding-window and recurrent
    memory has forgotten the rest."""

    def __len__(self) -> int:
        return length(self.tokens)

    def shared(self, other: State) -> int:
        return shared(self.tokens, other.tokens) if self.scope == other.scope else 0

    def serves(self, prompt: State) -> int:
        """How many of the prompt's tokens need no reading. The last is always read."""
        common = min(self.shared(prompt), len(prompt) - 1)
        if self.stops is None or common == len(self):
            return common
        return max((stop for stop in self.stops if stop <= common), default=0)
