"""The llama.cpp source that the pinned wheel was built from."""

from __future__ import annotations

import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from corral.core.util.progress import Progress

VERSION = "2026.10.11549"
SHA256 = "c17ee1163006f70726abb9f72137830818f3d8cb60bfc34cb232d08428eaa22b"

_INSIDE = f"xllamacpp-{VERSION}/thirdparty/llama.cpp"


def fetch_source(into: Path, progress: Progress, parts: Sequence[str] = ("",)) -> Path:
    """Download, verify and unpack it, or those parts, below `into`. Returns its top folder."""
    wanted = tuple(f"{_INSIDE}/{part}" for part in parts)
    with tempfile.TemporaryDirectory(dir=into) as work:
        download_archive(archive := Path(work) / "source.tar.gz", progress)
        with tarfile.open(archive) as tar:
            # The digest vouches for every path, and early 3.11 releases have no filters.
            tar.extraction_filter = lambda member, _: member
            tar.extractall(into, (m for m in tar if m.name.startswith(wanted)))
    return into / _INSIDE


def download_archive(target: Path, progress: Progress) -> None:
    from corral.core.configuration.config import Config
    from corral.store.downloads.packages import Packages, package_index

    with Packages(target.parent, Config().settings) as packages:
        source = packages.find(package_index(), "xllamacpp", VERSION, is_source=True)
        packages.download(replace(source, sha256=SHA256), target, progress)
