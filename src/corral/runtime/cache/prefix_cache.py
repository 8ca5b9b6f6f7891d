"""Saved slots on disk, shared by every process of a home. It blocks, so call it in a thread.

An SQLite index orders the entries by their tokens. The entry that shares the most with a prompt
is then one of its two neighbours, however many there are. Any fault here is only a miss.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from corral.runtime.cache.prefixes import Kind, State, first, superseded

log = logging.getLogger("corral")

FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (
    scope TEXT, tokens BLOB, stops TEXT, name TEXT UNIQUE, slots INTEGER, checksum TEXT,
    size INTEGER, anchor INTEGER, used REAL, PRIMARY KEY (scope, tokens));
CREATE INDEX IF NOT EXISTS by_use ON entries (used, size, name);
"""
# `slots` counts the KV caches in the file. The engine would refuse an entry with more than one, so
# that is never found, and goes when it is the oldest.
_FIELDS = (
    "SELECT tokens, stops, name, checksum, anchor FROM entries WHERE scope = ? AND slots = 1 AND"
)
_BELOW = f"{_FIELDS} tokens <= ? ORDER BY tokens DESC LIMIT 1"
_ABOVE = f"{_FIELDS} tokens > ? ORDER BY tokens LIMIT 1"
_TURNS = f"{_FIELDS} anchor = {Kind.TURN} AND tokens = substr(?, 1, length(tokens))"
_STEPS_BACK = 8
# A file that is not listed may still be on its way in.
_ABANDONED_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Entry:
    state: State
    name: str
    checksum: str
    kind: Kind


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

    def add(self, file: Path, state: State, kind: Kind, *, copy: bool = False) -> None:
        """Take over a saved file, which is gone afterwards either way; or else `copy` it."""
        kept = self.folder / secrets.token_hex(8)
        listed = False
        with self._index() as index:
            size = file.stat().st_size
            if size <= self._limit(index, size):
                self._sweep(index)
                checksum = _checksum(file, state.scope)
                (shutil.copyfile if copy else shutil.move)(file, kept)
                kept.chmod(0o600)
                index.execute("BEGIN IMMEDIATE")
                self._make_room(index, state, kind, size)
                row = (json.dumps(state.stops), kept.name, 1, checksum, size, kind, time.time())
                index.execute(
                    "INSERT INTO entries VALUES (?,?,?,?,?,?,?,?,?)",
                    (state.scope, state.tokens, *row),
                )
                index.execute("COMMIT")
                listed = True
        for leftover in [kept] * (not listed) + [file] * (not copy):
            with contextlib.suppress(OSError):
                leftover.unlink()

    def trim(self) -> None:
        """Come down to the limit, which may be lower than it was for an earlier process."""
        if self.folder.is_dir():
            with self._index() as index:
                if _held(index) > self.limit_bytes:
                    index.execute("BEGIN IMMEDIATE")
                    self._evict(index, self.limit_bytes)
                    index.execute("COMMIT")
                    index.execute("VACUUM")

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

    def _limit(self, index: sqlite3.Connection, arriving_bytes: int) -> float:
        """However large the setting, the cache leaves most of the disk's free space to others."""
        room = shutil.disk_usage(self.folder).free + _held(index) + arriving_bytes
        return min(self.limit_bytes, room // 4)

    def _make_room(self, index: sqlite3.Connection, state: State, kind: Kind, size: int) -> None:
        same = "SELECT name FROM entries WHERE scope = ? AND tokens = ?"
        outdated = [name for (name,) in index.execute(same, (state.scope, state.tokens))]
        if kind == Kind.TURN:
            rows = index.execute(_TURNS, (state.scope, state.tokens))
            candidates = [_entry(state.scope, row) for row in rows]
        else:
            candidates = _near(index, state)
        outdated += (entry.name for entry in superseded(candidates, state, kind))
        for name in outdated:
            self._drop(index, name)
        self._evict(index, self._limit(index, size) - size)

    def _evict(self, index: sqlite3.Connection, kept_bytes: float) -> None:
        held = _held(index)
        while held and held > kept_bytes:
            name, freed = index.execute("SELECT name, size FROM entries ORDER BY used").fetchone()
            self._drop(index, name)
            held -= freed

    def _sweep(self, index: sqlite3.Connection) -> None:
        """Remove the files that a killed process began and never listed."""
        if not self._swept:
            self._swept = True
            listed = {name for (name,) in index.execute("SELECT name FROM entries")}
            for path in self.folder.iterdir():
                unlisted = path.name not in listed and not path.name.startswith("index.")
                with contextlib.suppress(OSError):
                    if unlisted and time.time() - path.stat().st_ctime > _ABANDONED_SECONDS:
                        path.unlink()

    def _drop(self, index: sqlite3.Connection, name: str) -> None:
        index.execute("DELETE FROM entries WHERE name = ?", (name,))
        (self.folder / Path(name).name).unlink(missing_ok=True)


def _held(index: sqlite3.Connection) -> float:
    return float(index.execute("SELECT total(size) FROM entries").fetchone()[0])


def _entry(scope: str, row: tuple[bytes, str, str, str, int]) -> Entry:
    tokens, listed, name, checksum, kind = row
    stops = json.loads(listed)
    state = State(scope, tokens, None if stops is None else tuple(stops))
    return Entry(state, name, checksum, Kind(kind))


def _near(index: sqlite3.Connection, prompt: State) -> list[Entry]:
    def query(sql: str, tokens: bytes) -> Entry | None:
        row = index.execute(sql, (prompt.scope, tokens)).fetchone()
        return _entry(prompt.scope, row) if row else None

    found = [above] if (above := query(_ABOVE, prompt.tokens)) else []
    bound = prompt.tokens
    # An entry that is a prefix of the prompt sorts before all that branch off after it.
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
