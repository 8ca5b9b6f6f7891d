"""Downloads: in parallel parts, resumed after a kill, retried, and verified by digest."""

from __future__ import annotations

import contextlib
import hashlib
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from corral.core.errors import DownloadFailed
from corral.core.util.atomic import rename
from corral.core.util.progress import Progress, Update
from corral.core.util.units import MIB
from corral.store.downloads.retries import (
    Pauses,
    Transient,
    retrying,
    run_interruptible,
)
from corral.store.local.files import locked, require_space, sync

if TYPE_CHECKING:
    import httpx2


PART_BYTES = 64 * MIB
_CONNECTIONS = 4
# A download that has begun is worth more patience than a question.
_PART_TRIES = 6
_POLL_SECONDS = 0.02
_COUNT = struct.Struct("<Q")


@dataclass(frozen=True, slots=True)
class Remote:
    """A file on a server. `get` sends a request for it with the headers that it is given."""

    name: str
    size_bytes: int
    get: Callable[[dict[str, str]], AbstractContextManager[httpx2.Response]]

    def stream(self, start: int, end: int) -> Iterator[bytes]:
        """Those bytes, unverified, whether or not the server has ranges."""
        if start >= (end := min(end, self.size_bytes)):
            return
        span = {"Range": f"bytes={start}-{end - 1}"} if end - start < self.size_bytes else {}
        with self.get(span) as response:
            at = start if response.status_code == 206 else 0
            if at and not response.headers.get("Content-Range", "").startswith(f"bytes {at}-"):
                raise DownloadFailed(f"The server sent the wrong part of {self.name}.")
            for block in response.iter_bytes():
                if part := block[max(start - at, 0) : end - at]:
                    yield part
                if (at := at + len(block)) >= end:
                    return
            if "html" in response.headers.get("Content-Type", ""):
                raise DownloadFailed(
                    f"The server sent a web page in place of {self.name}. "
                    "Check any proxy or sign-in page in between."
                )
        raise Transient(f"The server sent only part of {self.name}.")

    def read(self, offset: int, length: int, pauses: Pauses | None = None) -> bytes:
        return retrying(lambda: b"".join(self.stream(offset, offset + length)), pauses=pauses)

    def has_ranges(self) -> bool:
        with self.get({"Range": "bytes=0-0"}) as response:
            return response.status_code == 206


class Transfers:
    """All downloads through one of these share its cap on bytes per second."""

    def __init__(self, limit: int | None = None, stall_seconds: float = 30) -> None:
        self.stall_seconds = stall_seconds
        self._limit = limit
        self._lock = threading.Lock()
        self._free_at = 0.0

    def download(
        self,
        remote: Remote,
        sha256: str | None,
        target: Path,
        progress: Progress,
        via: Path | None = None,
    ) -> str | None:
        """`target` appears whole and verified. Of two processes that want it, one downloads.

        The unfinished files lie beside it, or beside `via`, and take that name. With no `sha256`
        any content is taken. Returns its digest, if this call fetched it.
        """
        partial = Path(f"{via or target}.partial")
        for folder in (target.parent, partial.parent):
            folder.mkdir(parents=True, exist_ok=True)

        def report(update: Update) -> None:
            progress(replace(update, sha256=sha256) if update.unit == "bytes" else update)

        waiting = Update(f"Waiting for another download of {remote.name}", 0, None, "items")
        with locked(partial.with_suffix(".lock"), lambda: progress(waiting)):
            while not target.exists():
                download = _Download(remote, partial, self._delay, report)
                digest = download.run()
                download.ledger.unlink()
                if sha256 in (digest, None):
                    sync(partial)
                    rename(partial, target)
                    return digest
                partial.unlink()
                # A power cut can leave holes in what was resumed, so that gets a fresh try.
                if not download.resumed:
                    raise DownloadFailed(
                        f"{remote.name} does not match its published digest. "
                        "Try again, and check any proxy or mirror in between."
                    )
        return None

    def _delay(self, size_bytes: int) -> float:
        if not self._limit:
            return 0
        with self._lock:
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + size_bytes / self._limit
            return self._free_at - now


def bytes_to_come(target: Path, size_bytes: int) -> int:
    """How much more room the download to `target` takes."""
    with contextlib.suppress(OSError, struct.error):
        ledger = target.with_name(f"{target.name}.ledger").read_bytes()
        size_bytes -= sum(count for (count,) in _COUNT.iter_unpack(ledger))
    return 0 if target.exists() else max(size_bytes, 0)


class _Download:
    """Threads fill the parts in order, while the caller hashes the file's finished start.

    A ledger beside the file counts each part's bytes.
    """

    def __init__(
        self, remote: Remote, path: Path, delay: Callable[[int], float], progress: Progress
    ) -> None:
        self._remote, self._path, self._delay, self._progress = remote, path, delay, progress
        self.ledger = path.with_suffix(".ledger")
        size = remote.size_bytes
        self._part = PART_BYTES if size > PART_BYTES and self._has_ranges() else size or 1
        self._starts = range(0, size, self._part)
        self._done = self._recall()
        self.resumed = any(self._done)
        require_space(path.parent, size - sum(self._done), remote.name)
        if not self.resumed:
            self.ledger.write_bytes(bytes(_COUNT.size * len(self._starts)))
            path.write_bytes(b"")
        self._pending = iter(range(len(self._starts)))
        self._pauses = Pauses()
        self._stopped = self._pauses.stopped
        self._writing = threading.Lock()
        self._failure: Exception | None = None

    def run(self) -> str:
        digest, size = hashlib.sha256(), self._remote.size_bytes
        # Windows renames no open file, so no thread has one of its own that could outlast this.
        with (
            self._path.open("r+b") as self._file,
            self.ledger.open("r+b", buffering=0) as self._counts,
            self._path.open("rb", buffering=0) as file,
        ):
            try:
                for _ in self._starts[:_CONNECTIONS]:
                    threading.Thread(target=self._work, name="corral-download", daemon=True).start()
                while (at := file.tell()) < size:
                    self._progress(self._update(sum(self._done)))
                    self._pauses.show(self._progress)
                    if self._failure:
                        raise self._failure
                    ready = self._done[at // self._part] - at % self._part
                    if not ready:
                        self._stopped.wait(_POLL_SECONDS)
                    elif block := file.read(min(ready, 4 * MIB)):
                        digest.update(block)
                    else:
                        break
            finally:
                # A thread that is stuck in the network must write nothing once the lock is let go.
                with self._writing:
                    self._stopped.set()
        self._progress(self._update(size))
        return digest.hexdigest()

    def _update(self, done: int) -> Update:
        return Update(f"Downloading {self._remote.name}", done, self._remote.size_bytes)

    def _has_ranges(self) -> bool:
        def ask(pauses: Pauses) -> bool:
            return retrying(self._remote.has_ranges, pauses=pauses)

        return run_interruptible(ask, self._progress, self._update(0))

    def _recall(self) -> list[int]:
        with contextlib.suppress(FileNotFoundError, struct.error):
            done = [count for (count,) in _COUNT.iter_unpack(self.ledger.read_bytes())]
            if len(done) == len(self._starts) and self._path.exists():
                parts = zip(done, self._starts, strict=True)
                return [min(count, self._end(start) - start) for count, start in parts]
        return [0] * len(self._starts)

    def _end(self, start: int) -> int:
        return min(start + self._part, self._remote.size_bytes)

    def _work(self) -> None:
        try:
            for part in self._pending:
                self._fetch(part)
        except Exception as error:
            self._failure = error

    def _fetch(self, part: int) -> None:
        """Only failures in a row count, so a long download survives all that it gets past."""

        def is_finished() -> bool:
            before = self._done[part]
            try:
                self._fill(part)
            except Transient:
                if self._done[part] == before:
                    raise
                return False
            return True

        while not retrying(is_finished, tries=_PART_TRIES, pauses=self._pauses):
            pass

    def _fill(self, part: int) -> None:
        start = self._starts[part]
        if self._stopped.is_set():
            return
        for block in self._remote.stream(start + self._done[part], self._end(start)):
            with self._writing:
                if self._stopped.is_set():
                    return
                self._file.seek(start + self._done[part])
                self._file.write(block)
                self._file.flush()
                self._counts.seek(part * _COUNT.size)
                self._counts.write(_COUNT.pack(self._done[part] + len(block)))
                self._done[part] += len(block)
            if seconds := self._delay(len(block)):
                self._stopped.wait(seconds)
