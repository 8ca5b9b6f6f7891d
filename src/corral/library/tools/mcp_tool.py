"""A tool of an MCP server, and what it returns. Neither needs the SDK."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Output:
    text: str
    images: tuple[bytes, ...] = ()
    is_error: bool = False


@dataclass(frozen=True, slots=True)
class McpTool:
    """`is_allowed` if the server's entry lists it under `alwaysAllow` or `autoApprove`."""

    name: str
    server: str
    description: str = field(repr=False)
    parameters: Mapping[str, Any] = field(repr=False)
    is_allowed: bool = field(repr=False)
    _call: Callable[[dict[str, Any]], Awaitable[Output]] = field(repr=False)
