"""One worker's snapshots in RAM. They are files with no name, so they end with this process."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from corral.runtime.cache.prefixes import Kind, State, superseded

# Each holds a file descriptor.
_MOST_SNAPSHOTS = 64


@dataclass(eq=False, slots=True)
class RamSnapshot:
    descriptor: int
    size_bytes: int
    state: State
    kind: Kind
    unwritten: bool = False
    """Whether the disk should have it, and does not yet."""
    users: int = 1

    @property
    def path(self) -> Path:
        """By which the engine's process opens it too."""
        return Path(f"/proc/{os.getpid()}/fd/{self.descriptor}")


class RamCache:
    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.snapshots: list[RamSnapshot] = []
        """The least recently used first."""
        self._open: set[RamSnapshot] = set()

    @property
    def size_bytes(self) -> int:
        return sum(snapshot.size_bytes for snapshot in self._open)

    @property
    def unwritten(self) -> list[RamSnapshot]:
        return [snapshot for snapshot in self.snapshots if snapshot.unwritten]

    @property
    def is_crowded(self) -> bool:
        """Whether half of it cannot be dropped until it is written."""
        sizes = [snapshot.size_bytes for snapshot in self.unwritten]
        return 2 * sum(sizes) > self.limit_bytes or 2 * len(sizes) > _MOST_SNAPSHOTS

    @contextlib.contextmanager
    def blank(self, size_bytes: int, kind: Kind) -> Iterator[RamSnapshot | None]:
        """An empty file to fill and `add`, or None if there is no room for about that size."""
        descriptor = None
        if sys.platform == "linux" and self._make_room(size_bytes):
            with contextlib.suppress(OSError):
                descriptor = os.memfd_create("corral-snapshot")
        if descriptor is None:
            yield None
            return
        self._open.add(snapshot := RamSnapshot(descriptor, size_bytes, State(), kind))
        try:
            yield snapshot
        finally:
            self._let_go(snapshot)

    def add(self, snapshot: RamSnapshot, state: State, *, unwritten: bool) -> None:
        snapshot.state, snapshot.unwritten = state, unwritten
        snapshot.size_bytes = os.fstat(snapshot.descriptor).st_size
        for old in superseded(self.snapshots, state, snapshot.kind):
            self.drop(old)
        snapshot.users += 1
        self.snapshots.append(snapshot)

    @contextlib.contextmanager
    def using(self, snapshot: RamSnapshot) -> Iterator[Path]:
        """Its file stays open meanwhile, even if it is dropped."""
        snapshot.users += 1
        try:
            yield snapshot.path
        finally:
            self._let_go(snapshot)

    def touch(self, snapshot: RamSnapshot) -> None:
        self.snapshots.remove(snapshot)
        self.snapshots.append(snapshot)

    def drop(self, snapshot: RamSnapshot) -> None:
        self.snapshots.remove(snapshot)
        self._let_go(snapshot)

    def _make_room(self, size_bytes: int) -> bool:
        spare = [s for s in self.snapshots if not s.unwritten and s.users == 1]
        pinned_bytes = self.size_bytes - sum(snapshot.size_bytes for snapshot in spare)
        if pinned_bytes + size_bytes > self.limit_bytes:
            return False
        for snapshot in spare:
            if self.size_bytes + size_bytes > self.limit_bytes or self._is_full:
                self.drop(snapshot)
        return not self._is_full

    @property
    def _is_full(self) -> bool:
        return len(self._open) >= _MOST_SNAPSHOTS

    def _let_go(self, snapshot: RamSnapshot) -> None:
        snapshot.users -= 1
        if not snapshot.users:
            self._open.remove(snapshot)
            os.close(snapshot.descriptor)
