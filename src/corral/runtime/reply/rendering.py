"""A request's prompt with no reply: to count or show it, and to trim a chat until it fits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from corral.core.checks import notices
from corral.core.errors import PromptTooLong
from corral.core.types.messages import Message
from corral.core.types.request import Chat
from corral.engine.client.prompts import Prompt
from corral.runtime.request.length_check import LengthCheck
from corral.runtime.request.prepare import Job
from corral.runtime.workers.lease import retrying_crashes
from corral.runtime.workers.pool import Pool

# What a trimmed conversation leaves free for a reply that names no cap.
_ROOM_AFTER_TRIM = 512


async def first_prompt(pool: Pool, job: Job) -> Prompt:
    prompt = job.request.prompt

    async def render() -> Prompt:
        async with pool.lease(job.spec) as model:
            if not isinstance(prompt, Chat):
                return await model.prompter.completion(prompt)
            await model.abilities(job.spec)
            return await model.prompter.turn(prompt)

    return await retrying_crashes(render)


def leaving_room(job: Job) -> Job:
    """The job, for which a prompt is too long already if it leaves no room for the reply."""
    return replace(job, length=LengthCheck(_reply_tokens(job)))


def _reply_tokens(job: Job) -> int:
    return job.request.sampling.max_tokens or _ROOM_AFTER_TRIM


async def trimmed(pool: Pool, job: Job, chat: Chat, limit: int) -> Job:
    """Without the oldest turns. System messages stay, and so does the user's last message."""
    messages, starts = chat.messages, turn_starts(chat.messages)
    question = max((at for at, m in enumerate(messages) if m.role == "user"), default=None)

    def kept_from(start: int) -> tuple[Message, ...]:
        stays = (
            at >= start or at == question or m.role == "system" for at, m in enumerate(messages)
        )
        return tuple(message for message, kept in zip(messages, stays, strict=True) if kept)

    def starting_at(start: int) -> Job:
        prompt = replace(chat, messages=kept_from(start))
        return replace(job, request=replace(job.request, prompt=prompt))

    low, high = min(1, len(starts) - 1), len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        try:
            prompt = await first_prompt(pool, starting_at(starts[middle]))
            fits = len(prompt.tokens) + min(_reply_tokens(job), limit // 4) < limit
        except PromptTooLong:
            fits = False
        low, high = (low, middle) if fits else (middle + 1, high)
    before = [0, *accumulate(map(_size, messages))]
    start = starts[lasting_cut([before[-1] - before[at] for at in starts], low)]
    if dropped := len(messages) - len(kept_from(start)):
        notices.notify(
            "truncation",
            f"The chat's oldest {dropped} messages were left out, to fit {limit} tokens.",
        )
    return starting_at(start)


def turn_starts(messages: Sequence[Message]) -> list[int]:
    """Where a chat can be cut: at a user's message or, after the last, at an agent's next call."""
    users = [at for at, message in enumerate(messages) if message.role == "user"] or [0]
    later = range(users[-1] + 1, len(messages))
    return users + [at for at in later if messages[at].tool_calls][1:]


def lasting_cut(sizes: Sequence[int], first: int) -> int:
    """Where to cut, given how much each cut keeps and the `first` that fits.

    A new cut means reading the whole prompt again, so the next turns should come to the same one.
    Of those that keep at least half of what fits, this takes the one whose number has the most
    factors of two. That needs no memory of the chat, and holds across restarts and replicas.
    """
    near = (at for at in range(first, len(sizes)) if 2 * sizes[at] >= sizes[first])
    return max(near, key=lambda at: at & -at)


def _size(message: Message) -> int:
    return 1 + len(message.text) + sum(len(call.raw_arguments) for call in message.tool_calls)
