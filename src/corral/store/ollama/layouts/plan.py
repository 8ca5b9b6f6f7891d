"""A GGUF file that is to be made from another, and the terms in which the tables describe it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeAlias

from corral.core.util.units import MIB
from corral.gguf.encoding import encode_header, encode_value, padded_bytes, padding
from corral.gguf.header import Header, Tensor
from corral.store.ollama.layouts.tensors import Rows

# A constant, or a function of the source's header. None stands for no key.
Value: TypeAlias = Any
Edit: TypeAlias = Callable[["RewritePlan"], None]

_BLOCK_BYTES = 16 * MIB
_WHOLE_KEYS = ("general.", "tokenizer.")


@dataclass(frozen=True, slots=True)
class Copied:
    """The value of one of the source's keys, type and all."""

    key: str


@dataclass(slots=True)
class RewritePlan:
    source: Header
    architecture: str
    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Rows] = field(default_factory=dict)

    def get(self, key: str) -> Any:
        """Keys leave out the architecture, as they do for `Header.get`."""
        return self._resolved(self.values.get(self._whole(key)))

    def set(self, key: str, value: Value) -> None:
        value = value(self.source) if callable(value) else value
        if value is None:
            self.values.pop(self._whole(key), None)
        else:
            self.values[self._whole(key)] = value

    def rename(self, patterns: Mapping[str, str]) -> None:
        """Each regular expression is replaced in each tensor's name, in order."""
        for pattern, replacement in patterns.items():
            self.tensors = {
                re.sub(pattern, replacement, name): rows for name, rows in self.tensors.items()
            }

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.tensors if re.search(pattern, name)]

    def header(self) -> Header:
        """What the file will say, except that its size and offsets leave out the header."""
        tensors, end = [], 0
        for name, rows in self.tensors.items():
            tensors.append(Tensor(name, rows.shape, rows.type, rows.size_bytes, end))
            end += padded_bytes([rows.size_bytes])
        values = {key: self._resolved(value) for key, value in self.values.items()}
        return Header(values | {"general.architecture": self.architecture}, tensors, end)

    def content(self, source: BinaryIO) -> Iterator[bytes]:
        """The whole file, a few megabytes at a time."""

        def encoded(value: Any) -> bytes:
            if not isinstance(value, Copied):
                return encode_value(value)
            source.seek((span := self.source.spans[value.key]).start)
            return source.read(len(span))

        values = self.values | {"general.architecture": self.architecture}
        yield encode_header({k: encoded(v) for k, v in values.items()}, self.header().tensors)
        for rows in self.tensors.values():
            step = max(_BLOCK_BYTES // rows.row_bytes, 1)
            for start in range(0, rows.count, step):
                yield rows.read(source, start, min(step, rows.count - start)).tobytes()
            yield padding(rows.size_bytes)

    def _whole(self, key: str) -> str:
        return key if key.startswith(_WHOLE_KEYS) else f"{self.architecture}.{key}"

    def _resolved(self, value: Any) -> Any:
        return self.source.metadata[value.key] if isinstance(value, Copied) else value


@dataclass(frozen=True, slots=True, kw_only=True)
class Tower:
    """How a vision tower inside the weights becomes a projector."""

    kind: str
    """The engine's name for its type."""
    keys: Mapping[str, Value]
    renames: Mapping[str, str] = field(default_factory=dict)
    edits: tuple[Edit, ...] = ()
    """They come after the renames."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """How one family's files from Ollama differ from llama.cpp's."""

    architectures: tuple[str, ...]
    """As Ollama names them."""
    sign: Callable[[Header], object] = lambda header: True
    """True of Ollama's files and never of llama.cpp's. A tower in the file is always a sign."""
    becomes: str = ""
    """The engine's name for the architecture, where it has another."""
    defaults: Mapping[str, Value] = field(default_factory=dict)
    overrides: Mapping[str, Value] = field(default_factory=dict)
    renames: Mapping[str, str] = field(default_factory=dict)
    edits: tuple[Edit, ...] = ()
    tower: Tower | None = None


def key(*names: str, default: Any = None) -> Callable[[Header], Any]:
    """The first of these keys that the source has. Ollama writes some unset ones as 0 or empty."""
    return lambda header: next(filter(None, map(header.get, names)), default)


def size(pattern: str, dimension: int) -> Callable[[Header], int | None]:
    """One dimension of the first tensor whose name matches."""

    def find(header: Header) -> int | None:
        matching = (tensor for tensor in header.tensors if re.search(pattern, tensor.name))
        return next((tensor.shape[dimension] for tensor in matching), None)

    return find


def has_tensor(pattern: str) -> Callable[[Header], bool]:
    return lambda header: any(re.search(pattern, tensor.name) for tensor in header.tensors)
