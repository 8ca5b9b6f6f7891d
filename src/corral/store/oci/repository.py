"""One repository of a registry: its manifests and blobs, down and up."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Self

from corral.core.errors import DownloadFailed, ModelNotFound
from corral.core.util.progress import Progress, Update, silent
from corral.store.downloads.retries import retrying
from corral.store.downloads.transfer import Remote, Transfers
from corral.store.oci.manifests import ACCEPTED, MANIFEST, Descriptor, Manifest, Platform
from corral.store.oci.names import Digest, Reference
from corral.store.oci.session import Session, read_bounded

MAX_DOCUMENT_BYTES = 4 << 20
_MAX_NESTING = 4


class Repository:
    """Speaks HTTPS, except on loopback or with `plain_http`."""

    def __init__(
        self,
        reference: Reference,
        transfers: Transfers | None = None,
        *,
        push: bool = False,
        plain_http: bool = False,
    ) -> None:
        self.reference = reference
        self._transfers = transfers or Transfers()
        actions = "pull,push" if push else "pull"
        self._session = Session(reference, actions, plain_http, self._transfers.stall_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def resolve(self, platform: Platform | None = None) -> tuple[Digest, Manifest]:
        """The reference's manifest, through any index, and that manifest's digest."""
        name, wanted = str(self.reference), self.reference.digest
        for _ in range(_MAX_NESTING):
            path = f"manifests/{wanted or self.reference.tag}"
            content = self._document(path, MAX_DOCUMENT_BYTES, "A manifest")
            digest = Digest.of(content)
            if wanted not in (None, digest):
                raise DownloadFailed(f"The manifest of {name} arrived with the wrong digest.")
            manifest = Manifest.parse(content, name)
            if manifest.manifests is None:
                return digest, manifest
            wanted = manifest.choose(platform, name).digest
        raise DownloadFailed(f"The indexes of {name} are nested too deeply.")

    def read(self, blob: Descriptor) -> bytes:
        """A small blob, such as a config, verified."""
        limit = min(blob.size, MAX_DOCUMENT_BYTES)
        content = self._document(f"blobs/{blob.digest}", limit, "A blob")
        if Digest.of(content) != blob.digest:
            raise DownloadFailed(
                f"A blob of {self.reference} does not match its digest. Try again."
            )
        return content

    def remote(self, blob: Descriptor) -> Remote:
        get = partial(self._session.request, "GET", f"blobs/{blob.digest}")
        return Remote(blob.digest.hex[:12], blob.size, get)

    def download(self, blob: Descriptor, target: Path, progress: Progress = silent) -> None:
        self._transfers.download(self.remote(blob), blob.digest.hex, target, progress)

    def upload(self, blob: Descriptor, source: Path | bytes, progress: Progress = silent) -> None:
        """Send a blob, unless it is there already. The registry checks its digest."""
        retrying(lambda: self._upload(blob, source, progress))

    def _upload(self, blob: Descriptor, source: Path | bytes, progress: Progress) -> None:
        with (
            contextlib.suppress(ModelNotFound),
            self._session.request("HEAD", f"blobs/{blob.digest}"),
        ):
            return

        def content() -> Iterator[bytes]:
            if isinstance(source, bytes):
                yield source
                return
            with source.open("rb") as file:
                while block := file.read(1 << 20):
                    yield block
                    label = f"Sending {blob.digest.hex[:12]}"
                    progress(Update(label, file.tell(), blob.size, sha256=blob.digest.hex))

        with self._session.request("POST", "blobs/uploads/") as response:
            place = response.url.join(response.headers.get("Location", ""))
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        place = place.copy_add_param("digest", blob.digest)
        with self._session.request("PUT", place, headers, content):
            pass

    def publish(self, manifest: Manifest, *, tagged: bool = True) -> Descriptor:
        """Send a manifest whose blobs are there. An index's entries go first, with no tag."""
        content, kind = manifest.encode(), manifest.media_type or MANIFEST
        digest = Digest.of(content)
        path = f"manifests/{self.reference.tag if tagged else digest}"

        def put() -> Descriptor:
            with self._session.request("PUT", path, {"Content-Type": kind}, lambda: content):
                return Descriptor(mediaType=kind, digest=digest, size=len(content))

        return retrying(put)

    def _document(self, path: str, limit: int, what: str) -> bytes:
        def get() -> bytes:
            with self._session.request("GET", path, {"Accept": ", ".join(ACCEPTED)}) as response:
                return read_bounded(response, limit, what)

        return retrying(get)
