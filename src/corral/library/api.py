"""The library's functions."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from corral.core.configuration.config import Config
from corral.core.configuration.home import find_home
from corral.core.errors import InvalidSetting
from corral.core.util.tasks import run_cancellable
from corral.library.async_model import AsyncModel
from corral.library.background_loop import background_loop
from corral.library.bars import Bars
from corral.library.model import Model
from corral.library.options import LoadOptions
from corral.store.model import LocalModel
from corral.store.store import Store

if TYPE_CHECKING:
    from corral.library.remote.client import Client
    from corral.runtime.models.sizing import Fit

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

    def __init__(self, opening: Callable[[], Coroutine[Any, Any, AsyncModel]]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, AsyncModel]:
        return background_loop().run(self._opening()).__await__()

    async def __aenter__(self) -> AsyncModel:
        self._model = await self
        return self._model

    async def __aexit__(self, *failure: object) -> None:
        await self._model.__aexit__(*failure)


def load(
    model: Reference,
    *,
    progress: bool = True,
    server: bool | str = False,
    api_key: str | None = None,
    **settings: Unpack[LoadOptions],
) -> Model:
    """Start a model, pulling it first if need be. `settings` outrank the stored ones.

    With `server`, the model runs in a Corral that is serving already: the one at that address, or
    for True the one in the setting `server`, or else this machine's.
    """
    return load_on(_client(server, api_key), model, settings, progress=progress)


def aload(
    model: Reference,
    *,
    progress: bool = True,
    server: bool | str = False,
    api_key: str | None = None,
    **settings: Unpack[LoadOptions],
) -> Loading:
    """`load`, for code that awaits."""
    return Loading(partial(_open, _client(server, api_key), model, settings, progress))


def load_on(
    client: Client | None, model: Reference, settings: Mapping[str, Any], *, progress: bool = True
) -> Model:
    """With no client, in this process."""
    return Model(background_loop().block_on(_open(client, model, settings, progress)))


def fit(model: Reference, *, progress: bool = True, **settings: Unpack[LoadOptions]) -> Fit:
    """How a model would load in the memory that is free now. No weights are downloaded."""

    async def work() -> Fit:
        sizing = background_loop().runtime().sizing
        with Bars(enabled=progress) as bars:
            return await run_cancellable(partial(sizing.fit, os.fspath(model), settings), bars)

    return background_loop().block_on(work())


def pull(model: Reference, *, force: bool = False, progress: bool = True) -> StoredModel:
    """Fetch a model, or bring it up to date. One too large to run here takes `force`."""
    return _public(fetch(os.fspath(model), force=force, progress=progress))


def fetch(reference: str, *, progress: bool = True, **options: bool) -> LocalModel:
    async def work() -> LocalModel:
        with Bars(enabled=progress) as bars:
            return await background_loop().runtime().models.pull(reference, bars, **options)

    return background_loop().block_on(work())


def models() -> list[StoredModel]:
    """The models in the store."""
    return [_public(model) for model in Store(find_home()).models()]


def _client(server: bool | str, api_key: str | None) -> Client | None:
    if not server:
        if api_key:
            raise InvalidSetting("api_key is for a server, so it needs `server` too.")
        return None
    from corral.library.remote.handle import find_server

    return find_server(server, api_key, Config())


async def _open(
    client: Client | None, model: Reference, settings: Mapping[str, Any], progress: bool
) -> AsyncModel:
    # Each kind takes long to import, and few programs need both.
    reference = os.fspath(model)
    with Bars(enabled=progress) as bars:
        if client:
            from corral.library.remote.handle import RemoteHandle

            return AsyncModel(
                await RemoteHandle.open(background_loop(), client, reference, settings, bars)
            )
        from corral.library.local import LocalHandle

        return AsyncModel(await LocalHandle.open(background_loop(), reference, settings, bars))


def _public(model: LocalModel) -> StoredModel:
    return StoredModel(model.name, model.weights[0], model.size_bytes, model.modified)
