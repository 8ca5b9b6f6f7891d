"""Asks a reference's source what a pull would give."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from corral.core.configuration.settings import Settings
from corral.core.errors import DoesNotFit, DownloadFailed, InvalidModel, ModelNotFound
from corral.core.util.progress import Progress
from corral.store.downloads.retries import Transient
from corral.store.downloads.transfer import Transfers
from corral.store.local.disk import Disk
from corral.store.model import Preview
from corral.store.references import (
    FolderReference,
    HubReference,
    RegistryReference,
    StoredReference,
)
from corral.store.sources.builds import Build, choose_build
from corral.store.sources.file_sets import Folder

if TYPE_CHECKING:
    from corral.store.oci.repository import Repository

logger = logging.getLogger(__name__)

# Raises `DoesNotFit` for a model that cannot run here.
Check: TypeAlias = Callable[[Preview], None]


class NotOnHub(ModelNotFound):
    """The repository itself is missing there, or hidden."""


@dataclass(frozen=True, slots=True)
class Offer:
    name: str
    """As the source spells it."""
    build: Build


class Sources:
    def __init__(
        self, settings: Settings, disk: Disk, drafts_with_images: Callable[[], bool]
    ) -> None:
        self._disk, self._drafts_with_images = disk, drafts_with_images
        self._transfers = Transfers(settings.download_limit, settings.download_timeout)
        self._ollama_host = settings.ollama_registry

    @contextmanager
    def offer(
        self, target: StoredReference, variant: str | None, progress: Progress, *, plain_http: bool
    ) -> Iterator[Offer]:
        """`variant` is what an earlier pull chose. Raises `Transient` if there is no answer."""
        if isinstance(target, FolderReference):
            build = choose_build(Folder(target.path), self._disk, progress, target.tag)
            yield Offer(target.name, build)
        elif isinstance(target, HubReference):
            yield self._from_hub(target, variant, progress)
        else:
            from corral.store.sources.artifacts import registry_build

            with self.repository(target, plain_http=plain_http) as repository:
                build = registry_build(
                    repository, target.name, self._disk, progress, self._drafts_with_images
                )
                yield Offer(target.name, build)

    def repository(
        self, target: RegistryReference, *, plain_http: bool, push: bool = False
    ) -> Repository:
        from corral.store.oci.repository import Repository

        image = target.image
        if target.is_ollamas:
            scheme, _, host = self._ollama_host.rstrip("/").rpartition("://")
            image, plain_http = replace(image, host=host), plain_http or scheme == "http"
        return Repository(image, self._transfers, push=push, plain_http=plain_http)

    def _from_hub(self, target: HubReference, variant: str | None, progress: Progress) -> Offer:
        from corral.store.sources import hub

        def offer(source: hub.Repository) -> Offer:
            is_same = source.name.lower() == target.repository.lower()
            name = replace(target, repository=source.name).name if is_same else target.name
            choose = partial(
                choose_build,
                source,
                self._disk,
                progress,
                drafts_with_images=self._drafts_with_images,
            )
            if variant and not target.tag and not target.file:
                with suppress(ModelNotFound):
                    return Offer(name, choose(variant))
            return Offer(name, choose(target.tag, target.file))

        try:
            source = hub.open_repository(target, self._transfers, progress)
        except ModelNotFound as error:
            raise NotOnHub(str(error)) from None
        except Transient as why:
            if variant is not None:
                raise
            try:
                found = offer(hub.open_cached(target, progress, why))
            except (InvalidModel, ModelNotFound) as error:
                raise DownloadFailed(f"{why} The cached files are not enough: {error}") from error
            if not hub.is_offline():
                logger.warning("Using the cached files of %s. %s", target.name, why)
            return found
        return offer(source)


def best_that_fits(offer: Offer, check: Check) -> Build:
    """Raises what `check` says of the offer itself, if nothing fits."""
    try:
        check(offer.build.preview(offer.name))
    except DoesNotFit:
        for build in offer.build.smaller():
            with suppress(DoesNotFit):
                check(build.preview(offer.name))
                return build
        raise
    return offer.build
