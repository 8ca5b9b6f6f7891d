"""Writes a job's replies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from corral.core.errors import InvalidReply
from corral.core.events import Accepted, Emit, FinishReason
from corral.core.request import Chat
from corral.core.tasks import run_all
from corral.engine.prompts import Prompt
from corral.runtime.draft import Draft
from corral.runtime.job import Job
from corral.runtime.legs import Legs, OutOfTokens
from corral.runtime.pool import Pool
from corral.runtime.seat import Seat
from corral.runtime.turn import Turn, as_shown


async def write(pool: Pool, job: Job, emit: Emit) -> None:
    accepted = False

    def accept(prompt_tokens: int) -> None:
        nonlocal accepted
        if not accepted:
            accepted = True
            emit(Accepted(prompt_tokens))

    await run_all([_write_one(pool, job, index, accept, emit) for index in range(job.request.n)])


async def first_prompt(pool: Pool, job: Job) -> Prompt:
    prompt = job.request.prompt
    async with Seat(pool, job) as seat:
        if not isinstance(prompt, Chat):
            return await seat.ask(lambda prompter: prompter.completion(prompt))
        abilities = await seat.ask(lambda prompter: prompter.template.abilities())
        return await seat.ask(lambda prompter: prompter.turn(as_shown(prompt, job, abilities)))


async def _write_one(
    pool: Pool, job: Job, index: int, accept: Callable[[int], None], emit: Emit
) -> None:
    prompt, binding = job.request.prompt, job.binding
    draft = Draft(index, job.request.sampling.stop or (), emit)
    reason: FinishReason
    async with Seat(pool, job, index) as seat:
        legs = Legs(job, seat, draft, index, accept)
        try:
            if isinstance(prompt, Chat):
                await Turn(legs, prompt).write()
            else:
                await legs.answer(lambda prompter: prompter.completion(prompt, draft.text), binding)
            reason = "tool_calls" if draft.calls else "stop"
        except OutOfTokens:
            reason = "length"
    # The engine's grammars can fail open, so the outcome is checked too.
    if binding and reason == "stop":
        text = draft.text.partition(draft.stop)[0] if draft.stop else draft.text
        if fault := await asyncio.to_thread(binding.check, text):
            cause = f"The stop string {draft.stop!r} cut" if draft.stop else "The engine broke"
            raise InvalidReply(f"{cause} the constrained reply: {fault}", text)
    draft.finish(reason, seat.load_seconds, seat.queue_seconds)
