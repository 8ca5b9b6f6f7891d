"""A request's prompt with no reply: to count or show it, and to trim a chat until it fits."""

from __future__ import annotations

from dataclasses import replace

from corral.core.errors import PromptTooLong
from corral.core.request import Chat
from corral.engine.client.prompts import Prompt
from corral.runtime.reply.slot_lease import SlotLease
from corral.runtime.request.prepare import Job
from corral.runtime.workers.pool import Pool

# What a trimmed conversation leaves free for a reply that names no cap.
_ROOM_AFTER_TRIM = 512


async def first_prompt(pool: Pool, job: Job) -> Prompt:
    prompt = job.request.prompt
    async with SlotLease(pool, job) as lease:
        if not isinstance(prompt, Chat):
            return await lease.ask(lambda prompter: prompter.completion(prompt))
        await lease.abilities()
        return await lease.ask(lambda prompter: prompter.turn(prompt))


async def trimmed(pool: Pool, job: Job, chat: Chat, limit: int) -> Job:
    """With as few of the oldest exchanges left out as will do. System messages stay."""

    def starting_at(start: int) -> Job:
        kept = (m for at, m in enumerate(chat.messages) if at >= start or m.role == "system")
        prompt = replace(chat, messages=tuple(kept))
        return replace(job, request=replace(job.request, prompt=prompt))

    room = min(job.request.sampling.max_tokens or _ROOM_AFTER_TRIM, limit // 4)
    starts = [at for at, message in enumerate(chat.messages) if message.role == "user"] or [0]
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        try:
            prompt = await first_prompt(pool, starting_at(starts[middle]))
            fits = len(prompt.tokens) + room <= limit
        except PromptTooLong:
            fits = False
        low, high = (low, middle) if fits else (middle + 1, high)
    return starting_at(starts[low])
