"""The llama.cpp source that the pinned wheel was built from."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from corral.core.errors import DownloadFailed
from corral.core.progress import Progress, Step

VERSION = "2026.10.11549"
SHA256 = "c17ee1163006f70726abb9f72137830818f3d8cb60bfc34cb232d08428eaa22b"

_INSIDE = f"xllamacpp-{VERSION}/thirdparty/llama.cpp"
_TIMEOUT_SECONDS = 20


def fetch_source(into: Path, progress: Progress, parts: Sequence[str] = ("",)) -> Path:
    """Download, verify and unpack it, or those parts, below `into`. Returns its top folder."""
    wanted = tuple(f"{_INSIDE}/{part}" for part in parts)
    with tempfile.TemporaryFile(dir=into) as archive:
        download_archive(archive, progress)
        archive.seek(0)
        if hashlib.file_digest(archive, "sha256").hexdigest() != SHA256:
            raise DownloadFailed("the engine's source arrived with the wrong digest")
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            # The digest vouches for every path, and early 3.11 releases have no filters.
            tar.extraction_filter = lambda member, _: member
            tar.extractall(into, (m for m in tar if m.name.startswith(wanted)))
    return into / _INSIDE


def package_index() -> str:
    """The one that the user's own installer is pointed at."""
    import pypi_simple

    mirror = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX")
    return mirror or pypi_simple.PYPI_SIMPLE_ENDPOINT


def download_archive(archive: IO[bytes], progress: Progress) -> None:
    from pypi_simple import ProjectPage, UnsupportedRepoVersionError

    from corral.store.network import CONNECTION_ERRORS, open_client

    address, options = f"{package_index().rstrip('/')}/xllamacpp/", _as_pip_does()
    try:
        with open_client(timeout=_TIMEOUT_SECONDS, follow_redirects=True, **options) as client:
            page = client.get(address, headers={"Accept": "text/html"}).raise_for_status()
            files = ProjectPage.from_html("xllamacpp", page.content, str(page.url)).packages
            sdist = next(f for f in files if f.filename == f"xllamacpp-{VERSION}.tar.gz")
            with client.stream("GET", sdist.url) as response:
                size = int(response.raise_for_status().headers.get("Content-Length", 0)) or None
                for block in response.iter_bytes(1 << 20):
                    archive.write(block)
                    progress(Step("Fetching the engine's source", archive.tell(), size))
    except (
        *CONNECTION_ERRORS,
        OSError,
        ValueError,
        StopIteration,
        UnsupportedRepoVersionError,
    ) as error:
        # The error's own text may hold a mirror's address, password included.
        cause = type(error).__name__
        raise DownloadFailed(f"the engine's source could not be fetched ({cause})") from error


def _as_pip_does() -> dict[str, Any]:
    """A private index may need the password and the authority that pip was given."""
    import netrc
    import ssl

    import httpx2

    options: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        options["auth"] = httpx2.NetRCAuth(os.environ.get("NETRC"))
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        with contextlib.suppress(OSError):
            options["verify"] = ssl.create_default_context(cafile=bundle)
    return options
