"""Bounds the work that one constraint may cause."""

from __future__ import annotations

from corral.core.errors import InvalidRequest

# A step is a microsecond or two. Counting them, and not the time, gives the same verdict on a busy
# machine as on an idle one.
STEPS = 400_000


class Exhausted(InvalidRequest):
    """The whole constraint is at fault, not the part that was being read."""


class Budget:
    def __init__(self) -> None:
        self._left = STEPS

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise Exhausted("it is too large or too intricate to enforce. Simplify it.")
