"""A checkpoint's small files, read strictly: a setting that GGUF cannot express is refused."""

from __future__ import annotations

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from corral.core.errors import InvalidModel
from corral.core.util.units import MIB
from corral.store.sources.file_sets import Source, data_files

T = TypeVar("T")

Size = Annotated[int, Field(gt=0, lt=1 << 31)]
Scale = Annotated[float, Field(gt=0, lt=1e30)]
# The engine aborts beyond 512 layers.
LayerCount = Annotated[int, Field(gt=0, le=512)]
VocabularySize = Annotated[int, Field(gt=0, le=1 << 21)]

_LARGEST_TEXT_BYTES = 128 * MIB
_INDEX = "model.safetensors.index.json"


class Unconvertible(Exception):
    """Why a sound checkpoint has no faithful GGUF form here."""


class Unknown(Unconvertible):
    """Something that Corral's own converter does not know, and the engine's may."""


class _Index(BaseModel):
    weight_map: dict[str, str]


class Checkpoint:
    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.source = source
        self._files = data_files(source)

    def has(self, name: str) -> bool:
        return name in self._files

    def text(self, name: str) -> str:
        if not self.has(name):
            raise Unconvertible(f"it has no {name}")
        if self._files[name].size_bytes > _LARGEST_TEXT_BYTES:
            raise self._damaged(name, "is far too large")
        data = self.source.fetch([name])[0].read_bytes()
        try:
            text = data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            raise self._damaged(name, "is not UTF-8 text") from None
        if text.startswith("version https://git-lfs"):
            raise self._damaged(name, "is a Git LFS pointer. Run `git lfs pull` to get it")
        return text.replace("\r\n", "\n")

    def read(self, name: str, shape: type[T], *, optional: bool = False) -> T:
        """A JSON file as `shape`. An optional file that is absent reads as `{}`."""
        text = "{}" if optional and not self.has(name) else self.text(name)
        try:
            return TypeAdapter(shape).validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "json_invalid":
                raise self._damaged(name, f"is not JSON: {problem['ctx']['error']}") from None
            raise Unconvertible(f"in {name}, {_describe(problem)}") from None

    @property
    def small_files(self) -> list[str]:
        """All but the weights."""
        weights = self.weight_files()
        return [
            name
            for name, file in self._files.items()
            if name not in weights and file.size_bytes <= _LARGEST_TEXT_BYTES
        ]

    def weight_files(self) -> list[str]:
        if self.has("model.safetensors"):
            return ["model.safetensors"]
        if not self.has(_INDEX):
            raise Unconvertible(f"it has neither model.safetensors nor {_INDEX}")
        names = sorted(set(self.read(_INDEX, _Index).weight_map.values()))
        for name in names:
            if not self.has(name):
                raise self._damaged(_INDEX, f"lists {name}, which is missing")
        return names

    def _damaged(self, name: str, problem: str) -> InvalidModel:
        return InvalidModel(f"{name} in {self.source.name} {problem}.")


def _describe(problem: Any) -> str:
    key = ".".join(map(str, problem["loc"])) or "the content"
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "extra_forbidden":
        return f"{key} is a setting that the engine does not have"
    expectation = problem["msg"].removeprefix("Input ")
    return f"{key} is {problem['input']!r:.80} ({expectation})"
