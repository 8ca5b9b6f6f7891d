"""A reply's hold on a worker and one of its slots. It moves when the reply outgrows them."""

from __future__ import annotations

import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self, TypeVar

from corral.core.errors import EngineError, PromptTooLong
from corral.core.events import Token
from corral.engine.client import logprobs
from corral.engine.client.generation import Controls, Generation, Listener, Target, generate
from corral.engine.client.prompts import Prompt, Prompter
from corral.engine.client.template import Abilities
from corral.engine.client.worker import Worker
from corral.planner.plan import Needs
from corral.runtime.cache.prefixes import State, pack
from corral.runtime.cache.slots import Slot, Ticket
from corral.runtime.request.prepare import Job
from corral.runtime.workers.loaded_model import LoadedModel
from corral.runtime.workers.pool import Pool

T = TypeVar("T")

# The question itself may be what kills a worker.
_TRIES = 3
# For the order of the queue: a written token counts as this many read ones, in a reply this long.
_WRITING_COST = 4
_USUAL_REPLY = 512


class SlotLease:
    def __init__(self, pool: Pool, job: Job, index: int = 0) -> None:
        self._pool = pool
        self._job = job
        request = job.request
        # Drafts change the shape of a batch, and with it the rounding.
        self._needs = Needs(logprobs=request.logprobs is not None or request.repeatable)
        self._index = index
        self._held = AsyncExitStack()
        self._loaded: LoadedModel | None = None
        self._slot: Slot | None = None
        self._ticket: Ticket | None = None
        self.read_tokens = 0
        self.load_seconds = self.queue_seconds = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._leave()

    @property
    def target(self) -> Target:
        assert self._loaded
        assert self._slot
        return Target(self._loaded.worker, self._slot.number, self._job.scales)

    @property
    def can_grow(self) -> bool:
        plan = self.target.worker.plan
        return plan.context < plan.context_limit

    async def worker(self) -> Worker:
        if not self._loaded:
            started = time.perf_counter()
            worker_lease = self._pool.lease(self._job.spec, self._needs)
            self._loaded = await self._held.enter_async_context(worker_lease)
            self.load_seconds += time.perf_counter() - started
            biased = self._job.request.sampling.logit_bias or {}
            self._loaded.worker.vocabulary.check(list(biased), "logit_bias")
        return self._loaded.worker

    async def ask(self, question: Callable[[Prompter], Awaitable[T]]) -> T:
        """Put a question that takes no slot to the worker or, if it dies, to the next one."""
        tries = _TRIES
        while True:
            worker, tries = await self.worker(), tries - 1
            assert self._loaded
            try:
                return await question(self._loaded.prompter)
            except EngineError:
                if worker.process.alive or not tries:
                    raise
                await self._leave()

    async def abilities(self) -> Abilities:
        await self.ask(lambda prompter: prompter.template.abilities())
        assert self._loaded
        return await self._loaded.abilities(self._job.spec)

    async def settle(
        self,
        render: Callable[[Prompter], Awaitable[Prompt]],
        room: int,
        on_fit: Callable[[Prompt], None],
    ) -> Prompt:
        """Sit down on a worker that has space for the prompt and, if it can, `room` more tokens."""
        while True:
            prompt = await self.ask(render)
            assert self._loaded
            worker, count = self._loaded.worker, len(prompt.tokens)
            if count >= (limit := worker.plan.context_limit):
                message = f"The prompt is too long: {count} tokens, where the limit is {limit}."
                raise PromptTooLong(message, count, limit)
            self._needs = replace(self._needs, context=count + room)
            if worker.plan.covers(self._needs):
                on_fit(prompt)
                if not self._slot:
                    started = time.perf_counter()
                    await self._take_slot(self._loaded, prompt)
                    self.queue_seconds += time.perf_counter() - started
                # A worker that died during the wait takes only its running requests with it.
                if worker.process.alive:
                    return prompt
            await self._leave()

    async def run(
        self, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
    ) -> None:
        assert self._loaded
        assert self._slot
        assert self._ticket
        prefiller, slot, ticket = self._loaded.prefiller, self._slot, self._ticket
        ticket.prompt = replace(ticket.prompt, tokens=pack(prompt.tokens))
        if not self._is_private:
            self.read_tokens += await prefiller.approach(self.target, slot, ticket, prompt)
        controls = replace(controls, reuse=slot.state.scope == ticket.prompt.scope)
        prefiller.begin(slot, ticket.prompt)
        try:
            await generate(self.target, prompt, controls, state, listener)
        finally:
            self.read_tokens += prefiller.end(slot, state)
        self.target.worker.has_served = True

    async def score(self, prompt: Prompt, alternatives: int) -> AsyncIterator[Token]:
        """The prompt's own tokens. This reads all but the last of them, from the start."""
        assert self._slot
        assert self._ticket
        self._slot.forget()
        async for token in logprobs.score(self.target, [], prompt.tokens, alternatives):
            yield token
        self.read_tokens += len(prompt.tokens) - 1
        self._slot.state = State(self._ticket.prompt.scope, pack(prompt.tokens[:-1]), ())

    @property
    def _is_private(self) -> bool:
        return self._job.request.repeatable or not self._job.request.cache

    async def _take_slot(self, loaded: LoadedModel, prompt: Prompt) -> None:
        request = self._job.request
        # A scope of its own keeps a request from taking any state, and from leaving any to others.
        scope = (
            secrets.token_hex(8) if self._is_private else loaded.snapshots.scope(self._job.scales)
        )
        writing = _WRITING_COST * min(request.sampling.max_tokens or _USUAL_REPLY, _USUAL_REPLY)
        work = len(prompt.tokens) + writing * (self._index + 1)
        self._ticket = Ticket.issue(
            State(scope, pack(prompt.tokens)), work, alone=request.repeatable
        )
        self._slot = slot = await loaded.slots.take(self._ticket)
        self._held.callback(loaded.slots.release, slot)
        if self._is_private:
            self._held.callback(slot.forget)
        if (
            self._is_private or request.prompt_logprobs is not None
        ) and loaded.snapshots.is_worth_saving(slot):
            await loaded.snapshots.save(slot)

    async def _leave(self) -> None:
        self._loaded = self._slot = None
        await self._held.aclose()
