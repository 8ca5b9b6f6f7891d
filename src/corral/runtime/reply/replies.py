"""Writes a request's `n` replies at once, and again where that can mend a failure."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeAlias

from corral.core.errors import PromptTooLong
from corral.core.types.events import Accepted, Chunk, Emit, Event
from corral.core.types.request import Chat
from corral.core.util.tasks import run_all
from corral.runtime.reply.output import Output
from corral.runtime.reply.rendering import leaving_room, trimmed, turn_starts
from corral.runtime.request.prepare import Job
from corral.runtime.workers.lease import retrying_crashes
from corral.runtime.workers.pool import Pool

WriteReply: TypeAlias = Callable[[Job, Output], Awaitable[None]]


async def write_replies(pool: Pool, job: Job, emit: Emit, write: WriteReply) -> None:
    """A chat that is too long loses its oldest turns, if it may."""
    emit, chat = _without_output(emit) if job.only_reads else emit, job.request.prompt
    if not isinstance(chat, Chat) or len(turn_starts(chat.messages)) == 1:
        await _write_all(job, emit, write)
        return
    try:
        await _write_all(leaving_room(job) if chat.trim else job, emit, write)
    except PromptTooLong as error:
        if not chat.trim:
            message = f"{error} The setting truncate would drop a chat's oldest turns instead."
            raise PromptTooLong(message, error.tokens, error.limit) from None
        await _write_all(await trimmed(pool, job, chat, error.limit), emit, write)


async def _write_all(job: Job, emit: Emit, write: WriteReply) -> None:
    is_accepted = False

    def accepting_once(event: Event) -> None:
        nonlocal is_accepted
        if not (is_accepted and isinstance(event, Accepted)):
            is_accepted |= isinstance(event, Accepted)
            emit(event)

    async def write_one(index: int) -> None:
        output = Output(job, index, accepting_once)
        await retrying_crashes(
            lambda: write(job, output), lambda: not (output.had_slot or output.calls)
        )

    await run_all([write_one(index) for index in range(job.request.n)])


def _without_output(emit: Emit) -> Emit:
    def filtered(event: Event) -> None:
        if not isinstance(event, Chunk) or event.prompt_tokens:
            emit(event)
        elif event.usage:
            usage = replace(event.usage, completion_tokens=0)
            emit(
                Chunk(index=event.index, finish_reason="length", usage=usage, timings=event.timings)
            )

    return filtered
