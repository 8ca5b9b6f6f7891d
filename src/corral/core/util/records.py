"""The one reader and writer of Corral's stored JSON. A record is a dataclass, with a version."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from corral.core.errors import StorageError
from corral.core.util.atomic import replace_file

T = TypeVar("T")


def read_record(path: Path, shape: type[T], *, version: int = 1) -> T | None:
    """None if it is missing, damaged, or of a later version. Unknown fields are ignored."""
    try:
        fields = json.loads(path.read_bytes())
        return from_plain(fields, shape) if fields["version"] <= version else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_record(path: Path, record: object) -> None:
    """As version 1, unless it has a `version` of its own."""
    replace_file(path, json.dumps({"version": 1, **to_plain(record)}).encode())


def cache_record(path: Path, record: object) -> None:
    """For what can be found out again, and so is no reason to fail on a full disk."""
    with contextlib.suppress(StorageError):
        write_record(path, record)


def from_plain(value: object, shape: type[T]) -> T:
    """Raises `ValueError` if JSON's `value` does not have that shape."""
    return msgspec.convert(value, shape, dec_hook=lambda kind, text: kind(text))


def to_plain(record: object) -> Any:
    return msgspec.to_builtins(record, enc_hook=os.fspath)
