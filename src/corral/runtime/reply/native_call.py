"""A call that the model writes freely. Its arguments are passed on as they prove valid.

Nothing can be taken back from a caller, so an argument waits until it is whole. Only a string that
cannot turn out wrong is streamed. After a fault, the call can go on from the arguments before it.
"""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corral.grammar import Parameters

_CHARACTERS = r'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'
_STRING_BODY = re.compile(_CHARACTERS)
_KEY = re.compile(rf'\s*[{{,]\s*("{_CHARACTERS}")\s*:\s*(?=\S)')
_AFTER_VALUE = re.compile(r"\s*[,}]")
_END = re.compile(r"\s*(?:\{\s*)?\}")
_DECODER = json.JSONDecoder()


class NativeCall:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._text = ""
        self._passed = 0
        # The key and the start of the string that is being streamed.
        self._streaming: tuple[str, int] | None = None
        self.kept: dict[str, Any] = {}
        self.is_whole = self.is_faulty = False

    def feed(self, piece: str) -> str:
        """Takes more of the arguments' JSON, and returns what can be passed on now."""
        start = self._passed
        self._text += piece
        if self._parameters.are_independent:
            while not (self.is_whole or self.is_faulty) and self._advance():
                pass
        elif "}" in piece and not self.is_whole and (found := self._value_at(0)):
            self._close(found[1])
        return self._text[start : self._passed]

    def cut_short(self) -> str:
        """Ends a string that the model left open. Returns what that adds."""
        if not self._streaming:
            return ""
        self._text = self._text[: self._passed]
        return self.feed('"')

    def _advance(self) -> bool:
        text = self._text
        if self._streaming:
            return self._stream(*self._streaming)
        if end := _END.match(text, self._passed):
            self._close(end.end())
            return False
        if not (member := _KEY.match(text, self._passed)):
            return False
        key, start = json.loads(member[1]), member.end()
        if key in self.kept:
            self.is_faulty = True
        elif text[start] == '"' and self._parameters.takes_any_text(key):
            self._streaming, self._passed = (key, start), start + 1
            return True
        elif (found := self._value_at(start)) and _AFTER_VALUE.match(text, found[1]):
            if self._parameters.takes(key, found[0]):
                self.kept[key], self._passed = found
                return True
            self.is_faulty = True
        return False

    def _stream(self, key: str, start: int) -> bool:
        body = _STRING_BODY.match(self._text, self._passed)
        assert body
        self._passed = body.end()
        if not self._text.startswith('"', self._passed):
            return False
        self._passed += 1
        self.kept[key], self._streaming = json.loads(self._text[start : self._passed]), None
        return True

    def _value_at(self, start: int) -> tuple[Any, int] | None:
        try:
            return _DECODER.raw_decode(self._text, start + (start == 0) * _indent(self._text))
        except (ValueError, RecursionError):
            return None

    def _close(self, end: int) -> None:
        if self._parameters.check(self._text[:end]):
            self.is_faulty = True
        else:
            self.is_whole, self._passed = True, end


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())
