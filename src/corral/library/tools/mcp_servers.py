"""`corral.mcp_tools`."""

from __future__ import annotations

import asyncio
import collections
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from corral.core.errors import InvalidSetting
from corral.core.util.extras import require_extra
from corral.core.util.tasks import run_all
from corral.library.background_loop import tools_loop
from corral.library.tools.mcp_config import Entry, read_servers
from corral.library.tools.mcp_tool import McpTool, Output

if TYPE_CHECKING:
    from corral.library.tools.mcp_connection import Connection


class McpServers:
    """What `mcp_tools` returns: enter it with `with` or `async with`."""

    def __init__(self, entries: Mapping[str, Entry], timeout: float) -> None:
        self._entries, self._timeout = entries, timeout
        self._connections: list[Connection] = []

    def __enter__(self) -> list[McpTool]:
        return tools_loop().block_on(self._open())

    def __exit__(self, *_: object) -> None:
        tools_loop().block_on(self._close())

    async def __aenter__(self) -> list[McpTool]:
        return await tools_loop().run(self._open())

    async def __aexit__(self, *_: object) -> None:
        await tools_loop().run(self._close())

    async def _open(self) -> list[McpTool]:
        from corral.library.tools.mcp_connection import Connection

        self._connections = [Connection(*item, self._timeout) for item in self._entries.items()]
        try:
            lists = await run_all([server.tools() for server in self._connections])
        except BaseException:
            await self._close()
            raise
        offered = [
            (server, tool)
            for server, tools in zip(self._connections, lists, strict=True)
            for tool in tools
            if tool.name not in server.entry.disabled_tools
        ]
        counts = collections.Counter(_plain(tool.name) for _, tool in offered)
        return [
            McpTool(
                _plain(
                    f"{server.name}_{tool.name}" if counts[_plain(tool.name)] > 1 else tool.name
                ),
                server.name,
                tool.description or "",
                tool.input_schema,
                tool.name in server.entry.allowed,
                partial(_call, server, tool.name),
            )
            for server, tool in offered
        ]

    async def _close(self) -> None:
        await asyncio.shield(asyncio.gather(*(server.close() for server in self._connections)))


def mcp_tools(
    servers: str | os.PathLike[str] | Mapping[str, Any], *, timeout: float = 60
) -> McpServers:
    """The tools of the servers in an `mcpServers` file or dictionary, for `act`.

    The servers run until the `with` ends. `timeout` is the seconds that one call may take.
    """
    require_extra("agents", "mcp", "MCP")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidSetting("The timeout of an MCP call should be a number of seconds above 0.")
    return McpServers(read_servers(servers), timeout)


async def _call(server: Connection, tool: str, arguments: dict[str, Any]) -> Output:
    return await tools_loop().run(server.call(tool, arguments))


def _plain(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:128]
