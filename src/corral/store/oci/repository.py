"""One repository of a registry: its manifests and blobs, down and up."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from corral.core.errors import DownloadFailed, ModelNotFound, StorageError
from corral.core.progress import Progress, Step, silent
from corral.store.oci.manifests import ACCEPTED, MANIFEST, Descriptor, Manifest, Platform
from corral.store.oci.names import Digest, Reference
from corral.store.oci.session import Session, read_bounded

MAX_DOCUMENT_BYTES = 4 << 20
_MAX_NESTING = 4


class Repository:
    """Speaks HTTPS, except on loopback or with `plain_http`."""

    def __init__(
        self, reference: Reference, *, push: bool = False, plain_http: bool = False
    ) -> None:
        self.reference = reference
        self._session = Session(reference, "pull,push" if push else "pull", plain_http)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    def resolve(self, platform: Platform | None = None) -> tuple[Digest, Manifest]:
        """The reference's manifest, through any index, and that manifest's digest."""
        name, wanted = str(self.reference), self.reference.digest
        for _ in range(_MAX_NESTING):
            path, accept = f"manifests/{wanted or self.reference.tag}", ", ".join(ACCEPTED)
            with self._session.request("GET", path, {"Accept": accept}) as response:
                content = read_bounded(response, MAX_DOCUMENT_BYTES, "A manifest")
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
        with self._session.request("GET", f"blobs/{blob.digest}") as response:
            content = read_bounded(response, min(blob.size, MAX_DOCUMENT_BYTES), "A blob")
        if Digest.of(content) != blob.digest:
            raise self._corrupt(blob)
        return content

    def stream(self, blob: Descriptor, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, unverified, whether or not the server has ranges."""
        end = blob.size if end is None else min(end, blob.size)
        if start >= end:
            return
        headers = {"Range": f"bytes={start}-{end - 1}"} if end - start < blob.size else {}
        with self._session.request("GET", f"blobs/{blob.digest}", headers) as response:
            at = start if response.status_code == 206 else 0
            if at and not response.headers.get("Content-Range", "").startswith(f"bytes {at}-"):
                raise DownloadFailed(f"{self.reference.host} sent the wrong part of a blob.")
            for block in response.iter_bytes():
                if part := block[max(start - at, 0) : end - at]:
                    yield part
                if (at := at + len(block)) >= end:
                    return
        raise DownloadFailed(f"{self.reference.host} sent only part of {blob.digest}.")

    def download(self, blob: Descriptor, target: Path, progress: Progress = silent) -> None:
        """`target` appears whole and verified. What a failure leaves beside it is resumed."""
        partial = target.with_name(f"{target.name}.partial")
        try:
            with partial.open("a+b") as file:
                file.seek(0)
                digest = hashlib.file_digest(file, "sha256")
                for block in self.stream(blob, file.tell()):
                    file.write(block)
                    digest.update(block)
                    progress(Step(f"Fetching {blob.digest.hex[:12]}", file.tell(), blob.size))
            if digest.hexdigest() != blob.digest.hex:
                partial.unlink()
                raise self._corrupt(blob)
            partial.replace(target)
        except OSError as error:
            raise StorageError(f"Cannot write {target}: {error.strerror}.") from error

    def upload(self, blob: Descriptor, source: Path | bytes, progress: Progress = silent) -> None:
        """Send a blob, unless it is there already. The registry checks its digest."""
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
                    progress(Step(f"Sending {blob.digest.hex[:12]}", file.tell(), blob.size))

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
        with self._session.request("PUT", path, {"Content-Type": kind}, lambda: content):
            return Descriptor(mediaType=kind, digest=digest, size=len(content))

    def _corrupt(self, blob: Descriptor) -> DownloadFailed:
        return DownloadFailed(
            f"A blob of {self.reference} does not match its digest, {blob.digest}. Try again."
        )
