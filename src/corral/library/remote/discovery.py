"""How a client finds the server that runs for its home."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import corral
from corral.core.errors import StorageError
from corral.core.util.records import read_record, write_record
from corral.engine.process.scratch import Scratch, live_folders

log = logging.getLogger("corral")

_FILE = "server.json"


@dataclass(frozen=True, slots=True)
class ServerRecord:
    host: str
    port: int
    token: str
    certificate: str | None
    model: str | None
    release: str = corral.__version__

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{self.port}"


@contextlib.contextmanager
def published(home: Path, record: ServerRecord) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.callback((scratch := Scratch(home / "run")).remove)
            write_record(scratch.path / _FILE, record)
        except (OSError, StorageError) as error:
            log.warning(
                "%s. Commands will find this server only by CORRAL_SERVER.", str(error).rstrip(".")
            )
        yield


def find(home: Path) -> ServerRecord | None:
    return next(find_all(home), None)


def find_all(home: Path) -> Iterator[ServerRecord]:
    """Only servers of this very release, since the routes that clients use are private."""
    for folder in live_folders(home / "run"):
        record = read_record(folder / _FILE, ServerRecord)
        if record and record.release == corral.__version__:
            yield record
