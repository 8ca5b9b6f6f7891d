"""Reads the user's next message, with editing, history and completion."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from corral.cli.chat.conversation import SETTINGS
from corral.cli.commands.catalogue import PARTS

_QUOTES = '"""'
_OPENING = re.compile(rf"\s*(/(set\s+)?system\s+)?{_QUOTES}")


class Editor:
    def __init__(self, home: Path, commands: Iterable[str]) -> None:
        paths = PathCompleter(expanduser=True)
        arguments = {
            "/set": {*SETTINGS, "system"},
            "/show": set(PARTS),
            "/save": paths,
            "/load": paths,
        }
        self._session: PromptSession[str] = PromptSession(
            [("bold fg:ansiyellow", ">>> ")],
            prompt_continuation=[("fg:ansibrightblack", "... ")],
            placeholder=[("fg:ansibrightblack", "Send a message, or /help")],
            multiline=True,
            key_bindings=_bindings(),
            history=_history(home / "chat-history"),
            completer=NestedCompleter.from_nested_dict({c: arguments.get(c) for c in commands}),
            complete_while_typing=False,
            reserve_space_for_menu=0,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        """Raises `EOFError` at Ctrl-D, and `KeyboardInterrupt` at Ctrl-C."""
        text = self._session.prompt().strip()
        is_quoted = text.startswith(_QUOTES) and text.endswith(_QUOTES)
        return text[3:-3].strip("\n") if is_quoted else text


def _bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _OPENING.match(buffer.text) and buffer.text.count(_QUOTES) % 2:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history(path: Path) -> History:
    try:
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)
