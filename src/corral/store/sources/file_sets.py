"""A set of named files that a model is made from: a repository or a folder."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from corral.core.errors import ModelNotFound
from corral.store.local.manifest import fingerprint

# Raise this when the converter's output changes, so that a pull redoes older conversions.
CONVERTER_VERSION = 1

# All that Corral's converter reads. A change to any other file leaves a conversion current.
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
_PROMPTS = "config_sentence_transformers.json"
# All that the engine's converter is shown. None of them can hold code, as a pickle can.
_DATA_ENDINGS = (".json", ".jsonl", ".jinja", ".txt", ".model", ".model.v3", ".safetensors")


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


def data_files(source: Source) -> dict[str, SourceFile]:
    """Those at the top, and in the folders of sentence-transformers' modules and of templates."""
    return {
        name: file
        for name, file in sorted(source.files.items())
        if name.endswith(_DATA_ENDINGS)
        and re.fullmatch(r"((\d+_\w+|additional_chat_templates)/)?[^/\\:]+", name)
    }


class Recipes(NamedTuple):
    """Fingerprints of all that goes into a conversion."""

    builtin: str
    engine: str
    without_prompts: str
    """What is stored with an embedder from before its prompts were carried over."""


def conversion_recipes(source: Source, variant: str) -> Recipes:
    def recipe(names: Iterable[str]) -> str:
        versions = {name: source.files[name].version for name in sorted(names)}
        return fingerprint([CONVERTER_VERSION, variant, versions])

    read = {n for n in source.files if any(fnmatchcase(n, each) for each in _CONVERTER_INPUTS)}
    engine = fingerprint(["engine", recipe(data_files(source))])
    return Recipes(recipe(read | source.files.keys() & {_PROMPTS}), engine, recipe(read))
