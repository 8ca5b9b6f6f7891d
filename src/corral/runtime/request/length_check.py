"""Finds out once, for all of a request's replies, whether its prompt fits the model."""

from __future__ import annotations

import asyncio

from corral.core.errors import PromptTooLong
from corral.engine.client.prompts import Prompt, RenderPrompt
from corral.runtime.workers.loaded_model import LoadedModel


class LengthCheck:
    """A prompt is too long already if it leaves no room for `reply_tokens`."""

    def __init__(self, reply_tokens: int = 0) -> None:
        self._reply_tokens = reply_tokens
        self._first = asyncio.Lock()
        self._has_passed = False
        self._failure: PromptTooLong | None = None

    async def fitting(self, render: RenderPrompt, model: LoadedModel) -> Prompt:
        """The prompt, if some context can hold it."""
        limit = model.worker.plan.context_limit
        async with self._first:
            if self._failure:
                raise self._failure
            if not self._has_passed:
                room = min(self._reply_tokens, limit // 4)
                try:
                    prompt = _within(await render(model.prompter), limit, room)
                except PromptTooLong as error:
                    self._failure = error
                    raise
                self._has_passed = True
                return prompt
        return _within(await render(model.prompter), limit, 0)


def _within(prompt: Prompt, limit: int, room: int) -> Prompt:
    if (count := len(prompt.tokens)) + room >= limit:
        message = f"The prompt is too long: {count} tokens, where the limit is {limit}."
        raise PromptTooLong(message, count, limit)
    return prompt
