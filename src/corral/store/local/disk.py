"""The store's files. A model appears in one rename, after all that it needs is on the disk."""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from corral.core.errors import StorageError
from corral.core.util.atomic import rename
from corral.core.util.progress import Progress, Update, silent
from corral.gguf.header import Header, read_header
from corral.store.local.files import (
    Hold,
    if_unlocked,
    link_or_copy,
    locked,
    remove_unless_held,
    sha256_of,
    sync,
)
from corral.store.local.manifest import DIGEST, Layer, Manifest, Role, decode_manifest, fingerprint
from corral.store.local.summary import summarise
from corral.store.model import LocalModel
from corral.store.sources.file_sets import describe_file

logger = logging.getLogger(__name__)

CHANGED = "A file has changed since it was stored. Run: corral verify"
_MOVED, _UPLOADED = ".moved", ".uploaded"
_UPLOAD_SECONDS = 86400
_SHARD_PLACE = re.compile(r"[0-9a-f]{32}/model-\d{5}-of-\d{5}\.gguf")


@dataclass(frozen=True, slots=True)
class Workspace:
    """The sole right to write one name, and an empty folder on the store's file system."""

    disk: Disk
    key: str
    folder: Path
    progress: Progress
    staged: dict[Layer, Path] = field(default_factory=dict)
    hold: Hold = field(default_factory=Hold)

    def stage(self, role: Role, file: Path, sha256: str | None = None) -> Layer:
        """Have a file of this folder become a blob at the commit."""
        sha256 = sha256 or sha256_of(file, f"Storing the {role}", self.progress)
        self.staged[layer := Layer(role, f"sha256:{sha256}", file.stat().st_size)] = file
        return layer

    def keep(self, layer: Layer) -> bool:
        """Whether the layer's file is there. If so, it stays until the commit."""
        path = self.disk.path_of(layer)
        return self.hold.add(path) and (bool(layer.path) or path.stat().st_size == layer.size_bytes)


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.probes = root.parent / "cache" / "abilities"
        self._names: dict[str, str] = {}

    def read(self, key: str) -> LocalModel | None:
        """The model under a key, if it is whole."""
        model = self.entry(key)
        return model if model and model.weights else None

    def entry(self, key: str) -> LocalModel | None:
        """The model under a key. If it lacks a file, it has a `problem` and no weights."""
        return self._load(self._manifest_path(key))

    def entries(self) -> Iterator[LocalModel]:
        """One that cannot be read is reported, and does not hide the rest."""
        for path in self._manifest_paths():
            try:
                if model := self._load(path):
                    yield model
                elif path.exists():
                    _warn_once(f"{path} is damaged. `corral prune` removes it.")
            except StorageError as error:
                _warn_once(str(error))

    def names(self) -> list[str]:
        """Only manifests that are new to this object are read."""
        found = {}
        for path in self._manifest_paths():
            with contextlib.suppress(StorageError, FileNotFoundError):
                if name := self._names.get(path.name):
                    found[path.name] = name
                elif manifest := decode_manifest(path.read_bytes(), str(path)):
                    found[path.name] = manifest.name
        self._names = found
        return list(found.values())

    def path_of(self, layer: Layer) -> Path:
        return Path(layer.path) if layer.path else self.blob_path(str(layer.digest))

    def blob_path(self, digest: str) -> Path:
        assert DIGEST.fullmatch(digest)
        path = self.root / "blobs" / digest.replace(":", "-")
        return path if path.exists() else self._moved(path) or path

    def _moved(self, blob: Path) -> Path | None:
        """With no links of either kind, a shard lies under its other name, and a note says so."""
        with contextlib.suppress(FileNotFoundError):
            place = blob.with_suffix(_MOVED).read_text(errors="replace")
            if _SHARD_PLACE.fullmatch(place) and (path := self.root / "shards" / place).exists():
                return path
        return None

    @contextlib.contextmanager
    def workspace(self, key: str, progress: Progress) -> Iterator[Workspace]:
        for folder in ("blobs", "manifests", "locks", "work"):
            (self.root / folder).mkdir(parents=True, exist_ok=True)
        work = Workspace(self, key, self.root / "work" / _slug(key), progress)
        waiting = Update("Waiting for another pull of this model", 0, None, "items")
        with locked(self._lock_path(work.folder.name), lambda: progress(waiting)):
            try:
                shutil.rmtree(work.folder, ignore_errors=True)
                self._sweep()
                work.folder.mkdir()
                yield work
            finally:
                work.hold.close()
                shutil.rmtree(work.folder, ignore_errors=True)

    def commit(self, work: Workspace, manifest: Manifest) -> LocalModel:
        """Publishes a manifest whose layers `work` has staged or kept."""
        manifest = self._summarised(work, manifest)
        # All writing precedes all renaming, so that a full disk leaves no blob without a name.
        draft = work.folder / "manifest.json"
        draft.write_bytes(manifest.encode())
        for path in (*work.staged.values(), draft):
            sync(path)
        with locked(self._lock_path("store")):
            old = self.entry(work.key)
            for layer, path in work.staged.items():
                self._place(path, layer)
            sync(self.root / "blobs")
            self._link_shards(manifest)
            published = rename(draft, self._manifest_path(work.key))
            sync(published.parent)
            work.hold.close()
            self.stop_awaiting(manifest.blobs)
            if old and old.manifest:
                self._collect(old.manifest.blobs - manifest.blobs)
            return self._model(manifest, published)

    def _place(self, file: Path, layer: Layer) -> None:
        """An intact blob stays. A newer one would look changed to the other models that use it."""
        blob = self.path_of(layer)
        if not blob.exists() or f"sha256:{sha256_of(blob, '', silent)}" != layer.digest:
            rename(file, blob)

    def lists(self, key: str) -> bool:
        return self._manifest_path(key).exists()

    def unlist(self, keys: Iterable[str]) -> None:
        with locked(self._lock_path("store")):
            for key in keys:
                self._manifest_path(key).unlink(missing_ok=True)
            sync(self.root / "manifests")

    def collect(self, digests: set[str]) -> int:
        """Deletes those that no model uses. Returns how many a running model still holds."""
        with locked(self._lock_path("store")):
            return self._collect(digests)

    def await_model(self, digest: str) -> None:
        """Keep an uploaded blob for a day, or until `stop_awaiting`."""
        (self.root / "blobs").mkdir(parents=True, exist_ok=True)
        self._upload_note(digest).touch()

    def stop_awaiting(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._upload_note(digest).unlink(missing_ok=True)

    def _upload_note(self, digest: str) -> Path:
        return self.root / "blobs" / f"{digest.replace(':', '-')}{_UPLOADED}"

    def _awaiting(self) -> Iterator[str]:
        for note in self.root.glob(f"blobs/*{_UPLOADED}"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - note.stat().st_mtime < _UPLOAD_SECONDS:
                    yield note.stem.replace("-", ":")
                else:
                    note.unlink()

    def vouch_for(self, key: str) -> None:
        """Note that the model's files were found to be intact."""
        with locked(self._lock_path("store")), contextlib.suppress(FileNotFoundError):
            if (path := self._manifest_path(key)).exists():
                path.touch()

    def prune(self) -> None:
        """Removes all that no model uses, and that no process is working on."""
        if not (self.root / "locks").exists():
            return
        self._sweep()
        for path in (*self.root.glob("blobs/*.partial"), *self.root.glob("blobs/*.ledger")):
            if_unlocked(path.with_suffix(".lock"), partial(path.unlink, missing_ok=True))
        with locked(self._lock_path("store")):
            for path in self._manifest_paths():
                with contextlib.suppress(StorageError):
                    if not decode_manifest(path.read_bytes(), str(path)):
                        path.unlink()
            names = (path.name.removesuffix(_MOVED) for path in self.root.glob("blobs/*"))
            self._collect(set(filter(DIGEST.fullmatch, (n.replace("-", ":") for n in names))))

    def _collect(self, digests: set[str]) -> int:
        # Read as text, so that a manifest of a newer format keeps its blobs too.
        texts = [path.read_text(errors="replace") for path in self._manifest_paths() if digests]
        unused = digests.difference(self._awaiting(), *map(DIGEST.findall, texts))
        held = sum(not remove_unless_held(self.blob_path(digest)) for digest in unused)
        self._collect_shards()
        return held

    def _collect_shards(self) -> None:
        """A folder stays while a model names it, or one of its files still is a blob."""
        notes = list(self.root.glob(f"blobs/*{_MOVED}"))
        for note in notes:
            if not self._moved(note):
                note.unlink()
        if not (folders := set(self.root.glob("shards/*"))):
            return
        blobs = [*self.root.glob("blobs/sha256-*"), *filter(None, map(self._moved, notes))]
        inodes = set(map(_inode, blobs)) - {None}
        for path in self._manifest_paths():
            with contextlib.suppress(StorageError):
                if manifest := decode_manifest(path.read_bytes(), str(path)):
                    folders -= {link.parent for link in self._shard_links(manifest)}
        for folder in folders:
            if inodes.isdisjoint(map(_inode, folder.iterdir())):
                shutil.rmtree(folder)

    def _sweep(self) -> None:
        """Deletes what killed pulls left behind: any workspace whose lock is free."""
        for work in self.root.glob("work/*"):
            if_unlocked(self._lock_path(work.name), partial(shutil.rmtree, work, True))

    def _summarised(self, work: Workspace, manifest: Manifest) -> Manifest:
        def header(layer: Layer) -> Header:
            path = work.staged.get(layer) or self.path_of(layer)
            return read_header(path, name=layer.path or f"The {layer.role} file of {manifest.name}")

        headers = [(layer.role, header(layer)) for layer in manifest.layers]
        weights = [found for role, found in headers if role == "weights"]
        has_projector = any(role == "projector" for role, _ in headers)
        return replace(
            manifest, summary=summarise(weights, manifest.package.template, has_projector)
        )

    def _shard_links(self, manifest: Manifest) -> dict[Path, Path]:
        """The engine finds shards by their names, so blobs get links that bear such names."""
        shards = [layer for layer in manifest.layers if layer.role == "weights"]
        if len(shards) == 1 or not any(layer.digest for layer in shards):
            return {}
        folder = self.root / "shards" / fingerprint([(x.digest, x.path) for x in shards])[:32]
        return {
            folder / f"model-{number:05}-of-{len(shards):05}.gguf": self.path_of(layer)
            for number, layer in enumerate(shards, 1)
        }

    def _link_shards(self, manifest: Manifest) -> None:
        for link, target in self._shard_links(manifest).items():
            link.parent.mkdir(parents=True, exist_ok=True)
            if not (link.exists() and link.samefile(target)):
                link.unlink(missing_ok=True)
                self._link(link, target)

    def _link(self, link: Path, target: Path) -> None:
        is_ours = target.parent == self.root / "blobs"
        with contextlib.suppress(OSError):
            link.symlink_to(Path("../../blobs", target.name) if is_ours else target)
            return
        if is_ours:
            # Written first, so that the blob can be found at every moment.
            note = target.with_suffix(_MOVED)
            note.write_text(f"{link.parent.name}/{link.name}")
            sync(note)
        link_or_copy(target, link, may_move=is_ours)
        if is_ours and target.exists():
            note.unlink()

    def _load(self, path: Path) -> LocalModel | None:
        try:
            manifest = decode_manifest(path.read_bytes(), str(path))
            return self._model(manifest, path) if manifest else None
        except FileNotFoundError:
            return None

    def _model(self, manifest: Manifest, path: Path) -> LocalModel:
        stored, versions, size_bytes = path.stat().st_mtime, [], 0
        files: dict[str, list[Path]] = {"weights": [], "projector": [], "adapter": []}
        problem = None
        for layer in manifest.layers:
            file = self.path_of(layer)
            status = file.stat() if file.exists() else None
            if not status or (layer.digest and status.st_size != layer.size_bytes):
                files, problem = {}, _loss(layer, manifest)
                break
            if layer.digest and status.st_mtime > stored:
                problem = CHANGED
            files.setdefault(layer.role, []).append(file)
            versions.append((layer.role, layer.digest or describe_file(file).version))
            size_bytes += status.st_size
        weights = files.get("weights", [])
        return LocalModel(
            name=manifest.name,
            weights=tuple(weights and (self._shard_links(manifest) or weights)),
            projector=next(iter(files.get("projector", ())), None),
            adapters=tuple(files.get("adapter", ())),
            draft_head=next(iter(files.get("draft", ())), None),
            identity=fingerprint(versions),
            size_bytes=size_bytes,
            modified=stored,
            manifest=manifest,
            problem=problem,
            probes=self.probes,
        )

    def _lock_path(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.lock"

    def _manifest_path(self, key: str) -> Path:
        return self.root / "manifests" / f"{_slug(key)}.json"

    def _manifest_paths(self) -> Iterator[Path]:
        return (self.root / "manifests").glob("*.json")


@cache
def _warn_once(message: str) -> None:
    """An open console lists the models every second."""
    logger.warning("%s", message)


def _inode(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _loss(layer: Layer, manifest: Manifest) -> str:
    cause = f"{layer.path} has gone" if layer.path else f"Its {layer.role} file is damaged"
    return f"{cause}. " + ("Pull it again." if manifest.source else "Remove it, or make it again.")


def _slug(key: str) -> str:
    # No name can make a hash too long, illegal on some file system, or a path out of the store.
    return fingerprint(key)[:32]
