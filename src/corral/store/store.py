"""The one door to models: finds them on this machine, and pulls those that are not."""

from __future__ import annotations

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from corral.core.errors import DownloadFailed, InvalidModel, ModelNotFound, StorageError
from corral.core.progress import Progress, silent
from corral.gguf.header import read_header
from corral.store.builds import choose_build
from corral.store.disk import Disk
from corral.store.gguf_files import model_in_place
from corral.store.manifest import Manifest
from corral.store.model import LocalModel, Preview
from corral.store.references import (
    FolderReference,
    HubReference,
    StoredReference,
    parse_reference,
)
from corral.store.source import Folder, Source, conversion_recipe

logger = logging.getLogger(__name__)

Check: TypeAlias = Callable[[Preview], None]


class Store:
    """Safe to share between threads, as its folder is between processes."""

    def __init__(self, home: Path) -> None:
        self._disk = Disk(home.absolute() / "models")

    def find(self, reference: str) -> LocalModel | None:
        """The model, if it can run with no pull. Uses no network and reads no weights."""
        with self._storage_errors():
            try:
                target = parse_reference(reference)
                return model_in_place(target) if isinstance(target, Path) else self._find(target)
            except ModelNotFound:
                return None

    def pull(
        self, reference: str, *, progress: Progress = silent, check: Check | None = None
    ) -> LocalModel:
        """Brings a model up to date with its source.

        `check` sees the headers before any weights are fetched. It and `progress` may raise to
        abandon the work.
        """
        with self._storage_errors():
            target = parse_reference(reference)
            if isinstance(target, Path):
                return _checked(model_in_place(target))
            if isinstance(target, FolderReference):
                return self._find(target) or self._build(
                    target, Folder(target.path), progress, check
                )
            return self._pull_from_hub(target, progress, check)

    def preview(self, reference: str, *, progress: Progress = silent) -> Preview:
        """The headers of the model that is here, or else of the one that a pull would give."""
        if model := self.find(reference):
            return Preview.of(model)
        with self._storage_errors():
            target = parse_reference(reference)
            if isinstance(target, Path):
                return Preview.of(model_in_place(target))
            source: Source
            if isinstance(target, FolderReference):
                source = Folder(target.path)
            else:
                from corral.store import hub

                try:
                    source = hub.open_repository(target, progress)
                except hub.HubUnreachable as error:
                    source = hub.open_cached(target, progress, error)
            return choose_build(source, target.tag, progress).preview(target.name)

    def models(self) -> list[LocalModel]:
        """The stored models, by name."""
        with self._storage_errors():
            return sorted(self._disk.models(), key=lambda model: model.name.casefold())

    def _find(self, target: StoredReference) -> LocalModel | None:
        # A model pulled with no tag also answers to the tag that was chosen for it.
        for candidate in (target, replace(target, tag=None)):
            manifest = self._disk.manifest(candidate.key)
            if manifest and (candidate is target or manifest.variant == target.tag):
                return None if _is_outdated(manifest, target) else self._disk.read(candidate.key)
        return None

    def _pull_from_hub(
        self, target: HubReference, progress: Progress, check: Check | None
    ) -> LocalModel:
        from corral.store import hub

        try:
            source = hub.open_repository(target, progress)
        except hub.HubUnreachable as error:
            return self._pull_without_hub(target, progress, check, error)
        if source.name.lower() == target.repository.lower():
            target = replace(target, repository=source.name)
        return self._build(target, source, progress, check)

    def _pull_without_hub(
        self, target: HubReference, progress: Progress, check: Check | None, why: DownloadFailed
    ) -> LocalModel:
        from corral.store import hub

        model = self._find(target)
        if model is None:
            source = hub.open_cached(target, progress, why)
            try:
                model = self._build(
                    replace(target, repository=source.name), source, progress, check
                )
            except (InvalidModel, ModelNotFound) as error:
                raise DownloadFailed(f"{why} The cached files are not enough: {error}") from error
        if not hub.is_offline():
            logger.warning("Using the copy of %s that is on this machine. %s", target.name, why)
        return model

    def _build(
        self, target: StoredReference, source: Source, progress: Progress, check: Check | None
    ) -> LocalModel:
        build = choose_build(source, target.tag, progress)
        with self._disk.workspace(target.key, progress) as work:
            # Looked at under the lock, so that of two pulls at once the second finds it done.
            stored = self._disk.manifest(target.key)
            if stored and stored.recipe == build.recipe and (model := self._disk.read(target.key)):
                return model
            twin = next((m for m in self._disk.manifests() if m.recipe == build.recipe), None)
            if check and not twin:
                check(build.preview(target.name))
            staged = {} if twin else build.run(work)
            layers = twin.layers if twin else tuple(staged)
            manifest = Manifest(target.name, build.variant, source.location, build.recipe, layers)
            return self._disk.commit(target.key, manifest, staged, work)

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageError(
                    f"The disk is full ({error.strerror}). Make room for {self._disk.root} and "
                    "the Hugging Face cache, or move them with CORRAL_HOME and HF_HOME."
                ) from error
            where = str(error.filename or self._disk.root)
            raise StorageError(f"Cannot use {where[:300]}: {error.strerror}.") from error


def _is_outdated(manifest: Manifest, target: StoredReference) -> bool:
    """Whether a folder has changed since its conversion, which outlives the folder itself."""
    if not isinstance(target, FolderReference) or not target.path.is_dir():
        return False
    source = Folder(target.path)
    has_weights = any(name.endswith(".safetensors") for name in source.files)
    return has_weights and manifest.recipe != conversion_recipe(source, manifest.variant)


def _checked(model: LocalModel) -> LocalModel:
    for path in (*model.weights, model.projector):
        if path:
            read_header(path)
    return model
