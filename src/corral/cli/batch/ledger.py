"""A batch's output, which is also its only record of what is done.

Each record has a fingerprint of its row and of the job. Their sum over the output must be their sum
over the same rows of the input, which takes one bit of memory for a row.
"""

from __future__ import annotations

import contextlib
import csv
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from corral.cli.batch.formats import CsvFormat, JsonLinesFormat, Written
from corral.core.checks import limits
from corral.core.configuration.home import find_home
from corral.core.errors import InvalidRequest, StorageError
from corral.core.util.atomic import rename

FORMAT_VERSION = 1
_FINGERPRINT = re.compile(r"v(\d+)-([0-9a-f]{16})")


def fingerprint_of(content: bytes) -> str:
    return f"v{FORMAT_VERSION}-{hashlib.sha256(content).hexdigest()[:16]}"


class Ledger:
    """Nothing in the file changes before `appending`. With `retry`, failed rows are not done."""

    def __init__(self, path: Path, form: CsvFormat | JsonLinesFormat, *, retry: bool) -> None:
        self._path, self._form, self._retry = path, form, retry
        self._done = bytearray()
        self._balance = 0
        self.done = self.failed = 0
        self._is_tidy = path.exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        name = hashlib.sha256(os.fsencode(self._path.resolve())).hexdigest()[:32]
        try:
            lock = filelock.FileLock(find_home() / "batches" / f"{name}.lock").acquire(timeout=0)
        except filelock.Timeout:
            raise InvalidRequest(f"Another batch is writing {self._path} now.") from None
        with lock:
            yield

    def read(self, rows: int) -> None:
        """`rows` is how many the input has."""
        self._done = bytearray(rows // 8 + 1)
        for _, written in self._kept():
            if not 0 < written.row <= rows or self.has(written.row):
                raise self._foreign()
            self._done[written.row // 8] |= 1 << written.row % 8
            self._balance += _value(written.fingerprint)
            self.done, self.failed = self.done + 1, self.failed + written.has_failed

    def has(self, row: int) -> bool:
        return bool(self._done[row // 8] >> row % 8 & 1)

    def check(self, fingerprints: Iterator[str]) -> None:
        """Against those of the input's rows that it `has`."""
        if self.done and self._balance != sum(map(_value, fingerprints)):
            raise self._foreign()

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[dict[str, Any]], None]]:
        if not self._is_tidy:
            self._rewrite()
        with self._path.open("ab") as file:

            def append(result: dict[str, Any]) -> None:
                file.write(self._form.encode(result))
                file.flush()
                self.done, self.failed = self.done + 1, self.failed + bool(result["error"])

            yield append

    def _kept(self) -> Iterator[tuple[bytes, Written]]:
        """The whole records. Only the last can be torn, by a kill or a full disk."""
        if not self._path.exists():
            return
        csv.field_size_limit(4 * limits.PROMPT_BYTES)
        with self._path.open("rb") as file:
            if not self._form.header.startswith(header := file.read(len(self._form.header))):
                raise self._foreign()
            self._is_tidy &= header == self._form.header
            records = self._form.records(file)
            for record in filter(bytes.strip, records):
                try:
                    written = self._form.decode(record)
                    _value(written.fingerprint)
                except (ValueError, RecursionError):
                    if next(records, None) or not self._form.may_begin(record):
                        raise self._foreign() from None
                    self._is_tidy = False
                    return
                is_dropped = self._retry and written.has_failed
                self._is_tidy &= record.endswith(b"\n") and not is_dropped
                if not is_dropped:
                    yield record if record.endswith(b"\n") else record + b"\n", written

    def _rewrite(self) -> None:
        path = self._path.resolve()
        path.touch()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            with (draft := Path(folder, path.name)).open("wb") as file:
                file.write(self._form.header)
                file.writelines(record for record, _ in self._kept())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            rename(draft, path)

    def _foreign(self) -> InvalidRequest:
        return InvalidRequest(
            f"{self._path} is not this job's output: it was written by another program, or with "
            "another model, prompt, flags or rows. Name a new file, or delete that one."
        )


def _value(fingerprint: str) -> int:
    if not (found := _FINGERPRINT.fullmatch(fingerprint)):
        raise ValueError
    if int(found[1]) > FORMAT_VERSION:
        raise StorageError("A newer Corral began this output. Upgrade to go on with it.")
    return int(found[2], 16)
