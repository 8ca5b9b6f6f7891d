"""Keeps the joiner that defuses a special token out of what a model copies from its prompt."""

from __future__ import annotations

import re

# U+2060 WORD JOINER: it has no width and no meaning.
JOINER = "\u2060"
_ESCAPED = r"\u2060"
# An escaped backslash is matched too, so that its second half starts no escape.
_IN_JSON = re.compile(rf"\\\\|{re.escape(_ESCAPED)}|\\(?:u(?:2(?:06?)?)?)?\Z")


class JoinerFilter:
    """Where the user's text has joiners too, only those after one of `openers` are taken out."""

    def __init__(self, openers: str | None) -> None:
        where = "" if openers is None else f"(?<=[{re.escape(openers)}])"
        self._joiner = re.compile(f"{where}{JOINER}+")
        self._last, self._held = " ", ""

    def text(self, piece: str) -> str:
        kept = self._joiner.sub("", self._last + piece)[1:]
        self._last = kept[-1:] or self._last
        return kept

    def arguments(self, piece: str) -> str:
        """JSON may spell it as an escape. What may be the start of one waits for the rest."""

        def decoded(found: re.Match[str]) -> str:
            if found[0] in ("\\\\", _ESCAPED):
                return JOINER if found[0] == _ESCAPED else found[0]
            self._held = found[0]
            return ""

        whole, self._held = self._held + piece, ""
        return self.text(_IN_JSON.sub(decoded, whole))
