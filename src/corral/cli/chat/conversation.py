"""A chat's messages and settings, and the file that they are saved in."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from corral.cli import inputs
from corral.core.checks.validation import suggest
from corral.core.errors import InvalidRequest
from corral.core.types.messages import read_messages
from corral.core.types.reasoning import read_reasoning
from corral.core.types.sampling import Sampling
from corral.core.util.atomic import replace_file
from corral.library.options import ChatOptions, chat_request
from corral.runtime.request.checks import check_request
from corral.store.ollama import options as ollamas

FORMAT_VERSION = 1
SETTINGS = (*Sampling.model_fields, "reasoning")


@dataclass(slots=True)
class Conversation:
    options: dict[str, Any] = field(default_factory=dict)
    """The library's keyword arguments, `system` among them."""
    messages: list[dict[str, Any]] = field(default_factory=list)

    def set(self, key: str, text: str) -> None:
        """An empty `text` brings back the default. The key may be Ollama's."""
        if key not in SETTINGS and ollamas.SETTINGS.get(key) in SETTINGS:
            # Its values differ too: -1 often stands for no limit.
            values = ollamas.read_options({key: _typed(key, text)} if text else {}).settings
            key = ollamas.SETTINGS[key]
            text = json.dumps(values[key]) if key in values else ""
        if key not in SETTINGS:
            raise InvalidRequest(f"{key} is not a setting.{suggest(key, SETTINGS)}")
        options = {name: value for name, value in self.options.items() if name != key}
        if text:
            options[key] = read_reasoning(text) if key == "reasoning" else _typed(key, text)
        self.options = _checked(options)

    def set_format(self, name: str) -> None:
        if name.lower() not in ("json", ""):
            raise InvalidRequest("The only format is json.")
        self.options = _checked(self.options | {"json": bool(name) or None})

    def save(self, path: Path) -> None:
        if path.exists() and path.stat().st_size:
            try:
                Conversation.load(path)
            except InvalidRequest:
                raise InvalidRequest(f"{path} holds something else. Choose another name.") from None
        fields = {"version": FORMAT_VERSION, "options": self.options, "messages": self.messages}
        replace_file(path.resolve(), json.dumps(fields, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> Conversation:
        match inputs.read_json(str(path.absolute())):
            case {"version": 1, "options": dict(options), "messages": list(messages)}:
                read_messages(messages, paths=False)
                return cls(_checked(options), messages)
            case {"version": int(version), "messages": _} if version > FORMAT_VERSION:
                raise InvalidRequest(f"{path} was saved by a newer Corral. Upgrade to open it.")
        raise InvalidRequest(f"{path} is not a saved chat.")


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    check_request(chat_request("Hello", cast(ChatOptions, options)))
    if options.keys() & {"n", "images", "files", "tools"}:
        raise InvalidRequest("A chat takes none of n, images, files and tools as a setting.")
    return options


def _typed(key: str, text: str) -> object:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return text if key == "stop" and not isinstance(value, str | list) else value
