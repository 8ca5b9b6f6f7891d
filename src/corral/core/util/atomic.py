"""Replaces a file whole or not at all."""

import os
import tempfile
from pathlib import Path

from corral.core.errors import StorageError


def replace_file(path: Path, content: bytes) -> None:
    """Write `path`, for its owner only. A reader sees the old content or the new."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error
