"""The `llama-server` binaries that a home knows: a file for each, and one that names the chosen."""

from __future__ import annotations

import contextlib
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from corral.core.errors import InvalidRequest, StorageError
from corral.core.util.atomic import replace_file
from corral.core.util.records import read_record, write_record
from corral.engine.builds.binary_check import examine
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import identify

BUILTIN = "builtin"
_RESERVED = (BUILTIN, "gpu", "native", "stock")
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,63}")


@dataclass(frozen=True, slots=True)
class _Record:
    program: Path
    build: str
    identity: str
    flags: frozenset[str]
    gpus: bool
    llguidance: bool


class Binaries:
    def __init__(self, home: Path) -> None:
        self.home = home
        self._records = home / "engines" / "binaries"
        self._choice = home / "engines" / "chosen"

    @property
    def chosen(self) -> Engine | None:
        try:
            name = self._choice.read_text(errors="replace").strip()
        except OSError:
            return None
        return self.find(name)

    def all(self) -> list[Engine]:
        found = (self.find(path.stem) for path in sorted(self._records.glob("*.json")))
        return [engine for engine in found if engine]

    def find(self, name: str) -> Engine | None:
        record = self._read(name)
        if record is None or (identity := identify(program_of(record))) == record.identity:
            return record
        # It has changed since its test, and may have gained a GPU.
        return replace(record, identity=identity, may_use_gpus=program_of(record).exists())

    def add(self, name: str, program: Path) -> Engine:
        """Test `program`, and only then record it under `name`."""
        path = self._record(name)
        engine = examine(name, program, self.home)
        facts = (engine.identity, engine.flags, engine.may_use_gpus, engine.has_llguidance)
        write_record(path, _Record(program, engine.version, *facts))
        return engine

    def current(self, engine: Engine) -> Engine:
        """`engine`, tested again if a package manager or a build has replaced its files."""
        record = self._read(engine.name)
        if record is None or record.program != engine.program:
            return engine
        if record.identity == identify(program_of(record)):
            return record
        return self.add(engine.name, program_of(record))

    def use(self, name: str) -> None:
        if name != BUILTIN:
            self.current(self._known(name))
        replace_file(self._choice, f"{name}\n".encode())

    def remove(self, name: str) -> None:
        """Forget it. Only files that Corral itself installed are deleted."""
        record = self._record(name)
        if not record.exists():
            self._known(name)
        if (chosen := self.chosen) and chosen.name == name:
            self.use(BUILTIN)
        try:
            record.unlink()
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder(name))
        except OSError as error:
            raise StorageError(f"Cannot remove {error.filename}: {error.strerror}.") from error

    def folder(self, name: str) -> Path:
        """Where the images installed under `name` are unpacked."""
        return self._record(name).with_suffix(".images")

    def _known(self, name: str) -> Engine:
        if engine := self.find(name):
            return engine
        names = ", ".join([BUILTIN, *(engine.name for engine in self.all())])
        raise InvalidRequest(f"No engine is called {name!r}. There are: {names}.", "name")

    def _record(self, name: str) -> Path:
        if name in _RESERVED:
            raise InvalidRequest(f"{name!r} names the engine that comes with Corral.", "name")
        if not _NAME.fullmatch(name):
            raise InvalidRequest(
                f"{name!r} cannot name an engine: use lower-case letters, digits, `.`, `_` or `-`.",
                "name",
            )
        return self._records / f"{name}.json"

    def _read(self, name: str) -> Engine | None:
        if not _NAME.fullmatch(name) or name in _RESERVED:
            return None
        if not (record := read_record(self._record(name), _Record)):
            return None
        return Engine(
            name,
            record.build,
            record.identity,
            program=record.program,
            flags=record.flags,
            may_use_gpus=record.gpus,
            has_llguidance=record.llguidance,
        )


def program_of(engine: Engine) -> Path:
    assert engine.program
    return engine.program
