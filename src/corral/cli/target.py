"""Which Corral a command acts on: this machine's, or the server that the user has named."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from corral.cli.output import tell
from corral.core.errors import InvalidRequest

if TYPE_CHECKING:
    from corral.library.remote.client import Client

LOCAL = "local"
# These are about this machine whatever the setting says, or it could never be changed.
_ALWAYS_HERE = ("serve", "service", "config")
# These work on a machine's own files.
_NEVER_ELSEWHERE = ("create", "import", "df", "prune", "verify", "engine")

_flag: str | None = None


def choose(flag: str | None, command: str | None) -> None:
    """Takes `--server`, and refuses a command that cannot obey it or the setting."""
    global _flag
    _flag = flag
    if command in _ALWAYS_HERE and flag not in (None, LOCAL):
        raise InvalidRequest(f"`corral {command}` is about this machine, so it takes no --server.")
    if command in _NEVER_ELSEWHERE:
        require_here(f"`corral {command}`")


def require_here(what: str) -> None:
    if (named := address()) is not None:
        raise InvalidRequest(
            f"{what} cannot act on the server at {named}. Run it on that machine, or add "
            f"`--server {LOCAL}` to act on this one."
        )


def address() -> str | None:
    if _flag is not None:
        return None if _flag == LOCAL else _flag
    if not _may_be_set():
        return None
    from corral.core.configuration.config import Config

    return Config().settings.server


@functools.cache
def server() -> Client | None:
    """The one that the user has named."""
    if (named := address()) is None:
        if _flag is None:
            _mention_ollama_host()
        return None
    from corral.core.configuration.config import Config
    from corral.library.remote.client import Client

    return Client.at(named, None, Config())


def ask(path: str, body: dict[str, Any] | None = None) -> Any:
    """The answer of the server that the user has named."""
    return _greeted(lambda client: client.ask(path, body))


def watch(path: str, body: dict[str, Any]) -> Any:
    """`ask`, with progress bars."""
    from corral.library.bars import Bars

    with Bars() as bars:
        return _greeted(lambda client: client.watch(path, body, bars))


def _greeted(work: Callable[[Client], Awaitable[Any]]) -> Any:
    import asyncio

    async def greet_and_work(client: Client) -> Any:
        await client.greet()
        return await work(client)

    client = server()
    assert client
    return asyncio.run(greet_and_work(client))


def _may_be_set() -> bool:
    """Reading the settings takes longer than a listing does."""
    from corral.core.configuration.home import find_home
    from corral.core.util import text

    with contextlib.suppress(OSError, ValueError):
        if "server" in text.decode_settings((find_home() / "config.toml").read_bytes()).lower():
            return True
    return bool(os.environ.get("CORRAL_SERVER"))


def _mention_ollama_host() -> None:
    named = os.environ.get("OLLAMA_HOST", "").strip().strip("\"'")
    if named and not _is_this_machine(named):
        tell(
            f"OLLAMA_HOST is not used, so this acts on this machine. If Corral runs at {named}, "
            f"add `--server {named}`, or set CORRAL_SERVER to its http:// address."
        )


def _is_this_machine(named: str) -> bool:
    import socket
    from urllib.parse import urlsplit

    import psutil

    is_bare_ipv6 = named.count(":") > 1 and "[" not in named and "://" not in named
    try:
        host = named if is_bare_ipv6 else urlsplit(f"//{named.rpartition('://')[2]}").hostname
    except ValueError:
        return False
    name = socket.gethostname().lower()
    own = {each.address for card in psutil.net_if_addrs().values() for each in card}
    own |= {"0.0.0.0", "::", "::1", "localhost", name, f"{name}.local"}
    return not host or host in own or host.startswith("127.")
