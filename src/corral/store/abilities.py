"""What the engine found out about a model's chat template, kept for listings.

Only the engine can render a template. Until a model has run, its summary holds a guess.
"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

from corral.core.errors import StorageError
from corral.core.home import replace_file


def corrected(guessed: tuple[str, ...], record: Path) -> tuple[str, ...]:
    try:
        reasons = bool(json.loads(record.read_bytes())["reasons"])
    except (OSError, ValueError, KeyError, TypeError):
        return guessed
    others = [ability for ability in guessed if ability != "reason"]
    after = others.index("chat") + 1
    return (*others[:after], *["reason"] * reasons, *others[after:])


def keep(record: Path, *, reasons: bool) -> None:
    with contextlib.suppress(StorageError):
        replace_file(record, json.dumps({"version": 1, "reasons": reasons}).encode())
