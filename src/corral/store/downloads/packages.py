"""Downloads files from package indexes, verifies them, and unpacks them. It installs nothing."""

from __future__ import annotations

import contextlib
import netrc
import os
import re
import ssl
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import httpx2
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from pypi_simple import PYPI_SIMPLE_ENDPOINT, RepositoryPage

from corral.core.configuration.settings import Settings
from corral.core.errors import DownloadFailed
from corral.core.util.progress import Progress, Update
from corral.core.util.records import read_record, write_record
from corral.store.downloads.network import CONNECTION_ERRORS, open_client
from corral.store.downloads.retries import Transient, retrying
from corral.store.downloads.transfer import Remote, Transfers
from corral.store.local.files import require_space

_RELEASE_ASSET = re.compile(r"/([^/]+/[^/]+)/releases/download/([^/]+)/[^/]+")


class Missing(DownloadFailed):
    """The server has no such page or file."""


@dataclass(frozen=True, slots=True)
class PackageFile:
    name: str
    url: httpx2.URL
    size_bytes: int
    sha256: str | None
    """Where one is published."""
    key: str
    """Tells it from a wheel of the same name in another index."""


@dataclass(frozen=True, slots=True)
class _Digests:
    sha256: dict[str, str]


class Packages:
    """`folder` keeps unfinished downloads, and the digests of files that have no published one."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._downloads, self._digests = folder / "downloads", folder / "digests.json"
        self._transfers = Transfers(settings.download_limit, settings.download_timeout)
        self._client = open_client(
            timeout=settings.download_timeout, follow_redirects=True, **_as_pip_does()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def find(
        self, index: str, project: str, version: str, *, is_source: bool = False
    ) -> PackageFile:
        """That version's wheel for this machine, or its source."""
        address = f"{index.rstrip('/')}/{project}/"
        page = retrying(partial(self._read, address, project, {"Accept": "text/html"}))
        # The makers' pages show an address where a link's text should be the file's name.
        for link in RepositoryPage.from_html(page.content, str(page.url)).links:
            url = httpx2.URL(link.url)
            name = unquote(url.path.rpartition("/")[2])
            if name == f"{project}-{version}.tar.gz" if is_source else _suits(name, version):
                digest = _sha256_in(url.fragment) or self._release_digest(url, name)
                size = retrying(partial(self._size, url, name))
                return PackageFile(
                    name, url, size, digest, f"{page.url.path.split('/')[-3]}-{name}"
                )
        raise Missing(f"{page.url.host} has no {project} {version} for this system")

    def download(self, file: PackageFile, target: Path, progress: Progress) -> str:
        """Returns its digest."""
        target.unlink(missing_ok=True)
        remote = Remote(file.name, file.size_bytes, partial(self._get, file.url, file.name))
        return self._transfers.download(remote, file.sha256, target, progress) or ""

    def unpack(self, wheel: PackageFile, into: Path, progress: Progress) -> None:
        known = (read_record(self._digests, _Digests) or _Digests({})).sha256
        archive = self._downloads / Path(wheel.key).name
        expected = wheel.sha256 or known.get(wheel.key)
        try:
            digest = self.download(replace(wheel, sha256=expected), archive, progress)
            _unzip(archive, wheel.name, into, progress)
        finally:
            archive.unlink(missing_ok=True)
        if not expected:
            write_record(self._digests, _Digests(known | {wheel.key: digest}))

    def _release_digest(self, url: httpx2.URL, name: str) -> str | None:
        """GitHub publishes one for each file of a release, though the index does not repeat it."""
        if not (asset := _RELEASE_ASSET.fullmatch(url.path)):
            return None
        api = "https://api.github.com/" if url.host == "github.com" else url.join("/api/v3/")
        with contextlib.suppress(DownloadFailed, ValueError, LookupError, TypeError):
            release = self._read(f"{api}repos/{asset[1]}/releases/tags/{asset[2]}", name, {}).json()
            return _sha256_in({each["name"]: each["digest"] for each in release["assets"]}[name])
        return None

    def _size(self, url: httpx2.URL, name: str) -> int:
        with self._get(url, name, {"Range": "bytes=0-0"}) as response:
            header = "Content-Range" if response.status_code == 206 else "Content-Length"
            size = response.headers.get(header, "").rpartition("/")[2]
        if not size.isdecimal():
            raise DownloadFailed(f"{url.host} does not say how large {name} is")
        return int(size)

    def _read(self, url: str, name: str, headers: dict[str, str]) -> httpx2.Response:
        with self._get(url, name, headers) as response:
            response.read()
            return response

    @contextlib.contextmanager
    def _get(
        self, url: str | httpx2.URL, name: str, headers: dict[str, str]
    ) -> Iterator[httpx2.Response]:
        """Errors name only the host, since a mirror's address may hold a password."""
        host = "the index"
        try:
            host = httpx2.URL(url).host
            plain = {"Accept-Encoding": "identity"} | headers
            with self._client.stream("GET", url, headers=plain) as response:
                if (status := response.status_code) == 404:
                    raise Missing(f"{host} has no {name}")
                if status == 429 or status >= 500:
                    raise Transient(f"{host} answered {status} for {name}.", response)
                if not response.is_success:
                    raise DownloadFailed(f"{host} answered {status} for {name}")
                yield response
        except CONNECTION_ERRORS as error:
            raise Transient(f"the connection to {host} failed ({type(error).__name__})") from None


def package_index() -> str:
    """The one that the user's own installer is pointed at."""
    mirror = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX")
    return mirror or PYPI_SIMPLE_ENDPOINT


def _as_pip_does() -> dict[str, Any]:
    """A private index may need the password and the authority that pip was given."""
    options: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        options["auth"] = httpx2.NetRCAuth(os.environ.get("NETRC"))
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        with contextlib.suppress(OSError):
            options["verify"] = ssl.create_default_context(cafile=bundle)
    return options


def _suits(name: str, version: str) -> bool:
    try:
        _, its_version, _, tags = parse_wheel_filename(name)
    except InvalidWheelFilename:
        return False
    return its_version.public == version and not tags.isdisjoint(sys_tags())


def _sha256_in(text: str) -> str | None:
    found = re.fullmatch(r"sha256[=:]([0-9a-f]{64})", text.lower() if text else "")
    return found[1] if found else None


def _unzip(archive: Path, name: str, into: Path, progress: Progress) -> None:
    try:
        with zipfile.ZipFile(archive) as wheel:
            members = wheel.infolist()
            require_space(into, sum(member.file_size for member in members), name)
            for done, member in enumerate(members, 1):
                progress(Update(f"Unpacking {name}", done, len(members), "items"))
                # It keeps every name inside the folder, and checks each file's CRC.
                path = Path(wheel.extract(member, into))
                if member.external_attr >> 16 & 0o100 or path.parent.name == "bin":
                    path.chmod(0o755)
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise DownloadFailed(f"{name} arrived damaged") from None
