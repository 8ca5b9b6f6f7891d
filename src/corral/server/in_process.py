"""OpenAI's own clients, answered by the server's application with no socket between them."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import httpx2
from starlette.types import Message

from corral.core.util.extras import require_extra
from corral.library.background_loop import background_loop
from corral.library.bars import Bars
from corral.library.local import LocalHandle
from corral.server.http.app import App
from corral.server.response_store import ResponseStore
from corral.server.service import Service

if TYPE_CHECKING:
    import openai

# No such host can exist, so a framework that copies the address sends nothing anywhere.
ADDRESS = "http://corral.invalid"


def openai_client(model: str | os.PathLike[str] | None = None, **options: Any) -> openai.OpenAI:
    """OpenAI's client, answered in this process by any stored model.

    `model` is pulled if need be, may be a path, and stays loaded until the client is closed.
    `options` go to the client.
    """
    require_extra("agents", "openai", "OpenAI's client")
    import openai

    http = httpx2.Client(transport=Transport(model))
    return openai.OpenAI(http_client=http, **_OPTIONS | options)


def async_openai_client(
    model: str | os.PathLike[str] | None = None, **options: Any
) -> openai.AsyncOpenAI:
    """`openai_client`, for code that awaits. Making it blocks until `model` is loaded."""
    require_extra("agents", "openai", "OpenAI's client")
    import openai

    http = httpx2.AsyncClient(transport=Transport(model))
    return openai.AsyncOpenAI(http_client=http, **_OPTIONS | options)


# A long prompt on a CPU outlasts the usual timeout, and a retry would only repeat a failure.
_OPTIONS: dict[str, Any] = {
    "base_url": f"{ADDRESS}/v1",
    "api_key": "none",
    "timeout": None,
    "max_retries": 0,
}


class Transport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """The application runs beside the library's models, and shares their workers and caches."""

    def __init__(self, model: str | os.PathLike[str] | None = None) -> None:
        self._loop = background_loop()
        self._handle: LocalHandle | None = None
        self._app = self._loop.block_on(self._open(model))

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = _Exchange(self._app, request, request.read())
        return exchange.response(self._loop.block_on(exchange.next()))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = _Exchange(self._app, request, await request.aread())
        return exchange.response(await self._loop.run(exchange.next()))

    def close(self) -> None:
        if self._handle:
            self._loop.block_on(self._handle.close())

    async def aclose(self) -> None:
        if self._handle:
            await self._loop.run(self._handle.close())

    async def _open(self, model: str | os.PathLike[str] | None) -> App:
        if model is not None:
            with Bars() as bars:
                self._handle = await LocalHandle.open(self._loop, os.fspath(model), {}, bars)
        runtime = self._loop.runtime()
        service = Service(runtime, self._handle.name if self._handle else None)
        # Nothing here would expire them on the disk, so stored responses end with the client.
        in_ram = runtime.config.settings.model_copy(update={"cache_size": 0})
        service.responses = ResponseStore(runtime.config.home, in_ram)
        return App(service)


class _Exchange(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """One request. Its work stops when its reader closes it, is cancelled or times out."""

    def __init__(self, app: App, request: httpx2.Request, body: bytes) -> None:
        self._loop, self._request = background_loop(), request
        self._unread, self._sent = asyncio.Queue[Message](), asyncio.Queue[Message]()
        self._unread.put_nowait({"type": "http.request", "body": body})
        self._work = self._loop.submit(self._run(app))

    def response(self, start: Message) -> httpx2.Response:
        return httpx2.Response(start["status"], headers=start["headers"], stream=self)

    async def next(self) -> Message:
        try:
            async with asyncio.timeout(self._request.extensions.get("timeout", {}).get("read")):
                return await self._sent.get()
        except TimeoutError:
            self.close()
            raise httpx2.ReadTimeout("The model did not answer in time.") from None
        except asyncio.CancelledError:
            self.close()
            raise

    def __iter__(self) -> Iterator[bytes]:
        while message := self._loop.block_on(self.next()):
            yield message["body"]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while message := await self._loop.run(self.next()):
            yield message["body"]

    def close(self) -> None:
        self._work.cancel()

    async def aclose(self) -> None:
        self.close()

    async def _run(self, app: App) -> None:
        request = self._request
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.url.path,
            "query_string": request.url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
        }
        try:
            await app(scope, self._unread.get, self._sent.put)
        finally:
            self._sent.put_nowait({})
