"""MCP's tools in the terminal: each call is shown, and runs only with the user's consent."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import corral
from corral.cli.output import tell
from corral.core.checks.validation import suggest
from corral.core.types.events import Chunk
from corral.core.types.reply import Reply

_SHOWN_CHARACTERS = 200


@contextlib.contextmanager
def acting(files: Sequence[Path], allow: Sequence[str], seconds: float) -> Iterator[dict[str, Any]]:
    """The options that give `act` the tools of those files' servers. None if there is no file."""
    if not files:
        if allow:
            raise corral.InvalidRequest("--allow names tools of the servers in --mcp FILE.")
        yield {}
        return
    # The SDK logs a traceback for each line that a server prints beside its protocol.
    logging.getLogger("mcp").propagate = logging.getLogger("corral").isEnabledFor(logging.DEBUG)
    logging.getLogger("mcp").addHandler(logging.NullHandler())
    servers = [corral.mcp_tools(file, timeout=seconds) for file in files]
    with contextlib.ExitStack() as stack:
        tools = [tool for each in servers for tool in stack.enter_context(each)]
        if not tools:
            raise corral.InvalidRequest("The servers in --mcp offer no tools.")
        yield {"tools": tools, "approve": _Consent(tools, allow)}


def show_steps(stream: Iterator[Chunk], show: Callable[[Iterable[Chunk]], Reply]) -> Reply:
    """Has `show` draw each of the model's turns, and tells of the results between them."""

    def turn() -> Iterator[Chunk]:
        for chunk in stream:
            yield chunk
            if chunk.finish_reason:
                return

    while (reply := show(turn())).finish_reason == "tool_calls":
        for _ in reply.tool_calls:
            result = next(stream).tool_result
            assert result
            text = " ".join(result.text[: 2 * _SHOWN_CHARACTERS].split())
            tell(f"  {text[:_SHOWN_CHARACTERS]}{'…' * (len(text) > _SHOWN_CHARACTERS)}")
    return reply


class _Consent:
    def __init__(self, tools: Sequence[corral.McpTool], patterns: Sequence[str]) -> None:
        self._servers = {tool.name: tool.server for tool in tools}
        self._allowed = {tool.name for tool in tools if tool.is_allowed}
        for pattern in patterns:
            matching = {
                name
                for name, server in self._servers.items()
                if fnmatchcase(name, pattern) or fnmatchcase(f"{server}/{name}", pattern)
            }
            if not matching:
                hint = suggest(pattern, self._servers) or f" There are: {', '.join(self._servers)}."
                raise corral.InvalidRequest(f"--allow {pattern} matches no tool.{hint}")
            self._allowed |= matching

    def __call__(self, call: corral.ToolCall) -> bool:
        # Nothing in it may hide or reorder what the user agrees to.
        text = json.dumps(call.arguments, ensure_ascii=False)
        arguments = "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
        tell(f"{self._servers[call.name]}: {call.name} {arguments}")
        if call.name in self._allowed:
            return True
        if not sys.stderr.isatty():
            tell(f"  There is no terminal to ask in. To let it run, add: --allow {call.name}")
            return False
        if (answer := _ask("  Run it? yes, no or always [y/N/a] ")) in ("a", "always"):
            self._allowed.add(call.name)
        return answer in ("y", "yes", "a", "always")


def _ask(question: str) -> str:
    """Of the terminal itself, since standard input may be a pipe."""
    try:
        with Path("CONIN$" if sys.platform == "win32" else "/dev/tty").open() as terminal:
            _drop_typed_keys(terminal.fileno())
            print(question, end="", file=sys.stderr, flush=True)
            return terminal.readline().strip().lower()
    except (OSError, ValueError):
        return ""


def _drop_typed_keys(terminal: int) -> None:
    """What was typed before the question is no answer to it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(terminal, termios.TCIFLUSH)
