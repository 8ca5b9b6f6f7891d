"""Private folders that a later process removes if their owner was killed."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from pathlib import Path

import filelock

from corral.core.errors import StorageError
from corral.core.util.units import MIB
from corral.store.local.files import is_locked, require_space

_PREFIX = "corral-worker-"
_SHARED_MEMORY = Path("/dev/shm")
_LOCK = "owner.lock"
# A new folder is not locked yet. One that holds anything else has been.
_GRACE_SECONDS = 5


class Scratch:
    """Ownership is a held lock, not a process id: containers that share a home reuse those."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        sweep(parent)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        self._lock = filelock.FileLock(self.path / _LOCK, thread_local=False)
        self._lock.acquire()
        # From now on it needs no grace, should its owner be killed before it writes anything.
        (self.path / "locked").touch()

    def remove(self) -> None:
        self._lock.release()
        shutil.rmtree(self.path, ignore_errors=True)


def with_room(folder: Path) -> Path:
    """On a full disk, a worker's few small files go to shared memory."""
    with contextlib.suppress(StorageError):
        require_space(folder, MIB)
        return folder
    return _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else folder


def live_folders(parent: Path) -> list[Path]:
    return [folder for folder in parent.glob(f"{_PREFIX}*") if is_locked(folder / _LOCK)]


def sweep(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        # It may be gone already, or another user's.
        with contextlib.suppress(OSError):
            is_unused = all(path.name == _LOCK for path in folder.iterdir())
            is_new = is_unused and time.time() - folder.stat().st_mtime < _GRACE_SECONDS
            if not (is_new or folder.is_symlink() or is_locked(folder / _LOCK)):
                shutil.rmtree(folder)
