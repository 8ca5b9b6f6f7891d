"""A hold on a model that a server has loaded."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from corral.core.configuration.config import Config
from corral.core.configuration.settings import parse_duration
from corral.core.errors import InvalidSetting, ModelNotFound, Unavailable
from corral.core.types.events import Chunk, Emit
from corral.core.types.request import Request
from corral.core.util.progress import Progress
from corral.core.util.records import from_plain
from corral.core.util.tasks import in_thread
from corral.library.background_loop import BackgroundLoop
from corral.library.handle import Handle
from corral.library.remote import discovery
from corral.library.remote.client import Client
from corral.library.remote.requests import callers_settings, encode_request
from corral.runtime.models.info import ModelInfo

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
        background_loop: BackgroundLoop,
        client: Client,
        naming: Mapping[str, Any],
        info: ModelInfo,
        drain_seconds: float,
    ) -> None:
        super().__init__(background_loop, info.name, drain_seconds)
        self.client, self._naming, self._info = client, naming, info

    @classmethod
    async def open(
        cls,
        background_loop: BackgroundLoop,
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
            facts = await client.ask("/_corral/open", loading)
        except ModelNotFound:
            if reference.startswith((".", "/", "~")) or os.path.isfile(reference):  # noqa: PTH113
                raise ModelNotFound(
                    f"A server takes no path. On its machine, run: corral cp {reference} NAME"
                ) from None
            await client.watch("/_corral/pull", {"model": reference}, progress)
            facts = await client.ask("/_corral/open", loading)
        info = from_plain(facts, ModelInfo)
        return cls(
            background_loop, client, {"model": model, "settings": settings}, info, drain_seconds
        )

    @property
    def info(self) -> ModelInfo:
        return self._info

    async def generate(self, request: Request, emit: Emit) -> None:
        body = await in_thread(lambda: encode_request(request)) | dict(self._naming)
        async with aclosing(self.client.lines("/_corral/generate", body)) as lines:
            async for fields in lines:
                emit(from_plain(fields, Chunk))

    async def count_tokens(self, request: Request) -> int:
        body = await in_thread(lambda: encode_request(request)) | dict(self._naming)
        return int(await self.client.ask("/_corral/count", body))

    async def embed(self, texts: Sequence[str], **options: Any) -> NDArray[np.float32]:
        import numpy as np

        if not texts:
            return np.empty((0, options["dimensions"] or self._info.dimensions or 0), np.float32)
        answer = await self._ask("/v1/embeddings", input=texts, encoding_format="base64", **options)
        rows = (base64.b64decode(row["embedding"]) for row in answer["data"])
        return np.stack([np.frombuffer(row, "<f4") for row in rows])

    async def rerank(
        self, query: str, documents: Sequence[str], truncate: bool
    ) -> list[tuple[int, float]]:
        answer = await self._ask("/v1/rerank", query=query, documents=documents, truncate=truncate)
        return [(result["index"], result["relevance_score"]) for result in answer["results"]]

    async def tokenize(self, text: str, add_special: bool) -> list[int]:
        return list((await self._ask("/tokenize", content=text, add_special=add_special))["tokens"])

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self._ask("/detokenize", tokens=tokens))["content"])

    async def _release(self) -> None:
        """The server keeps the model for as long as `keep_alive` says."""

    async def _ask(self, path: str, **body: Any) -> Any:
        """Of a public route."""
        lasting = self._naming["settings"].get("keep_alive")
        return await self.client.ask(
            path, body | {"model": self._naming["model"], "keep_alive": lasting}
        )
