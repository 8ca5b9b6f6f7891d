"""The path of every reply: lease a slot, write in steps, check the outcome, and finish."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace

from corral.core.errors import InvalidReply, PromptTooLong
from corral.core.events import Accepted, Chunk, Emit, Event, FinishReason
from corral.core.request import Chat
from corral.core.tasks import run_all
from corral.runtime.reply.chat_turn import ChatTurn
from corral.runtime.reply.length_check import LengthCheck
from corral.runtime.reply.line_limits import LineLimits
from corral.runtime.reply.output import Output
from corral.runtime.reply.rendering import trimmed, turn_starts
from corral.runtime.reply.slot_lease import SlotLease
from corral.runtime.reply.steps import OutOfTokens, Steps
from corral.runtime.request.prepare import Job
from corral.runtime.workers.pool import Pool


async def generate(pool: Pool, job: Job, emit: Emit) -> None:
    """A cap of 0 tokens reads the prompt and writes nothing."""
    if job.request.sampling.max_tokens == 0 or job.request.scored_from:
        sampling = job.request.sampling.model_copy(update={"max_tokens": 1})
        job = replace(job, request=replace(job.request, sampling=sampling), only_reads=True)
        emit = _without_output(emit)
    chat = job.request.prompt if isinstance(job.request.prompt, Chat) else None
    has_old_turns = bool(chat and len(turn_starts(chat.messages)) > 1)
    try:
        await _write_all(pool, job, emit, can_trim=has_old_turns and bool(chat and chat.trim))
    except PromptTooLong as error:
        if not (chat and has_old_turns):
            raise
        if not chat.trim:
            message = f"{error} The setting truncate would drop a chat's oldest turns instead."
            raise PromptTooLong(message, error.tokens, error.limit) from None
        await _write_all(pool, await trimmed(pool, job, chat, error.limit), emit)


async def _write_all(pool: Pool, job: Job, emit: Emit, *, can_trim: bool = False) -> None:
    accepted, length = False, LengthCheck(job, can_trim=can_trim)

    def accept(prompt_tokens: int) -> None:
        nonlocal accepted
        if not accepted:
            accepted = True
            emit(Accepted(prompt_tokens))

    indexes = range(job.request.n)
    await run_all([_write_one(pool, job, index, length, accept, emit) for index in indexes])


async def _write_one(
    pool: Pool, job: Job, index: int, length: LengthCheck, accept: Callable[[int], None], emit: Emit
) -> None:
    prompt, binding = job.request.prompt, job.binding
    lines = (
        LineLimits()
        if isinstance(prompt, Chat)
        else LineLimits(prompt.min_indent, prompt.max_seconds)
    )
    output = Output(index, job.request.sampling.stop or (), lines, emit)
    reason: FinishReason
    async with SlotLease(pool, job, index, length, emit) as lease:
        steps = Steps(job, lease, output, index, accept)
        try:
            if isinstance(prompt, Chat):
                await ChatTurn(steps, prompt).write()
            else:
                await steps.answer(lambda prompter: prompter.completion(prompt), binding)
            reason = "tool_calls" if output.calls else "length" if output.is_cut else "stop"
        except OutOfTokens:
            reason = "length"
    # The engine's grammars can fail open, so the outcome is checked too.
    if binding and reason == "stop":
        text = output.text.partition(output.stop)[0] if output.stop else output.text
        if fault := await asyncio.to_thread(binding.check, text):
            cause = f"The stop string {output.stop!r} cut" if output.stop else "The engine broke"
            raise InvalidReply(f"{cause} the constrained reply: {fault}", text)
    output.finish(reason, lease.load_seconds, lease.queue_seconds)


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
