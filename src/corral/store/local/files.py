"""What the store asks of the file system: locks, holds, links, hashes and room."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from corral.core.errors import StorageError
from corral.core.util.progress import Progress, Update
from corral.core.util.units import MIB, format_bytes

if sys.platform != "win32":
    import fcntl

_READ_BYTES = 4 * MIB
_LOCK_POLL_SECONDS = 0.2


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], object] = int) -> Iterator[None]:
    """`on_wait` is called again and again while another holds the lock, and may raise."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=_LOCK_POLL_SECONDS)
        except Timeout:
            on_wait()
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    from filelock import FileLock, Timeout

    try:
        # Taking a lock would make its file, and the folder with it.
        if path.exists():
            with FileLock(path, blocking=False):
                pass
    except Timeout:
        return True
    except OSError:
        pass
    return False


def if_unlocked(path: Path, work: Callable[[], object]) -> None:
    from filelock import FileLock, Timeout

    with contextlib.suppress(Timeout), FileLock(path, blocking=False):
        work()


class Hold:
    """Keeps `remove_unless_held`, in any process, from some files. It ends with its process."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._files: list[BinaryIO] = []
        for path in paths:
            self.add(path)

    def add(self, path: Path) -> bool:
        """Whether the file is there."""
        try:
            self._files.append(file := path.open("rb"))
        except OSError:
            return False
        # Windows removes no open file, and some network file systems have no locks.
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_SH)
        return path.exists()

    def close(self) -> None:
        while self._files:
            self._files.pop().close()


def remove_unless_held(path: Path) -> bool:
    try:
        with contextlib.ExitStack() as stack:
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context(path.open("rb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
    except (BlockingIOError, PermissionError):
        return False
    except FileNotFoundError:
        pass
    return True


def sha256_of(path: Path, label: str, progress: Progress) -> str:
    digest, total = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
            progress(Update(label, file.tell(), total))
    return digest.hexdigest()


def link_or_copy(source: Path, target: Path, *, may_move: bool = False) -> None:
    """A hard link takes no space, and outlives the cache that the file came from."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        with contextlib.suppress(OSError):
            if may_move:
                source.resolve().replace(target)
                source.unlink(missing_ok=True)
                return
        require_space(target.parent, source.stat().st_size)
        shutil.copyfile(source, target)


def is_one_disk(left: Path, right: Path) -> bool:
    return _nearest_existing(left).stat().st_dev == _nearest_existing(right).stat().st_dev


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def require_space(folder: Path, size_bytes: int, what: str = "The model") -> None:
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if size_bytes > free:
        raise StorageError(
            f"{what} needs {format_bytes(size_bytes)} in {folder}, and only "
            f"{format_bytes(free)} is free. Make room on that disk and try again."
        )


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def used_bytes(folder: Path) -> int:
    """What the files below `folder` take. A sparse file counts for what has been written."""
    total = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            if path.is_file() and not path.is_symlink():
                status = path.stat()
                total += min(status.st_size, getattr(status, "st_blocks", status.st_size) * 512)
    return total
