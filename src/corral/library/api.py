"""The library's functions."""

from __future__ import annotations

import os
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, Unpack

from corral.core.home import find_home
from corral.core.tasks import watched
from corral.library.async_model import AsyncModel
from corral.library.bars import Bars
from corral.library.handle import Handle
from corral.library.model import Model
from corral.library.options import LoadOptions
from corral.library.portal import portal
from corral.runtime.sizing import Fit
from corral.store.model import LocalModel
from corral.store.store import Store

Reference: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, slots=True)
class StoredModel:
    """`path` is the GGUF file, or its first shard. `modified` is in seconds since the epoch."""

    name: str
    path: Path
    size_bytes: int
    modified: float


class Loading:
    """What `aload` returns: await it, or enter it with `async with`."""

    def __init__(self, reference: Reference, progress: bool, settings: LoadOptions) -> None:
        self._arguments = (reference, progress, settings)

    def __await__(self) -> Generator[Any, None, AsyncModel]:
        return portal().run(_open(*self._arguments)).__await__()

    async def __aenter__(self) -> AsyncModel:
        self._model = await self
        return self._model

    async def __aexit__(self, *failure: object) -> None:
        await self._model.__aexit__(*failure)


def load(model: Reference, *, progress: bool = True, **settings: Unpack[LoadOptions]) -> Model:
    """Start a model, pulling it first if need be. `settings` outrank the stored ones."""
    return Model(portal().block_on(_open(model, progress, settings)))


def aload(model: Reference, *, progress: bool = True, **settings: Unpack[LoadOptions]) -> Loading:
    """`load`, for code that awaits."""
    return Loading(model, progress, settings)


def fit(model: Reference, *, progress: bool = True, **settings: Unpack[LoadOptions]) -> Fit:
    """How a model would load in the memory that is free now. No weights are downloaded."""

    async def work() -> Fit:
        sizing = portal().runtime().sizing
        with Bars(enabled=progress) as bars:
            return await watched(partial(sizing.fit, os.fspath(model), settings), bars)

    return portal().block_on(work())


def pull(model: Reference, *, force: bool = False, progress: bool = True) -> StoredModel:
    """Fetch a model, or bring it up to date. One too large to run here takes `force`."""
    return _public(fetch(os.fspath(model), force=force, progress=progress))


def fetch(reference: str, *, progress: bool = True, **options: bool) -> LocalModel:
    async def work() -> LocalModel:
        with Bars(enabled=progress) as bars:
            return await portal().runtime().pull(reference, bars, **options)

    return portal().block_on(work())


def models() -> list[StoredModel]:
    """The models in the store."""
    return [_public(model) for model in Store(find_home()).models()]


async def _open(reference: Reference, progress: bool, settings: LoadOptions) -> AsyncModel:
    with Bars(enabled=progress) as bars:
        return AsyncModel(await Handle.open(portal(), os.fspath(reference), settings, bars))


def _public(model: LocalModel) -> StoredModel:
    return StoredModel(model.name, model.weights[0], model.size_bytes, model.modified)
