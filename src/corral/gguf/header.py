"""Reads what a GGUF file says about itself, and checks it against the file's size."""

from __future__ import annotations

import math
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from corral.core.errors import InvalidModel, ModelNotFound, StorageError
from corral.gguf.cursor import Cursor, Malformed, ReadRange
from corral.gguf.formats import TENSOR_TYPES, TensorType

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4
# Real files have under a hundred keys and a few thousand tensors.
_MAX_ENTRIES = 1 << 16

# What people have in hand when they think they have a GGUF file, by its first bytes in lower case.
_LOOKALIKES = {
    b"<": "is a web page, not a model. Download the file itself, not the page that shows it",
    b"version https://git-lfs": "is a Git LFS pointer, not a model. Run `git lfs pull` to get it",
    b'{"': "holds JSON, perhaps a server's error message, not a model. Download it again",
    b"pk\x03\x04": "is a ZIP archive or a PyTorch checkpoint, not a GGUF file",
    b"lmgg": "is in the GGML format that came before GGUF. Get a GGUF version of the model",
    b"tjgg": "is in the GGJT format that came before GGUF. Get a GGUF version of the model",
}


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """In ggml's order: the length of a row comes first."""
    type: str
    size_bytes: int
    offset: int
    """From the start of the file."""


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: Sequence[Tensor]
    file_bytes: int
    spans: Mapping[str, range] = field(default_factory=dict, compare=False, repr=False)
    """Where each key's value lies in the file, with its type."""

    @property
    def architecture(self) -> str:
        """Empty where the file names none, as in every shard but the first."""
        return str(self.metadata.get("general.architecture", ""))

    def get(self, key: str, default: Any = None) -> Any:
        """A setting of this architecture: `block_count` reads `llama.block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)


def read_header(
    path: Path, *, name: str | None = None, types: Mapping[int, TensorType] = TENSOR_TYPES
) -> Header:
    """The header of a file. Errors call it `name`, or else by its path."""
    name = name or str(path)
    try:
        status = path.stat()
        # Opening a pipe would block.
        if not stat.S_ISREG(status.st_mode):
            raise InvalidModel(f"{name} is not a regular file, so it cannot be a GGUF model.")
        with path.open("rb") as file:

            def read(offset: int, length: int) -> bytes:
                file.seek(offset)
                return file.read(length)

            return parse_header(read, status.st_size, name, types)
    except FileNotFoundError:
        raise ModelNotFound(f"{name} does not exist.") from None
    except OSError as error:
        raise StorageError(f"Cannot read {name}: {error.strerror}.") from error


def parse_header(
    read: ReadRange, size: int, name: str, types: Mapping[int, TensorType] = TENSOR_TYPES
) -> Header:
    """The header of any source of `size` bytes, fetched in a few consecutive, growing reads."""
    cursor = Cursor(read, size)
    try:
        _check_magic(cursor)
        tensor_count, key_count = cursor.unpack("QQ")
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise Malformed(f"is damaged: it claims {tensor_count:,} tensors, {key_count:,} keys")
        metadata, spans = _read_metadata(cursor, key_count)
        tensors = [_read_tensor(cursor, types) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        return Header(metadata, _place(tensors, cursor.position, alignment, size), size, spans)
    except Malformed as problem:
        raise InvalidModel(f"{name} {problem}.") from None


def _check_magic(cursor: Cursor) -> None:
    start = cursor.peek(256)
    if not start.startswith(b"GGUF"):
        raise Malformed(_describe_other(start))
    _, version = cursor.unpack("4sI")
    if version and not version & 0xFFFF:
        raise Malformed("was written for big-endian machines. Get the ordinary version")
    if version not in _VERSIONS:
        raise Malformed(f"is GGUF version {version}, and the engine reads only versions 2 and 3")


def _describe_other(start: bytes) -> str:
    if not start:
        return "is empty. Download it again"
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    # Safetensors opens with an eight-byte length, whose low byte can look like any text.
    if start[4:9] == b"\0\0\0\0{":
        return "is a safetensors file. Name its folder instead, and Corral converts it"
    for prefix, description in _LOOKALIKES.items():
        if text.startswith(prefix):
            return description
    return f"is not a GGUF file: it starts with {start[:4]!r} where 'GGUF' should be"


def _read_metadata(cursor: Cursor, count: int) -> tuple[dict[str, Any], dict[str, range]]:
    metadata: dict[str, Any] = {}
    spans = {}
    for _ in range(count):
        key = cursor.string()
        if key in metadata:
            raise Malformed(f"is damaged: the key {key[:80]!r} appears twice")
        start = cursor.position
        metadata[key] = cursor.value()
        spans[key] = range(start, cursor.position)
    return metadata, spans


def _read_tensor(cursor: Cursor, types: Mapping[int, TensorType]) -> Tensor:
    name = cursor.string()
    (dimensions,) = cursor.unpack("I")
    if dimensions > _MAX_DIMENSIONS:
        raise Malformed(f"is damaged: tensor {name[:80]!r} claims {dimensions} dimensions")
    shape = cursor.unpack(f"{dimensions}Q")
    number, offset = cursor.unpack("IQ")
    kind = types.get(number)
    if kind is None:
        raise Malformed(
            f"stores tensor {name[:80]!r} as type {number}, which this engine does not have. "
            "Try another quantisation of the model"
        )
    if math.prod(shape[:1]) % kind.block_elements:
        raise Malformed(f"is damaged: the rows of {name[:80]!r} are not whole {kind.name} blocks")
    size_bytes = math.prod(shape) // kind.block_elements * kind.block_bytes
    return Tensor(name, shape, kind.name, size_bytes, offset)


def _place(tensors: list[Tensor], header_end: int, alignment: Any, size: int) -> list[Tensor]:
    """Makes offsets absolute. The engine wants tensors in order, with only padding between."""
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise Malformed("is damaged: its alignment is not a power of two")
    data_start = end = header_end
    data_start += -header_end % alignment
    placed: dict[str, Tensor] = {}
    for tensor in tensors:
        offset = end + -end % alignment
        if tensor.name in placed:
            raise Malformed(f"is damaged: tensor {tensor.name[:80]!r} appears twice")
        if data_start + tensor.offset != offset:
            raise Malformed(f"is damaged: tensor {tensor.name[:80]!r} is out of place")
        placed[tensor.name] = replace(tensor, offset=offset)
        end = offset + tensor.size_bytes
    if end > size:
        raise Malformed(f"is cut short: it has {size:,} of {end:,} bytes. Download it again")
    return list(placed.values())
