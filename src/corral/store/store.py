"""The one door to models: finds them on this machine, and pulls those that are not."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from corral.core.errors import (
    AccessDenied,
    DoesNotFit,
    DownloadFailed,
    InvalidModel,
    InvalidRequest,
    ModelNotFound,
    StorageError,
)
from corral.core.util.progress import Progress, silent
from corral.store.local.disk import CHANGED, Disk
from corral.store.local.files import sha256_of
from corral.store.local.manifest import Layer, Manifest
from corral.store.model import LocalModel, Preview
from corral.store.references import (
    FolderReference,
    HubReference,
    RegistryReference,
    StoredReference,
    as_ollamas,
    parse_name,
    parse_reference,
)
from corral.store.sources.file_sets import Folder, conversion_recipes
from corral.store.sources.gguf_files import model_in_place

if TYPE_CHECKING:
    from corral.core.configuration.settings import Settings
    from corral.store.local.disk import Workspace
    from corral.store.sources.resolver import Check, Offer, Sources

logger = logging.getLogger(__name__)

T = TypeVar("T")


class UnknownName(ModelNotFound):
    """For a remote caller's name. `Store.not_here` says more, at the cost of reading the store."""

    def __init__(self, reference: str) -> None:
        super().__init__(f"The model {reference} was not found here.")
        self.reference = reference


class Store:
    """Safe to share between threads, as its folder is between processes.

    Any `progress` may raise to abandon the work. With `paths=False`, a reference is never a path.
    """

    def __init__(
        self,
        home: Path,
        settings: Settings | None = None,
        drafts_with_images: Callable[[], bool] = lambda: True,
    ) -> None:
        """`drafts_with_images` says whether the engine can use a draft head beside a projector."""
        self._drafts_with_images = drafts_with_images
        self.disk = Disk(home.absolute() / "models")
        self._home, self._settings = home, settings

    def find(self, reference: str, *, paths: bool = True) -> LocalModel | None:
        """The model, if it can run with no pull. Uses no network and reads no weights."""
        with self.explaining(), suppress(ModelNotFound):
            target = self._target(reference, paths)
            if isinstance(target, Path):
                return self._in_place(target)
            model = self._entry(target)
            if model and model.weights and not _is_outdated(model, target):
                return model
        return None

    def _in_place(self, path: Path) -> LocalModel:
        return replace(model_in_place(path), probes=self.disk.probes)

    def get(self, reference: str, *, paths: bool = True) -> LocalModel:
        """Like `find`, but it says why there is none."""
        if model := self.find(reference, paths=paths):
            return model
        if paths and isinstance(target := parse_reference(reference), Path):
            return self._in_place(target)
        entry = self.entry(reference, paths=paths)
        raise ModelNotFound(f"{entry.name}: {entry.problem or 'Its folder has changed. Pull it.'}")

    def entry(self, reference: str, *, paths: bool = True) -> LocalModel:
        """The stored model, whole or not."""
        with self.explaining():
            target = self._target(reference, paths)
            if isinstance(target, Path):
                raise ModelNotFound(f"{reference} is a file of yours, not a model in the store.")
            if model := self._entry(target):
                return model
        raise self.not_here(reference) if paths else UnknownName(reference)

    def not_here(self, reference: str) -> ModelNotFound:
        hint = self.suggestion(reference) or f" Run: corral pull {reference}"
        return ModelNotFound(f"The model {reference} was not found here.{hint}")

    def suggestion(self, reference: str) -> str:
        """A sentence that offers the stored name nearest to `reference`, if one is near."""
        from difflib import get_close_matches

        with self.explaining():
            names = sorted(name for name in self.disk.names() if not Path(name).is_absolute())
        spellings = {
            part.lower(): name for name in names for part in (name.rpartition("/")[2], name)
        }
        wanted = reference[:200].lower()
        near = get_close_matches(wanted, spellings, 1, 0.8) or [s for s in spellings if wanted in s]
        return f" Did you mean {spellings[near[0]]}?" if near and len(wanted) > 2 else ""

    def models(self, *, damaged: bool = False) -> list[LocalModel]:
        """The stored models, by name. With `damaged`, also those that lack a file."""
        with self.explaining():
            entries = [model for model in self.disk.entries() if model.weights or damaged]
        return sorted(entries, key=lambda model: model.name.casefold())

    def used_bytes(self) -> int:
        """What the models' blobs take, each counted once."""
        layers = (x for model in self.models() if model.manifest for x in model.manifest.layers)
        return sum({layer.digest: layer.size_bytes for layer in layers if not layer.path}.values())

    def pull(
        self,
        reference: str,
        *,
        progress: Progress = silent,
        check: Check | None = None,
        paths: bool = True,
        plain_http: bool = False,
    ) -> LocalModel:
        """Brings a model up to date. `check` sees the headers before any weights are fetched."""

        def pull(name: str) -> LocalModel:
            return self._pull(name, progress, check, paths, plain_http)

        return self._trying_ollama_too(reference, pull)

    def _pull(
        self, reference: str, progress: Progress, check: Check | None, paths: bool, plain_http: bool
    ) -> LocalModel:
        from corral.store.downloads.retries import Transient

        with self.explaining():
            target = self._target(reference, paths)
            if isinstance(target, Path):
                Preview.of(model := model_in_place(target))
                return model
            if (stored := self._entry(target)) and stored.problem == CHANGED:
                self.verify(stored, progress)
            here, manifest = self.find(reference, paths=paths), stored and stored.manifest
            if manifest and not manifest.source:
                return self.get(reference, paths=paths)
            if here and isinstance(target, FolderReference):
                return here
            variant = manifest.variant if manifest and here else None
            offered = False
            try:
                with self._sources.offer(target, variant, progress, plain_http=plain_http) as offer:
                    offered = True
                    return self._build(target, offer, progress, check)
            except Transient as error:
                if not (offered or stored) and (hint := self.suggestion(reference)):
                    raise DownloadFailed(f"{error}{hint}") from None
                if offered or not here or not isinstance(target, HubReference):
                    raise
                if "HF_HUB_OFFLINE" not in str(error):
                    logger.warning("Using the copy of %s that is here. %s", here.name, error)
                return here
            except ModelNotFound as error:
                hint = self.suggestion(reference) if not stored else ""
                raise type(error)(f"{error}{hint}") from None

    def preview(
        self,
        reference: str,
        *,
        progress: Progress = silent,
        check: Check | None = None,
        paths: bool = True,
    ) -> Preview:
        """The headers of the model that is here, or else of the one that a pull would give."""
        return self._trying_ollama_too(
            reference, lambda name: self._preview(name, progress, check, paths)
        )

    def _trying_ollama_too(self, reference: str, work: Callable[[str], T]) -> T:
        """Hugging Face and Ollama both spell a model `user/model`, and Hugging Face comes first."""
        from corral.store.sources.resolver import NotOnHub

        try:
            return work(reference)
        except NotOnHub as absent:
            target = as_ollamas(reference)
            # What came from Hugging Face is never replaced by a stranger's model of the same name.
            if not target or self._entry(parse_name(reference)):
                raise ModelNotFound(str(absent)) from None
            try:
                with self._sources.repository(target, plain_http=False) as repository:
                    repository.resolve()
            except (AccessDenied, DownloadFailed, ModelNotFound) as error:
                raise ModelNotFound(
                    f"{absent} Ollama's {target.name} was tried too: {error}"
                ) from None
        logger.warning("Hugging Face has no %s, so this is Ollama's %s.", reference, target.name)
        return work(target.name)

    def _preview(
        self, reference: str, progress: Progress, check: Check | None, paths: bool
    ) -> Preview:
        from corral.store.sources.resolver import best_that_fits

        if model := self.find(reference, paths=paths):
            return Preview.of(model)
        with self.explaining():
            target = self._target(reference, paths)
            if isinstance(target, Path):
                return Preview.of(model_in_place(target))
            with self._sources.offer(target, None, progress, plain_http=False) as offer:
                if fault := offer.build.fault(offer.build.preview(offer.name)):
                    logger.warning("%s", fault)
                with suppress(DoesNotFit):
                    return (best_that_fits(offer, check) if check else offer.build).preview(
                        offer.name
                    )
                return offer.build.preview(offer.name)

    def push(
        self, model: LocalModel, name: str, *, progress: Progress = silent, plain_http: bool = False
    ) -> str:
        """Returns the digest of the manifest."""
        from corral.store.sources.pushing import push

        self.require_intact(model)
        target = None if Path(name).is_absolute() else parse_name(name)
        if not isinstance(target, RegistryReference) or target.is_ollamas or target.image.digest:
            raise InvalidRequest(
                f"{name} is no place to push to. Name a registry and a path, such as "
                "registry.example.com/team/model:v1 or docker.io/you/model."
            )
        repository = self._sources.repository(target, plain_http=plain_http, push=True)
        with self.explaining(), repository, closing(model.hold()):
            return push(model, repository, progress)

    def remove(self, model: LocalModel) -> bool:
        """Whether its files are gone, or shared. A running model keeps them until `prune`."""
        self.unlist([model])
        return self.collect([model])

    def unlist(self, models: Sequence[LocalModel]) -> None:
        with self.explaining():
            self.disk.unlist(map(key_of, models))

    def collect(self, models: Sequence[LocalModel]) -> bool:
        """Delete the files of unlisted models. False if a running model still holds any."""
        blobs = (blob for model in models if model.manifest for blob in model.manifest.blobs)
        with self.explaining():
            return not self.disk.collect(set(blobs))

    def has_removed(self, model: LocalModel) -> bool:
        return model.manifest is not None and not self.disk.lists(key_of(model))

    def verify(self, model: LocalModel, progress: Progress = silent) -> bool:
        """Whether its files match their digests. A blob that does not is removed."""
        assert model.manifest
        intact = bool(model.weights)
        with self.explaining():
            for layer in model.manifest.layers:
                path, label = self.disk.path_of(layer), f"Verifying {model.name}"
                if not layer.digest or not path.exists():
                    continue
                if f"sha256:{sha256_of(path, label, progress)}" != layer.digest:
                    intact = False
                    if not layer.path:
                        path.unlink(missing_ok=True)
            if intact:
                self.disk.vouch_for(key_of(model))
        return intact

    def layers_made_by(self, recipe: str, work: Workspace) -> tuple[Layer, ...]:
        """Those of a stored model with this recipe, kept until the commit; or none."""
        alike = (m.manifest for m in self.models() if m.manifest and not m.problem)
        layers = next((m.layers for m in alike if m.recipe == recipe), ())
        return layers if all(map(work.keep, layers)) else ()

    def require_intact(self, model: LocalModel) -> None:
        """The engine would run weights that were overwritten, so a change is looked into."""
        if model.problem == CHANGED and not self.verify(model):
            raise InvalidModel(f"{model.name} is damaged. Run: corral pull {model.name}")

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is None:
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageError(
                    f"The disk is full ({error.strerror}). Make room for {self.disk.root} and "
                    "the Hugging Face cache, or move them with CORRAL_HOME and HF_HOME."
                ) from error
            where = str(error.filename or self.disk.root)
            raise StorageError(f"Cannot use {where[:300]}: {error.strerror}.") from error

    @cached_property
    def _sources(self) -> Sources:
        from corral.core.configuration.config import Config
        from corral.store.sources.resolver import Sources

        return Sources(
            self._settings or Config(self._home).settings, self.disk, self._drafts_with_images
        )

    def _target(self, reference: str, paths: bool) -> StoredReference | Path:
        """A name in the store comes first, then a path, then a name at its source."""
        with suppress(ModelNotFound):
            if self._entry(name := parse_name(reference)):
                return name
            # To Ollama's clients, owner/model is in Ollama's registry.
            if self._entry(name := parse_name(f"ollama://{reference.strip()}")):
                return name
        return parse_reference(reference) if paths else parse_name(reference)

    def _entry(self, target: StoredReference) -> LocalModel | None:
        if (model := self.disk.entry(target.key)) or isinstance(target, RegistryReference):
            return model
        # A model pulled with no tag also answers to the tag that was chosen for it.
        model = self.disk.entry(replace(target, tag=None).key) if target.tag else None
        return model if model and model.manifest and model.manifest.variant == target.tag else None

    def _build(
        self, target: StoredReference, offer: Offer, progress: Progress, check: Check | None
    ) -> LocalModel:
        from corral.store.sources.resolver import best_that_fits

        build = offer.build
        with self.disk.workspace(target.key, progress) as work:
            # Looked at under the lock, so that of two pulls at once the second finds it done.
            stored = self.disk.read(target.key)
            if (
                stored
                and stored.manifest
                and stored.manifest.recipe == build.recipe
                and (repr(stored.package) == repr(build.package))
            ):
                return stored
            if not (layers := self.layers_made_by(build.recipe, work)):
                if check:
                    if fault := build.fault(build.preview(offer.name)):
                        raise InvalidModel(f"{fault}. To fetch it anyway, add --force.")
                    build = best_that_fits(offer, check)
                layers = tuple(build.run(work))
            if build is not offer.build:
                logger.warning("%s does not fit here; took %s.", offer.build.variant, build.variant)
            manifest = Manifest(
                offer.name, layers, build.package, build.variant, build.source, build.recipe
            )
            return self.disk.commit(work, manifest)


def key_of(model: LocalModel) -> str:
    if Path(model.name).is_absolute():
        return os.path.normcase(model.name)
    return parse_name(model.name).key


def _is_outdated(model: LocalModel, target: StoredReference) -> bool:
    """Whether a folder has changed since its conversion, which outlives the folder itself."""
    if not isinstance(target, FolderReference) or not target.path.is_dir() or not model.manifest:
        return False
    source = Folder(target.path)
    has_weights = any(name.endswith(".safetensors") for name in source.files)
    return has_weights and model.manifest.recipe not in conversion_recipes(
        source, model.manifest.variant
    )
