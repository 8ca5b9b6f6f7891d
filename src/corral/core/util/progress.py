"""How slow work reports itself, without knowing who is watching."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias


@dataclass(frozen=True, slots=True)
class Update:
    """How far one task has come. Updates with the same label update the same bar."""

    label: str
    done: int
    total: int | None
    unit: Literal["bytes", "items"] = "bytes"
    sha256: str | None = None
    """Of the file that is being moved, where it is known."""


# Called from any thread. It may raise to abandon the work, which then cleans up after itself.
Progress: TypeAlias = Callable[[Update], None]


def silent(update: Update) -> None:
    """The `Progress` of a caller that does not watch."""
