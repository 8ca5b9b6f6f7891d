"""Saved slots on disk, shared by every process of a home. It blocks, so call it in a thread.

An SQLite index orders the entries by their tokens. The entry that shares the most with a prompt
is then one of its two neighbours, however many there are. Any fault here is only a miss.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from corral.runtime.cache.prefixes import State, first

log = logging.getLogger("corral")

FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    scope TEXT, tokens BLOB, stops TEXT, name TEXT UNIQUE, slots INTEGER, checksum TEXT,
    size INTEGER, anchor INTEGER, used REAL, PRIMARY KEY (scope, tokens));
CREATE INDEX IF NOT EXISTS by_use ON entries (used, size, name);
"""
_FIELDS = "SELECT tokens, stops, name, slots, checksum, anchor FROM entries WHERE scope = ? AND"
_BELOW = f"{_FIELDS} tokens <= ? ORDER BY tokens DESC LIMIT 1"
_ABOVE = f"{_FIELDS} tokens > ? ORDER BY tokens LIMIT 1"
# A conversation's next save differs from its last in no more than the closing tokens.
_SUPERSEDED_WITHIN = 32
_STEPS_BACK = 8


@dataclass(frozen=True, slots=True)
class Entry:
    state: State
    name: str
    slots: int
    """Of the worker that saved it."""
    checksum: str
    anchor: bool
    """Whether it was saved as a start that several prompts share."""


class PrefixCache:
    def __init__(self, home: Path, limit_bytes: int) -> None:
        self.folder = home / "cache" / f"prefixes-{FORMAT_VERSION}"
        self.limit_bytes = limit_bytes
        self._swept = False

    def near(self, prompt: State) -> list[Entry]:
        """The entries that share the most with `prompt`, and shorter ones that may serve more."""
        found: list[Entry] = []
        with self._index() as index:
            found += _near(index, prompt)
        return found

    def lend(self, entry: Entry, target: Path) -> bool:
        """Put a verified link to the entry at `target`, where eviction cannot reach it.

        The engine aborts on a short file and accepts a damaged one.
        """
        intact = False
        with contextlib.suppress(OSError):
            try:
                os.link(self.folder / entry.name, target)
            except OSError:
                shutil.copyfile(self.folder / entry.name, target)
            intact = _checksum(target, entry.state.scope) == entry.checksum
        with self._index() as index:
            if intact:
                index.execute(
                    "UPDATE entries SET used = ? WHERE name = ?", (time.time(), entry.name)
                )
            else:
                self._drop(index, entry.name)
        return intact

    def add(self, file: Path, state: State, slots: int, *, anchor: bool) -> None:
        """Take over a saved file, which is gone afterwards either way."""
        with self._index() as index:
            size, checksum = file.stat().st_size, _checksum(file, state.scope)
            index.execute("BEGIN IMMEDIATE")
            self._sweep(index)
            for old in _near(index, state):
                outdated = len(old.state) - old.state.shared(state) < _SUPERSEDED_WITHIN
                if old.state.tokens == state.tokens or (outdated and not old.anchor and not anchor):
                    self._drop(index, old.name)
            if self._make_room(index, size):
                file.chmod(0o600)
                shutil.move(file, self.folder / file.name)
                row = (
                    json.dumps(state.stops),
                    file.name,
                    slots,
                    checksum,
                    size,
                    anchor,
                    time.time(),
                )
                index.execute(
                    "INSERT INTO entries VALUES (?,?,?,?,?,?,?,?,?)",
                    (state.scope, state.tokens, *row),
                )
            index.execute("COMMIT")
        file.unlink(missing_ok=True)

    def size_bytes(self) -> int:
        total = 0
        for path in self.folder.parent.glob("prefixes-*/*"):
            with contextlib.suppress(OSError):
                total += path.stat().st_size
        return total

    def clear(self) -> None:
        for folder in self.folder.parent.glob("prefixes-*"):
            shutil.rmtree(folder, ignore_errors=True)

    @contextlib.contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        """Swallows what fails inside it. A connection for each use follows a cleared cache."""
        path = self.folder / "index.sqlite"
        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                if not path.exists():
                    path.touch(0o600)
                index = sqlite3.connect(path, timeout=5, isolation_level=None)
                stack.callback(index.close)
                index.executescript(f"PRAGMA synchronous=OFF; PRAGMA secure_delete=ON; {_SCHEMA}")
            except (OSError, sqlite3.Error) as error:
                self._recover(error)
                # With no table, the caller's first statement fails and is swallowed below.
                index = stack.enter_context(contextlib.closing(sqlite3.connect(":memory:")))
            try:
                yield index
            except (OSError, sqlite3.Error, ValueError, TypeError) as error:
                self._recover(error)

    def _recover(self, error: Exception) -> None:
        log.debug("The prefix cache failed: %s", error)
        # An operational error passes, like a lock or a full disk. The others mean damage.
        if not isinstance(error, OSError | sqlite3.OperationalError):
            self.clear()

    def _make_room(self, index: sqlite3.Connection, size: int) -> bool:
        (held,) = index.execute("SELECT total(size) FROM entries").fetchone()
        # However large the setting, the cache leaves most of the disk's free space to others.
        limit = min(self.limit_bytes, (shutil.disk_usage(self.folder).free + held + size) // 4)
        while size <= limit < held + size:
            name, freed = index.execute("SELECT name, size FROM entries ORDER BY used").fetchone()
            self._drop(index, name)
            held -= freed
        return bool(size <= limit)

    def _sweep(self, index: sqlite3.Connection) -> None:
        """Remove the files that a killed process moved in and never listed."""
        if not self._swept:
            self._swept = True
            listed = {name for (name,) in index.execute("SELECT name FROM entries")}
            for path in self.folder.iterdir():
                if path.name not in listed and not path.name.startswith("index."):
                    path.unlink(missing_ok=True)

    def _drop(self, index: sqlite3.Connection, name: str) -> None:
        index.execute("DELETE FROM entries WHERE name = ?", (name,))
        (self.folder / Path(name).name).unlink(missing_ok=True)


def _near(index: sqlite3.Connection, prompt: State) -> list[Entry]:
    def query(sql: str, tokens: bytes) -> Entry | None:
        if not (row := index.execute(sql, (prompt.scope, tokens)).fetchone()):
            return None
        stops = json.loads(row[1])
        return Entry(State(prompt.scope, row[0], None if stops is None else tuple(stops)), *row[2:])

    found = [above] if (above := query(_ABOVE, prompt.tokens)) else []
    bound = prompt.tokens
    # An entry that is a whole start of the prompt sorts before all that branch off after it.
    while len(found) < _STEPS_BACK and (below := query(_BELOW, bound)):
        found.append(below)
        common = below.state.shared(prompt)
        if common in (0, len(below.state)):
            break
        bound = first(prompt.tokens, common)
    return found


def _checksum(path: Path, scope: str) -> str:
    digest = xxhash.xxh3_128(scope.encode())
    with path.open("rb", buffering=0) as file:
        block = memoryview(bytearray(1 << 18))
        while count := file.readinto(block):
            digest.update(block[:count])
    return digest.hexdigest()
