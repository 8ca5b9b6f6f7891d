"""Finds out once, for all of a request's replies, whether its prompt fits the model."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

from corral.core.errors import PromptTooLong
from corral.engine.client.prompts import Prompt
from corral.runtime.request.prepare import Job

# What a trimmed conversation leaves free for a reply that names no cap.
_ROOM_AFTER_TRIM = 512


def reply_room(job: Job, limit: int) -> int:
    return min(job.request.sampling.max_tokens or _ROOM_AFTER_TRIM, limit // 4)


class LengthCheck:
    """With `can_trim`, a prompt is too long already if it leaves no room for the reply."""

    def __init__(self, job: Job, *, can_trim: bool = False) -> None:
        self._job, self._can_trim = job, can_trim
        self._first = asyncio.Lock()
        self._has_passed = False
        self._failure: PromptTooLong | None = None

    async def fitting(self, render: Callable[[], Awaitable[Prompt]], limit: int) -> Prompt:
        async with self._first:
            if self._failure:
                raise self._failure
            if not self._has_passed:
                room = reply_room(self._job, limit) if self._can_trim else 0
                try:
                    prompt = _within(await render(), limit, room)
                except PromptTooLong as error:
                    self._failure = error
                    raise
                self._has_passed = True
                return prompt
        return _within(await render(), limit, 0)


def _within(prompt: Prompt, limit: int, room: int) -> Prompt:
    if (count := len(prompt.tokens)) + room >= limit:
        message = f"The prompt is too long: {count} tokens, where the limit is {limit}."
        raise PromptTooLong(message, count, limit)
    return prompt
