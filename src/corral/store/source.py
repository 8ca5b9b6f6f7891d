"""A set of named files that a model is made from: a repository or a folder."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol, runtime_checkable

from corral.core.errors import ModelNotFound
from corral.store.manifest import fingerprint

# Raise this when the converter's output changes, so that a pull redoes older conversions.
CONVERTER_VERSION = 1

# All that the converter may read. A change to any other file leaves a conversion current.
_CONVERTER_INPUTS = (
    "*.safetensors",
    "model.safetensors.index.json",
    "*config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "modules.json",
)


@dataclass(frozen=True, slots=True)
class SourceFile:
    size_bytes: int
    version: str
    """Changes whenever the content does."""
    sha256: str | None = None
    """Where the source states it. `fetch` then returns only content that matches."""


class Source(Protocol):
    name: str
    location: str
    files: Mapping[str, SourceFile]

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """Where these files can be read on this machine, which may take a download."""

    def read(self, name: str, offset: int, length: int) -> bytes:
        """A part of a file, without fetching the rest."""


@runtime_checkable
class Delivering(Protocol):
    """A source with a cache of its own, which knows best how to get a file out of that."""

    def deliver(self, targets: Mapping[str, Path]) -> None: ...


class Folder:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise ModelNotFound(f"There is no folder {path}.")
        self._path = path
        self.name = self.location = str(path)
        # Numbered subfolders hold sentence-transformers' modules. Others, such as the checkpoints
        # of a training run, are no part of the model.
        found = (*path.iterdir(), *path.glob("[0-9]*_*/*"), *path.glob("additional_chat_*/*"))
        self.files: Mapping[str, SourceFile] = {
            file.relative_to(path).as_posix(): describe_file(file)
            for file in found
            if file.is_file()
        }

    def fetch(self, names: Sequence[str]) -> list[Path]:
        return [self._path / name for name in names]

    def read(self, name: str, offset: int, length: int) -> bytes:
        return read_part(self._path / name, offset, length)


class Snapshot:
    """One revision of a repository in a Hugging Face cache, as far as it was downloaded."""

    def __init__(self, repository_folder: Path, revision: str) -> None:
        self.name = repository_folder.name.removeprefix("models--").replace("--", "/")
        ref = repository_folder / "refs" / revision
        self.commit = ref.read_text().strip() if ref.is_file() else revision
        self.folder = repository_folder / "snapshots" / self.commit
        self.files = {
            path.relative_to(self.folder).as_posix(): _describe_cached(path)
            for path in self.folder.rglob("*")
            if path.is_file()
        }


def _describe_cached(path: Path) -> SourceFile:
    if not path.is_symlink():
        return describe_file(path)
    # The cache names a blob by the same hash that the Hub lists for it.
    blob = path.readlink().name
    return SourceFile(path.stat().st_size, blob, if_sha256(blob))


def if_sha256(text: str) -> str | None:
    # The Hub masks the hashes of a gated repository with asterisks.
    return text if re.fullmatch(r"[0-9a-f]{64}", text) else None


def read_part(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def describe_file(path: Path) -> SourceFile:
    status = path.stat()
    return SourceFile(status.st_size, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ino}")


def converter_inputs(source: Source) -> dict[str, SourceFile]:
    patterns: tuple[str, ...] = _CONVERTER_INPUTS
    has_score = any(name.endswith("_LogitScore/config.json") for name in source.files)
    if has_score or {"modules.json", "chat_template.jinja"} <= source.files.keys():
        # It holds a reranker's instruction, and nothing that other models need.
        patterns += ("config_sentence_transformers.json",)
    return {
        name: file
        for name, file in sorted(source.files.items())
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def conversion_recipe(source: Source, variant: str) -> str:
    versions = {name: file.version for name, file in converter_inputs(source).items()}
    return fingerprint([CONVERTER_VERSION, variant, versions])
