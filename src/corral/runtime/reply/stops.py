"""Finds a marker in streamed text, wherever the pieces happen to be cut."""

from __future__ import annotations

from collections.abc import Iterable


class StopMatcher:
    """Holds back only the text that may yet turn out to be the start of a stop string."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = tuple(stops)
        self._longest = max(map(len, self._stops), default=0)
        self._firsts = {stop[0] for stop in self._stops}
        self._held = ""
        self.matched: str | None = None

    def feed(self, piece: str) -> str:
        """The text that is now safe to show. After a match, that is all that came before it."""
        if not self._stops:
            return piece
        text = self._held + piece
        # The stop that ends first wins, since it is the one that single characters would hit.
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            _, start, self.matched = min(hits)
            self._held = ""
            return text[:start]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        safe = next((at for at in starts if self._opens_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def erase(self, piece: str) -> str:
        """Like `feed`, but the text goes on after a match."""
        return "".join(map(self.feed, piece)) if self._stops else piece

    def flush(self) -> str:
        """The text still held when the reply ends."""
        held, self._held = self._held, ""
        return held

    def _opens_stop(self, tail: str) -> bool:
        return tail[0] in self._firsts and any(stop.startswith(tail) for stop in self._stops)
