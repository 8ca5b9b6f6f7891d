"""Tells from its start that a text has too many tokens.

Megabytes take the engine many seconds and hundreds of MiB, and it cannot be stopped meanwhile.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence, Sized
from typing import NamedTuple

from corral.core.errors import PromptTooLong

# Up to twice this a text is counted whole, so that its refusal has the exact number.
_QUICK_CHARACTERS = 65_536
# A cut can change the last few tokens before it.
_MARGIN_TOKENS = 16
# Hardly any text has this many characters per token.
_LONG_TOKEN = 16

Tokenize = Callable[[str], Awaitable[Sized]]


class Start(NamedTuple):
    text: str
    tokens: int


async def overlong_start(tokenize: Tokenize, text: str, limit: int) -> Start | None:
    """A start that alone is well over `limit` tokens. None does not mean that the text fits."""
    size = max(limit, _QUICK_CHARACTERS)
    while 2 * size < len(text):
        if (count := len(await tokenize(text[:size]))) > limit + _MARGIN_TOKENS:
            return Start(text[:size], count)
        size *= 2
    return None


async def check_prompt(tokenize: Tokenize, pieces: Sequence[str], limit: int) -> None:
    """Only a prompt that can hardly fit is tried, so that one which does is tokenized once."""
    if sum(map(len, pieces)) <= _LONG_TOKEN * limit:
        return
    if start := await overlong_start(tokenize, "".join(pieces), limit):
        message = f"The prompt is too long: over {start.tokens} tokens, where the limit is {limit}."
        raise PromptTooLong(message, start.tokens, limit)
