"""Ends a completion where an editor wants it to: at the end of a block, or once time is up."""

from __future__ import annotations

import time
from collections.abc import Callable


class LineLimits:
    """The first line goes on from the prompt, so its indentation is not known and not judged."""

    def __init__(
        self,
        min_indent: int = 0,
        max_seconds: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._min_indent, self._max_seconds, self._clock = min_indent, max_seconds, clock
        self._started: float | None = None
        # Of the present line, for as long as it has nothing else.
        self._indent: int | None = None
        self.reached = False

    def feed(self, piece: str) -> str:
        """As much of it as is within the limits."""
        for at, character in enumerate(piece if self._min_indent else ""):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                self.reached = True
                return piece[:at]
            else:
                self._indent = 0 if character == "\n" else None
        if self._max_seconds is not None:
            now = self._clock()
            self._started = now if self._started is None else self._started
            self.reached = "\n" in piece and now - self._started > self._max_seconds
        return piece
