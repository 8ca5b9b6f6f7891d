"""One MCP server, through the official SDK. All of it runs on the tools' loop."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import math
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import httpx2
import mcp
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

import corral
from corral.core.checks import limits
from corral.core.errors import McpError
from corral.library.tools.mcp_config import Entry
from corral.library.tools.mcp_tool import Output

_KEEPER = Path(__file__).with_name("keeper_child.py")
# `npx` and `uvx` may download the server first.
_START_SECONDS = 120
_PROBE_SECONDS = 3
_LOG_BYTES = 2000


class Connection:
    """A server that has died or hangs is ended, and started again for the next call."""

    def __init__(self, name: str, entry: Entry, call_seconds: float) -> None:
        self.name, self.entry, self._call_seconds = name, entry, call_seconds
        self._session: asyncio.Task[None] | None = None
        self._client: mcp.Client | None = None
        self._ending = asyncio.Event()
        self._lock = asyncio.Lock()
        self._is_closed = False

    async def tools(self) -> list[types.Tool]:
        client, cursor = await self._connected(), None
        tools: list[types.Tool] = []
        try:
            async with asyncio.timeout(self._call_seconds):
                while client.server_capabilities.tools and len(tools) <= limits.TOOLS:
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        break
        except Exception as error:
            raise McpError(f"The MCP server {self.name} lists no tools: {_cause(error)}.") from None
        return tools

    async def call(self, tool: str, arguments: dict[str, Any]) -> Output:
        """A call that failed is never sent again, since it may have had its effect."""
        client = await self._connected()
        try:
            async with asyncio.timeout(self._call_seconds):
                return _output(await client.call_tool(tool, arguments))
        except Exception as error:
            is_late = isinstance(error, TimeoutError)
            cause = f"no answer in {self._call_seconds:g} s" if is_late else _cause(error)
        try:
            await asyncio.wait_for(client.list_tools(cache_mode="bypass"), _PROBE_SECONDS)
        except Exception:
            if client is self._client:
                await self._disconnect()
        raise McpError(f"The call to the server {self.name} failed: {cause}.")

    async def close(self) -> None:
        self._is_closed = True
        await self._disconnect()

    async def _connected(self) -> mcp.Client:
        async with self._lock:
            if self._is_closed:
                raise McpError(f"The MCP server {self.name} is closed. Use it inside its `with`.")
            if not self._client:
                await self._disconnect()
                self._ending, started = asyncio.Event(), asyncio.get_running_loop().create_future()
                self._session = asyncio.create_task(self._hold(started, self._ending))
                await asyncio.shield(started)
            assert self._client
            return self._client

    async def _disconnect(self) -> None:
        self._client = None
        self._ending.set()
        if self._session:
            await asyncio.wait([self._session])

    async def _hold(self, started: asyncio.Future[None], ending: asyncio.Event) -> None:
        """The SDK must be entered and left in one task, and cleans up only under anyio's scopes."""

        async def cancel_at_end(scope: anyio.CancelScope) -> None:
            await ending.wait()
            scope.cancel()

        with tempfile.TemporaryFile() as log:
            cause = f"no answer in {_START_SECONDS} s"
            with anyio.move_on_after(_START_SECONDS) as scope:
                watcher = asyncio.create_task(cancel_at_end(scope))
                try:
                    async with self._opened(log) as self._client:
                        scope.deadline = math.inf
                        started.set_result(None)
                        await anyio.sleep_forever()
                except Exception as error:
                    cause = _cause(error)
                finally:
                    self._client = None
                    watcher.cancel()
            if not started.done():
                log.seek(max(log.seek(0, os.SEEK_END) - _LOG_BYTES, 0))
                said = log.read().decode(errors="replace").strip()
                message = f"The MCP server {self.name} did not start: {cause}."
                started.set_exception(McpError(f"{message} It said:\n{said}" if said else message))
                # Whoever started it may have been cancelled.
                started.exception()

    @contextlib.asynccontextmanager
    async def _opened(self, log: Any) -> AsyncIterator[mcp.Client]:
        entry, most = self.entry, limits.FILE_BYTES
        async with contextlib.AsyncExitStack() as stack:
            if entry.command:
                transport = mcp.stdio_client(_parameters(entry), log)
            elif entry.type == "sse" or (not entry.type and entry.url.endswith("/sse")):
                transport = sse_client(entry.url, entry.headers, max_sse_event_size=most)
            else:
                timeout = httpx2.Timeout(None, connect=10)
                http = httpx2.AsyncClient(headers=entry.headers, timeout=timeout)
                transport = streamable_http_client(
                    entry.url,
                    http_client=await stack.enter_async_context(http),
                    max_sse_event_size=most,
                )
            own = types.Implementation(name="corral", version=corral.__version__)
            client = mcp.Client(transport, client_info=own, validate_tool_results=False)
            yield await stack.enter_async_context(client)


def _parameters(entry: Entry) -> mcp.StdioServerParameters:
    """On Windows the SDK's job object does what the keeper does elsewhere."""
    command = [os.path.expanduser(entry.command), *entry.args]  # noqa: PTH111
    if sys.platform != "win32":
        command[:0] = [sys.executable, "-I", "-S", str(_KEEPER), str(os.getpid())]
    return mcp.StdioServerParameters(
        command=command[0], args=command[1:], env=entry.env, cwd=entry.cwd
    )


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return (str(error) or type(error).__name__).partition("\n")[0].rstrip(".")


def _output(result: types.CallToolResult) -> Output:
    texts, images = [], []
    for block in result.content:
        match block.resource if isinstance(block, types.EmbeddedResource) else block:
            case types.TextContent(text=text) | types.TextResourceContents(text=text):
                texts.append(text)
            case types.ImageContent(data=data):
                images.append(base64.b64decode(data))
            case types.ResourceLink(uri=uri, name=name):
                texts.append(f"{name}: {uri}")
            case other:
                texts.append(f"[{other.mime_type or 'content'} omitted: you cannot see it]")
    if not texts and result.structured_content is not None:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(["The tool failed."] * bool(result.is_error) + texts)
    return Output(text, tuple(images), bool(result.is_error))
