"""The chat's loop, and its commands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from rich.console import Console

from corral.cli import replies
from corral.cli.attachments import Attachment, named_in, user_message
from corral.cli.chat.conversation import SETTINGS, Conversation
from corral.cli.chat.editor import Editor
from corral.cli.chat.view import ReplyView
from corral.cli.commands import catalogue
from corral.cli.output import harmless
from corral.cli.tool_calls import show_steps
from corral.core.checks.validation import suggest
from corral.core.configuration.home import find_home
from corral.core.errors import CorralError, InvalidRequest, PromptTooLong
from corral.core.types.events import Chunk
from corral.core.types.reply import Reply, collect
from corral.library.model import Model

_HELP = """\
/system [TEXT]      Set the system message, or remove it
/set [KEY [VALUE]]  Show the settings, or change or reset one
/show [PART]        Describe the model, or show its system, parameters or template
/stats              Show or hide speed and cached tokens
/clear              Start again, with the same settings
/save FILE          Save the chat
/load FILE          Go on with a saved chat
/bye                Leave, as Ctrl-D does

Ctrl-C stops a reply. Alt-Enter breaks a line, and so does Enter between \"\"\" and \"\"\".
To attach an image, a text file or a PDF, write its path in your message."""


class Session:
    def __init__(
        self,
        model: Model,
        reference: str,
        options: dict[str, Any],
        acting: dict[str, Any],
        attached: list[Attachment],
        *,
        stats: bool,
        hide_reasoning: bool,
        plain: bool,
    ) -> None:
        self._model, self._stats, self._hide_reasoning = model, stats, hide_reasoning
        self._reference, self._plain = reference, plain
        self._acting, self._attached = acting, attached
        self._chat = Conversation(options)
        self._screen, self._aside = Console(), Console(stderr=True)
        self._commands: dict[str, Callable[[str], str]] = {
            "/system": self._set_system,
            "/set": self._set,
            "/show": self._describe,
            "/stats": lambda _: self._show_stats(not self._stats),
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            "/help": lambda _: _HELP,
            "/bye": self._leave,
        }

    def run(self) -> None:
        editor = Editor(find_home(), self._commands)
        self._note(f"Chatting with {self._model.name}. Ctrl-D leaves.")
        while True:
            try:
                self._take(editor.read())
            except EOFError:
                return
            except KeyboardInterrupt:
                continue
            except PromptTooLong as error:
                self._note(f"{error} Shorten the message, or /clear the chat.", "red")
            except CorralError as error:
                self._note(str(error), "red")
            except OSError as error:
                self._note(f"{error.strerror}: {error.filename}.", "red")

    def _take(self, text: str) -> None:
        # A path, such as /tmp/cat.png, is no command.
        if not (found := re.fullmatch(r"(/(?:[a-z]+|\?))(?:\s+(.*))?", text, re.DOTALL)):
            if text:
                self._send(text)
            return
        name = {"/?": "/help", "/exit": "/bye", "/quit": "/bye"}.get(found[1], found[1])
        if name not in self._commands:
            raise InvalidRequest(f"{name} is no command.{suggest(name, self._commands)} See /help.")
        self._note(self._commands[name](found[2] or ""))

    def _send(self, text: str) -> None:
        info = self._model.info
        rest, named = named_in(text, info.name, sees="vision" in info.abilities)
        attached, self._attached = self._attached + named, []
        self._exchange(user_message(rest if named else text, attached))

    def _exchange(self, message: dict[str, Any]) -> None:
        """What the model wrote and did before a Ctrl-C or a failure stays in the chat."""
        chat, texts = self._chat, list[str]()
        asked = [*chat.messages, message]

        def noted(stream: Iterable[Chunk]) -> Iterator[Chunk]:
            nonlocal asked
            for chunk in stream:
                texts.append(chunk.text)
                if chunk.tool_result:
                    chat.messages = asked = chunk.messages[bool(chat.options.get("system")) :]
                    texts.clear()
                yield chunk

        write = self._model.stream_act if self._acting else self._model.stream
        try:
            with closing(write(asked, **chat.options, **self._acting)) as stream:
                reply = show_steps(noted(stream), self._show)
        except KeyboardInterrupt:
            self._note("Stopped.")
            return
        finally:
            if text := "".join(texts):
                chat.messages = [*asked, {"role": "assistant", "content": text}]
        if reply.finish_reason == "length":
            self._note(f"The reply was cut after {reply.usage.completion_tokens} tokens.")
        if self._stats:
            self._note(replies.describe_speed(reply))

    def _show(self, chunks: Iterable[Chunk]) -> Reply:
        chunks = replies.without_reasoning(chunks) if self._hide_reasoning else chunks
        if self._plain or not self._screen.is_terminal or self._screen.is_dumb_terminal:
            return replies.print_stream(chunks)
        seen = []
        with ReplyView(self._screen) as view:
            for chunk in chunks:
                seen.append(chunk)
                view.add(chunk)
        return collect(seen)[0]

    def _note(self, text: str, style: str = "dim") -> None:
        self._aside.out(harmless(text), style=style, highlight=False, end="\n\n")

    def _set_system(self, text: str) -> str:
        self._chat.options["system"] = (text := _unquoted(text)) or None
        return "The system message is set." if text else "The system message is removed."

    def _set(self, text: str) -> str:
        """It also takes the words of Ollama's chat."""
        key, *rest = re.split(r"\s*=\s*|\s+", re.sub(r"^parameter\s+", "", text), maxsplit=1)
        value = "".join(rest)
        match key.lower().replace("-", "_"):
            case "system":
                return self._set_system(value)
            case "verbose" | "quiet" as word:
                return self._show_stats(word == "verbose")
            case "think":
                self._chat.set("reasoning", value or "on")
            case "nothink":
                self._chat.set("reasoning", "off")
            case "format" | "noformat" as word:
                self._chat.set_format(value if word == "format" else "")
            case "num_ctx" | "ctx":
                limit = self._model.info.context
                return f"There is no need: the context grows with the chat, to {limit:,} tokens."
            case name if name:
                self._chat.set(name, value)
        return self._settings() or f"Nothing is set. You can set: {', '.join(SETTINGS)}."

    def _settings(self) -> str:
        return "\n".join(f"{k} = {v}" for k, v in self._chat.options.items() if v is not None)

    def _describe(self, text: str) -> str:
        part = text.lower().replace("licence", "license") or "info"
        if part not in catalogue.PARTS:
            raise InvalidRequest(f"/show takes one of: {', '.join(catalogue.PARTS)}.")
        if part == "system" and (system := self._chat.options.get("system")):
            return str(system)
        info = self._model.info
        own = catalogue.part_of(catalogue.described(self._reference), part)
        if part == "info":
            return f"{own}\n\nIt runs on: {info.device}, with up to {info.context:,} tokens."
        if part == "parameters" and (given := self._settings()):
            return f"In this chat:\n{given}" + (f"\n\nThe model's own:\n{own}" if own else "")
        return own or f"{info.name} has no {part} of its own."

    def _show_stats(self, wanted: bool) -> str:
        self._stats = wanted
        return f"Speed and cached tokens are {'shown' if self._stats else 'hidden'}."

    def _clear(self, _: str) -> str:
        self._chat.messages = []
        return "The chat is empty again."

    def _save(self, text: str) -> str:
        self._chat.save(path := _path(text))
        return f"Saved {len(self._chat.messages)} messages in {path}."

    def _load(self, text: str) -> str:
        self._chat = Conversation.load(path := _path(text))
        return f"Loaded {len(self._chat.messages)} messages from {path}."

    def _leave(self, _: str) -> str:
        raise EOFError


def _unquoted(text: str) -> str:
    found = re.fullmatch(r'"""(.*)"""|"([^"]*)"', text, re.DOTALL)
    return (found[1] or found[2] or "").strip() if found else text


def _path(text: str) -> Path:
    if not text:
        raise InvalidRequest("Name a file, such as chat.json.")
    path = Path(text.strip("\"'"))
    return path.expanduser() if path.parts[:1] == ("~",) else path
