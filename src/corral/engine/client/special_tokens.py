"""Cuts a text that is full of special tokens into parts that tokenize like the whole.

The engine finds them in a time that grows with the square of their number, and cannot be stopped.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import islice, pairwise

from corral.core.checks import limits
from corral.core.errors import InvalidRequest

# The engine takes about a millisecond over this many.
_PER_PART = 500


class SpecialTokens:
    def __init__(self, ids: Mapping[str, int], pattern: re.Pattern[str]) -> None:
        """`pattern` matches the longest of the spellings in `ids`."""
        self._ids, self._pattern = ids, pattern
        self._longest = max(map(len, ids), default=0)

    def crowd(self, text: str) -> bool:
        return self._are_over(2 * _PER_PART, text)

    def parts(self, text: str) -> Iterator[tuple[str, int | None]]:
        """Each part, and the token with which it ends and the next one starts again.

        A token may swallow the space on either side, or change how the next word starts, so both
        sides need it.
        """
        start = count = 0
        for found in self._pattern.finditer(text):
            count += 1
            if count > limits.SPECIAL_TOKENS:
                raise _too_many()
            if count >= _PER_PART and not any(self._spans(text, edge) for edge in found.span()):
                yield text[start : found.end()], self._ids[found[0]]
                start, count = found.start(), 0
        yield text[start:], None

    def opens(self, text: str) -> bool:
        return bool(self._pattern.match(text))

    def after_last(self, text: str) -> str:
        return text[max((found.end() for found in self._pattern.finditer(text)), default=0) :]

    def without_leading_spaces(self, text: str, space_token: int) -> list[str | int]:
        """Each stretch between special tokens loses a first space, which the engine puts back.
        It would not for a stretch that is only that space, which so becomes its token."""
        edges = [0, *(edge for found in self._pattern.finditer(text) for edge in found.span())]
        content, kept = list[str | int](), list[str]()
        for at, (start, end) in enumerate(pairwise([*edges, len(text)])):
            stretch, is_text = text[start:end], at % 2 == 0
            if is_text and stretch in (" ", "▁"):
                content += ["".join(kept), space_token]
                kept.clear()
            else:
                kept.append(stretch[1:] if is_text and stretch[:1] in " ▁" else stretch)
        return [*content, "".join(kept)]

    def check_whole(self, text: str) -> None:
        if self._are_over(limits.SPECIAL_TOKENS, text):
            raise _too_many()

    def _are_over(self, most: int, text: str) -> bool:
        return len(text) > most and any(islice(self._pattern.finditer(text), most, None))

    def _spans(self, text: str, edge: int) -> bool:
        """Whether a spelling lies across that place. The engine might prefer it."""
        starts = range(edge - 1, max(edge - self._longest, -1), -1)
        return any((found := self._pattern.match(text, at)) and found.end() > edge for at in starts)


def _too_many() -> InvalidRequest:
    return InvalidRequest(
        f"The text has over {limits.SPECIAL_TOKENS:,} special tokens that run into one another, "
        "which is the limit. Send it in parts."
    )
