"""A reply's hold on a worker and one of its slots. It moves when the reply outgrows them."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self, TypeVar

from corral.core.errors import EngineError, PromptTooLong
from corral.engine.generation import Controls, Generation, Listener, Place, generate
from corral.engine.prompts import Prompt, Prompter
from corral.engine.worker import Worker
from corral.planner.plan import Needs
from corral.runtime.job import Job
from corral.runtime.pool import Pool
from corral.runtime.resident import Resident
from corral.runtime.slots import Slot

T = TypeVar("T")

# The question itself may be what kills a worker.
_TRIES = 3


class Seat:
    def __init__(self, pool: Pool, job: Job) -> None:
        self._pool = pool
        self._job = job
        self._needs = Needs(logprobs=job.request.logprobs is not None)
        self._held = AsyncExitStack()
        self._resident: Resident | None = None
        self._slot: Slot | None = None
        self._reuse = job.request.cache
        self.load_seconds = self.queue_seconds = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._leave()

    @property
    def place(self) -> Place:
        assert self._resident
        assert self._slot
        return Place(self._resident.worker, self._slot.number, self._job.scales)

    @property
    def can_grow(self) -> bool:
        plan = self.place.worker.plan
        return plan.context < plan.context_limit

    async def worker(self) -> Worker:
        if not self._resident:
            started = time.perf_counter()
            lease = self._pool.lease(self._job.spec, self._needs)
            self._resident = await self._held.enter_async_context(lease)
            self.load_seconds += time.perf_counter() - started
            biased = self._job.request.sampling.logit_bias or {}
            self._resident.worker.vocabulary.check(list(biased), "logit_bias")
        return self._resident.worker

    async def ask(self, question: Callable[[Prompter], Awaitable[T]]) -> T:
        """Put a question that takes no slot to the worker or, if it dies, to the next one."""
        tries = _TRIES
        while True:
            worker, tries = await self.worker(), tries - 1
            assert self._resident
            try:
                return await question(self._resident.prompter)
            except EngineError:
                if worker.process.alive or not tries:
                    raise
                await self._leave()

    async def settle(
        self,
        render: Callable[[Prompter], Awaitable[Prompt]],
        room: int,
        on_fit: Callable[[Prompt], None],
    ) -> Prompt:
        """Sit down on a worker that has space for the prompt and, if it can, `room` more tokens."""
        while True:
            prompt = await self.ask(render)
            assert self._resident
            worker, count = self._resident.worker, len(prompt.tokens)
            if count >= (limit := worker.plan.context_limit):
                message = f"The prompt is too long: {count} tokens, where the limit is {limit}."
                raise PromptTooLong(message, count, limit)
            self._needs = replace(self._needs, context=count + room)
            if worker.plan.covers(self._needs):
                on_fit(prompt)
                if not self._slot:
                    started = time.perf_counter()
                    take = self._resident.slots.take(prompt.tokens)
                    self._slot = await self._held.enter_async_context(take)
                    self.queue_seconds += time.perf_counter() - started
                # A worker that died during the wait takes only its running requests with it.
                if worker.process.alive:
                    return prompt
            await self._leave()

    async def run(
        self, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
    ) -> None:
        assert self._slot
        controls, self._reuse = replace(controls, reuse=self._reuse), True
        await generate(self.place, prompt, controls, state, listener)
        self.place.worker.has_served = True

    async def _leave(self) -> None:
        self._resident = self._slot = None
        await self._held.aclose()
