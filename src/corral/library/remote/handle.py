"""A hold on a model that a server has loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from corral.core.config import Config
from corral.core.errors import InvalidSetting, ModelNotFound, Unavailable
from corral.core.events import Emit
from corral.core.progress import Progress
from corral.core.request import Request
from corral.core.settings import parse_duration
from corral.core.tasks import in_thread
from corral.library.handle import Handle
from corral.library.portal import Portal
from corral.library.remote import discovery
from corral.library.remote.chunks import decode_chunk
from corral.library.remote.client import Client
from corral.library.remote.requests import callers_settings, encode_request
from corral.runtime.info import ModelInfo

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def find_server(server: object, key: str | None, config: Config) -> Client:
    """By its address. True means that of the setting `server`, or else this home's."""
    address = config.settings.server if server is True else server
    if isinstance(address, str):
        return Client.at(address, key, config)
    if server is not True:
        raise InvalidSetting("server should be True, or an address such as http://host:11434.")
    if not (record := discovery.find(config.home)):
        raise Unavailable(
            "No server of this release runs here. Start one with `corral serve`, or give the "
            "address of one as `server`."
        )
    return Client.of(record)


class RemoteHandle(Handle):
    def __init__(
        self,
        portal: Portal,
        client: Client,
        naming: Mapping[str, Any],
        info: ModelInfo,
        drain_seconds: float,
    ) -> None:
        super().__init__(portal, info.name, drain_seconds)
        self._client, self._naming, self._info = client, naming, info

    @classmethod
    async def open(
        cls,
        portal: Portal,
        client: Client,
        reference: str,
        settings: Mapping[str, Any],
        progress: Progress,
    ) -> RemoteHandle:
        """The server pulls the model first, if it must."""
        settings, drain_seconds = callers_settings(settings), Config().settings.drain_timeout
        # A server takes no path, but it may have been started with one.
        model = None if reference == client.default_model else reference
        # With no time to stay, it would be gone again before its first request.
        stays = parse_duration(settings.get("keep_alive", "forever")) > 0
        loading = {"model": model, "settings": settings if stays else {}}
        await client.greet()
        try:
            facts = await client.ask("open", loading)
        except ModelNotFound:
            if reference.startswith((".", "/", "~")) or os.path.isfile(reference):  # noqa: PTH113
                raise ModelNotFound(
                    f"A server takes no path. On its machine, run: corral cp {reference} NAME"
                ) from None
            await client.watch("pull", {"model": reference}, progress)
            facts = await client.ask("open", loading)
        info = ModelInfo(**facts | {"abilities": tuple(facts["abilities"])})
        return cls(portal, client, {"model": model, "settings": settings}, info, drain_seconds)

    @property
    def info(self) -> ModelInfo:
        return self._info

    async def generate(self, request: Request, emit: Emit) -> None:
        body = await in_thread(lambda: encode_request(request)) | dict(self._naming)
        async with aclosing(self._client.lines("generate", body)) as lines:
            async for fields in lines:
                emit(decode_chunk(fields))

    async def count_tokens(self, request: Request) -> int:
        return int(await self._ask("count", **await in_thread(lambda: encode_request(request))))

    async def embed(self, texts: Sequence[str], **options: Any) -> NDArray[np.float32]:
        import numpy as np

        rows = await self._ask("embed", texts=texts, **options)
        width = options["dimensions"] or self._info.dimensions or 0
        return np.array(rows, np.float32).reshape(len(texts), width)

    async def rerank(
        self, query: str, documents: Sequence[str], truncate: bool
    ) -> list[tuple[int, float]]:
        ranking = await self._ask("rerank", query=query, texts=documents, truncate=truncate)
        return [(at, score) for at, score in ranking]

    async def tokenize(self, text: str, add_special: bool) -> list[int]:
        return list(await self._ask("tokenize", text=text, add_special=add_special))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str(await self._ask("detokenize", tokens=tokens))

    async def _release(self) -> None:
        """The server keeps the model for as long as `keep_alive` says."""

    async def _ask(self, route: str, **body: Any) -> Any:
        return await self._client.ask(route, {**body, **self._naming})
