"""Rules for entries with commas between them, of which some may be left out."""

from __future__ import annotations

import math
from typing import NamedTuple

from corral.grammar.notations.lark import Lark


class Slot(NamedTuple):
    """An entry. One that `repeats` counts as one towards a minimum, and in full to a maximum."""

    entry: str
    required: bool
    repeats: bool = False


class Runs:
    def __init__(self, grammar: Lark, comma: str) -> None:
        self._grammar = grammar
        self._comma = comma
        self._known: dict[tuple[tuple[Slot, ...], int, float], str | None] = {}

    def repeat(self, entry: str, least: int, most: float) -> str:
        """`entry` from `least` to `most` times, and at least once."""
        if most == 1:
            return entry
        top = "" if most == math.inf else most - 1
        return f"{entry} ({self._comma} {entry}){{{max(least - 1, 0)},{top}}}"

    def of(self, slots: tuple[Slot, ...], least: int, most: float) -> str | None:
        """`least` to `most` entries in the slots' order, and at least one. None if impossible."""
        self._grammar.budget.spend(3 + len(slots) // 2)
        least = max(least, 1, sum(slot.required for slot in slots))
        if not slots[-1].repeats:
            most = min(most, len(slots))
        if least > min(most, len(slots)):
            return None
        if len(slots) == 1:
            return self.repeat(slots[0].entry, 1, most)
        if all(slot.required for slot in slots):
            return f" {self._comma} ".join(slot.entry for slot in slots)
        if (key := (slots, least, most)) not in self._known:
            self._known[key] = self._grammar.rule(self._halves(slots, least, most))
        return self._known[key]

    def _halves(self, slots: tuple[Slot, ...], least: int, most: float) -> list[str]:
        """Halving keeps the rules shallow, where a rule for each slot would nest as many deep."""
        left, right = slots[: len(slots) // 2], slots[len(slots) // 2 :]
        needs_left, needs_right = (sum(slot.required for slot in half) for half in (left, right))
        found = [
            None if needs_right else self.of(left, least, most),
            None if needs_left else self.of(right, least, most),
        ]
        unlimited = most == math.inf or (most == len(slots) and not right[-1].repeats)
        if unlimited and least <= max(needs_left, 1) + max(needs_right, 1):
            pairs = [(self.of(left, 1, math.inf), self.of(right, 1, math.inf))]
        else:
            pairs = [
                (self.of(left, count, count), self.of(right, least - count, most - count))
                for count in range(1, len(left) + 1)
            ]
        found += (f"{first} {self._comma} {second}" for first, second in pairs if first and second)
        return [alternative for alternative in found if alternative]
