"""The models that are loaded under one home, by whichever processes.

Each worker's folder holds its status, and a file placed there asks its owner to stop it.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from corral.core.util.records import read_record
from corral.engine.process import usage
from corral.engine.process.scratch import live_folders

_STATUS = "status.json"
_STOP = "stop"


@dataclass(frozen=True, slots=True)
class Status:
    model: str
    pid: int
    engine: str
    context: int
    slots: int
    ram_bytes: int
    vram_bytes: int
    busy_slots: int
    waiting: int
    expires_at: float | None
    """When it will be unloaded, in seconds since the epoch; None while it is busy or pinned."""
    tokens: int = 0
    """In its KV cache."""
    shared_with: Sequence[str] = ()
    """Other models that this worker serves."""
    device: str = ""
    """Where it runs, in words."""
    slowdown: str | None = None
    """Why a GPU of this machine holds none of it, or only a part."""
    used_bytes: int = 0
    """The RAM that it holds now, once `measured`. `ram_bytes` is the most that it may take."""

    def measured(self) -> Status:
        return replace(self, used_bytes=usage.resident_bytes(usage.family_of(self.pid)))

    @property
    def names(self) -> tuple[str, ...]:
        return (self.model, *self.shared_with)


def publish(folder: Path, status: Status) -> None:
    # It changes with each request and ends with the process, so it is not worth a sync.
    with contextlib.suppress(OSError):
        draft = folder / f"{_STATUS}.new"
        draft.write_text(json.dumps({"version": 1, **asdict(status)}))
        draft.replace(folder / _STATUS)


def loaded(home: Path) -> dict[Path, Status]:
    folders = live_folders(home / "run")
    return {each: status for each in folders if (status := read_record(each / _STATUS, Status))}


def ask_to_stop(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        (folder / _STOP).touch()


def is_asked_to_stop(folder: Path) -> bool:
    return (folder / _STOP).exists()
