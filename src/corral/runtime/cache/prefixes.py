"""Token sequences as the scheduler compares them, and how much of one a saved state can serve."""

from __future__ import annotations

import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeVar

_WIDTH = 4
# A conversation's next save differs from its last in no more than the closing tokens.
_SUPERSEDED_WITHIN = 32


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
    """The earlier positions that it can go back to, if not all. A sliding-window or recurrent
    model has only its checkpoints."""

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


class Kind(IntEnum):
    """Why a snapshot was taken. The numbers are stored."""

    LATEST = 0
    """As far as a conversation has come."""
    SHARED = 1
    """A start that several conversations have in common."""
    TURN = 2
    """To the end of a conversation's last user message."""


class Saved(Protocol):
    @property
    def state(self) -> State: ...
    @property
    def kind(self) -> Kind: ...


S = TypeVar("S", bound=Saved)


def superseded(snapshots: Iterable[S], new: State, kind: Kind) -> list[S]:
    """Those that a new one makes needless. The turn before stays, for an edit of the last."""
    same, earlier = [], []
    for old in snapshots:
        common = old.state.shared(new)
        if common == len(old.state) == len(new):
            same.append(old)
        elif common and len(old.state) - common < _SUPERSEDED_WITHIN and old.kind == kind:
            earlier.append(old)
    earlier.sort(key=lambda old: len(old.state))
    return same + {Kind.LATEST: earlier, Kind.TURN: earlier[:-1], Kind.SHARED: []}[kind]
