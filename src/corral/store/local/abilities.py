"""What the engine found out about a model's chat template, kept for listings.

Only the engine can render a template. Until a model has run, its summary holds a guess.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from corral.core.util.records import read_record


@dataclass(frozen=True, slots=True)
class Probed:
    reasons: bool


def corrected(guessed: tuple[str, ...], record: Path) -> tuple[str, ...]:
    if not (probed := read_record(record, Probed)):
        return guessed
    others = [ability for ability in guessed if ability != "reason"]
    after = others.index("chat") + 1
    return (*others[:after], *["reason"] * probed.reasons, *others[after:])
