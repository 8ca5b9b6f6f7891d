"""Finds the rules of a grammar that can come to an end."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable


def ending(alternatives: Iterable[tuple[str, Iterable[str]]]) -> set[str]:
    """Each alternative is a rule, and the rules that must end for it to end that way."""
    waiting: dict[str, list[tuple[str, set[str]]]] = defaultdict(list)
    ready = []
    for rule, needs in alternatives:
        missing = set(needs)
        for name in missing:
            waiting[name].append((rule, missing))
        if not missing:
            ready.append(rule)
    found = set()
    while ready:
        found.add(name := ready.pop())
        for rule, missing in waiting.pop(name, ()):
            missing.discard(name)
            if not missing:
                ready.append(rule)
    return found
