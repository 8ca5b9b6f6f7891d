"""Replaces a file whole or not at all."""

import os
import sys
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
            rename(Path(draft), path)
        finally:
            Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from error


def rename(source: Path, target: Path) -> Path:
    """Windows refuses while another program, such as a virus scanner, has either one open."""
    if sys.platform != "win32":
        return source.replace(target)
    import tenacity

    patiently = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PermissionError),
        wait=tenacity.wait_fixed(0.05),
        stop=tenacity.stop_after_delay(5),
        reraise=True,
    )
    return patiently(source.replace, target)
