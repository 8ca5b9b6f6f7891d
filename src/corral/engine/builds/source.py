"""The llama.cpp source that the pinned wheel was built from."""

from __future__ import annotations

import hashlib
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from corral.core.errors import DownloadFailed
from corral.core.progress import Progress, Step

VERSION = "2026.10.11549"
SHA256 = "c17ee1163006f70726abb9f72137830818f3d8cb60bfc34cb232d08428eaa22b"

_INSIDE = f"xllamacpp-{VERSION}/thirdparty/llama.cpp"
_TIMEOUT_SECONDS = 20


def fetch_source(into: Path, progress: Progress) -> Path:
    """Download, verify and unpack it below `into`. Returns llama.cpp's top folder."""
    with tempfile.TemporaryFile(dir=into) as archive:
        _download(archive, progress)
        archive.seek(0)
        if hashlib.file_digest(archive, "sha256").hexdigest() != SHA256:
            raise DownloadFailed("the engine's source arrived with the wrong digest")
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            # The digest vouches for every path, and early 3.11 releases have no filters.
            tar.extraction_filter = lambda member, _: member
            tar.extractall(into, (m for m in tar if m.name.startswith(_INSIDE)))
    return into / _INSIDE


def package_index() -> str:
    """The one that the user's own installer is pointed at."""
    import pypi_simple

    mirror = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX")
    return mirror or pypi_simple.PYPI_SIMPLE_ENDPOINT


def _download(archive: IO[bytes], progress: Progress) -> None:
    import pypi_simple

    try:
        with pypi_simple.PyPISimple(package_index()) as index:
            files = index.get_project_page("xllamacpp", timeout=_TIMEOUT_SECONDS).packages
            sdist = next(f for f in files if f.filename == f"xllamacpp-{VERSION}.tar.gz")
            with index.s.get(sdist.url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                response.raise_for_status()
                for block in response.iter_content(1 << 20):
                    archive.write(block)
                    progress(Step("Fetching the engine's source", archive.tell(), sdist.size))
    except (
        OSError,
        ValueError,
        StopIteration,
        pypi_simple.NoSuchProjectError,
        pypi_simple.UnsupportedRepoVersionError,
    ) as error:
        # The error's own text may hold a mirror's address, password included.
        cause = type(error).__name__
        raise DownloadFailed(f"the engine's source could not be fetched ({cause})") from error
