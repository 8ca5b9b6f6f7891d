"""How a value is written: as JSON, or in a relative of it that a model uses for tool calls."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

_BARE_KEY = re.compile(r"(?<=[{,]) ?([^{}\[\],:]+)(?=:)")


@dataclass(frozen=True, slots=True)
class Syntax:
    """Any but JSON's own has no escapes in strings, and no quotes around keys."""

    opening: str = '"'
    closing: str = '"'
    terminator: str = ""
    """What no string can hold, since it would end there. Empty for JSON."""

    @property
    def is_json(self) -> bool:
        return not self.terminator

    def key(self, name: str) -> str:
        return self.write(name) if self.is_json else name

    def write(self, value: Any) -> str:
        if self.is_json or not isinstance(value, str | list | dict):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
        if isinstance(value, str):
            return f"{self.opening}{value}{self.closing}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write, value))}]"
        return "{" + ",".join(f"{key}:{self.write(item)}" for key, item in value.items()) + "}"

    def as_json(self, text: str) -> str:
        """For a syntax whose strings open and close alike."""
        if self.is_json:
            return text
        return "".join(
            JSON.write(part) if at % 2 else _BARE_KEY.sub(lambda key: JSON.write(key[1]), part)
            for at, part in enumerate(text.split(self.terminator))
        )


JSON = Syntax()
