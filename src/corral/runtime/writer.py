"""Writes one reply."""

from __future__ import annotations

import time

from corral.core.errors import PromptTooLong
from corral.core.events import Accepted, Chunk, Emit, Timings, Usage
from corral.core.request import Chat, Request
from corral.engine.generation import Controls, Generation, generate
from corral.planner.plan import Needs
from corral.runtime.pool import Pool
from corral.runtime.spec import Spec
from corral.runtime.stops import StopMatcher


async def write(pool: Pool, spec: Spec, request: Request, emit: Emit) -> None:
    sampling = request.sampling.over(spec.settings)
    stops = StopMatcher(sampling.stop or ())
    marks = [time.perf_counter()]

    def listen(state: Generation) -> bool:
        if len(marks) == 3:
            marks.append(time.perf_counter())
        if text := stops.feed(state.text):
            emit(Chunk(text))
        return not stops.matched

    needs = Needs()
    while True:
        async with pool.lease(spec, needs) as resident:
            worker, source = resident.worker, request.prompt
            worker.vocabulary.check(list(sampling.logit_bias or ()), "logit_bias")
            if isinstance(source, Chat):
                prompt = await resident.prompter.chat(source)
            else:
                prompt = await resident.prompter.completion(source)
            count, limit = len(prompt.tokens), worker.plan.context_limit
            if count >= limit:
                raise PromptTooLong(
                    f"The prompt is too long: {count} tokens, where the limit is {limit}.",
                    count,
                    limit,
                )
            needs = Needs(count + (sampling.max_tokens or 512))
            if not worker.plan.covers(needs):
                continue
            emit(Accepted(count))
            marks.append(time.perf_counter())
            async with resident.slots.take(prompt.tokens) as slot:
                marks.append(time.perf_counter())
                state = Generation()
                room = min(sampling.max_tokens or limit, worker.plan.context - count)
                controls = Controls(sampling, room, request.cache)
                await generate(worker, slot.number, prompt, controls, state, listen)
            break
    marks += [time.perf_counter()] * 2
    emit(
        Chunk(
            stops.flush(),
            finish_reason="length" if state.ended == "limit" else "stop",
            stop=stops.matched,
            usage=Usage(count, state.generated_tokens, state.cached_tokens),
            timings=Timings(*(marks[i + 1] - marks[i] for i in range(4))),
        )
    )
