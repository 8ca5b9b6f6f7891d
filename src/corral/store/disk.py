"""The store's files. A model appears in one rename, after all that it needs is on the disk."""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from corral.core.errors import StorageError
from corral.core.progress import Progress, Step
from corral.core.units import MIB, format_bytes
from corral.store.manifest import Layer, Manifest, decode_manifest, fingerprint
from corral.store.model import LocalModel

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger(__name__)

_READ_BYTES = 4 * MIB
_LOCK_POLL_SECONDS = 0.2


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, key: str) -> LocalModel | None:
        """The model under a key, if it is whole."""
        return self._load(self._manifest_path(key))

    def manifest(self, key: str) -> Manifest | None:
        return self._whole_manifest(self._manifest_path(key))

    def manifests(self) -> Iterator[Manifest]:
        for path in self._manifest_paths():
            with suppress(StorageError):
                if manifest := self._whole_manifest(path):
                    yield manifest

    def models(self) -> Iterator[LocalModel]:
        """Every model that can run. One that cannot is reported and does not hide the rest."""
        for path in self._manifest_paths():
            try:
                if model := self._load(path):
                    yield model
                else:
                    logger.warning("The model that %s describes is damaged. Pull it again.", path)
            except StorageError as error:
                logger.warning("%s", error)

    @contextmanager
    def workspace(self, key: str, progress: Progress) -> Iterator[Path]:
        """Gives the sole right to write a key, and an empty folder on the store's file system."""
        from filelock import Timeout

        for folder in ("blobs", "manifests", "locks", "work"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        work = self.root / "work" / _slug(key)
        lock = self._lock(work)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=_LOCK_POLL_SECONDS)
            except Timeout:
                progress(Step("Waiting for another pull of this model", 0, None, "items"))
        try:
            shutil.rmtree(work, ignore_errors=True)
            self._sweep()
            work.mkdir()
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)
            lock.release()

    def commit(
        self, key: str, manifest: Manifest, staged: Mapping[Layer, Path], work: Path
    ) -> LocalModel:
        """Publishes a manifest. Its layers are in the store already, or `staged` in `work`."""
        # All writing precedes all renaming, so that a full disk leaves no blob without a name.
        draft = work / "manifest.json"
        draft.write_bytes(manifest.encode())
        for path in (*staged.values(), draft):
            _sync(path)
        for layer, path in staged.items():
            path.replace(self._blob_path(layer))
        _sync(self.root / "blobs")
        published = draft.replace(self._manifest_path(key))
        _sync(published.parent)
        return self._model(manifest, published)

    def _sweep(self) -> None:
        """Deletes what killed pulls left behind: any workspace whose lock is free."""
        from filelock import Timeout

        for work in (self.root / "work").iterdir():
            with suppress(Timeout), self._lock(work).acquire(blocking=False):
                shutil.rmtree(work, ignore_errors=True)

    def _lock(self, work: Path) -> BaseFileLock:
        from filelock import FileLock

        return FileLock(self.root / "locks" / f"{work.name}.lock")

    def _load(self, path: Path) -> LocalModel | None:
        manifest = self._whole_manifest(path)
        return self._model(manifest, path) if manifest else None

    def _whole_manifest(self, path: Path) -> Manifest | None:
        try:
            manifest = decode_manifest(path.read_bytes(), str(path))
            if manifest and all(map(self._holds, manifest.layers)):
                return manifest
        except FileNotFoundError:
            pass
        return None

    def _holds(self, layer: Layer) -> bool:
        return self._blob_path(layer).stat().st_size == layer.size_bytes

    def _model(self, manifest: Manifest, path: Path) -> LocalModel:
        def blobs(role: str) -> tuple[Path, ...]:
            return tuple(self._blob_path(layer) for layer in manifest.layers if layer.role == role)

        return LocalModel(
            name=manifest.name,
            weights=blobs("weights"),
            projector=next(iter(blobs("projector")), None),
            identity=manifest.identity,
            size_bytes=sum(layer.size_bytes for layer in manifest.layers),
            modified=path.stat().st_mtime,
        )

    def _blob_path(self, layer: Layer) -> Path:
        return self.root / "blobs" / layer.digest.replace(":", "-")

    def _manifest_path(self, key: str) -> Path:
        return self.root / "manifests" / f"{_slug(key)}.json"

    def _manifest_paths(self) -> Iterator[Path]:
        return (self.root / "manifests").glob("*.json")


def sha256_of(path: Path, label: str, progress: Progress) -> str:
    digest, total = hashlib.sha256(), path.stat().st_size
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            digest.update(chunk)
            progress(Step(label, file.tell(), total))
    return digest.hexdigest()


def link_or_copy(source: Path, target: Path) -> None:
    """A hard link takes no space, and outlives the cache that the file came from."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        require_space(target.parent, source.stat().st_size)
        shutil.copyfile(source, target)


def require_space(folder: Path, size_bytes: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size_bytes > free:
        raise StorageError(
            f"The model needs {format_bytes(size_bytes)} in {folder}, and only "
            f"{format_bytes(free)} is free. Make room on that disk and try again."
        )


def _slug(key: str) -> str:
    # No name can make a hash too long, illegal on some file system, or a path out of the store.
    return fingerprint(key)[:32]


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
