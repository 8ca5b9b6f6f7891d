"""A reply's hold on a worker, one of its slots, and tokens of its KV cache for the next step."""

from __future__ import annotations

import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Self, TypeAlias, TypeVar

from corral.core import notices
from corral.core.errors import EngineError, Unavailable
from corral.core.events import Emit, Prefilled, Token
from corral.engine.chat.template import Abilities
from corral.engine.client import logprobs
from corral.engine.client.generation import Controls, Generation, Listener
from corral.engine.client.prompts import Prompt, Prompter
from corral.engine.client.worker import Worker
from corral.runtime.cache.kept_state import KeptState
from corral.runtime.cache.prefixes import State, pack
from corral.runtime.cache.scheduler import Ticket, due_after
from corral.runtime.cache.scoring import Scoring
from corral.runtime.cache.slots import Slot
from corral.runtime.reply.length_check import LengthCheck
from corral.runtime.request.prepare import Job
from corral.runtime.workers.loaded_model import LoadedModel
from corral.runtime.workers.pool import Pool

T = TypeVar("T")
Render: TypeAlias = Callable[[Prompter], Awaitable[Prompt]]

# The question itself may be what kills a worker.
_TRIES = 3
# For the order of the queue: a written token counts as this many read ones, in a reply this long.
_WRITING_COST = 4
_USUAL_REPLY = 512


@dataclass(frozen=True, slots=True)
class ReplyRoom:
    """Tokens for a step to write in. It waits for `least`, if the model can have that many."""

    least: int
    most: int
    pausable: bool


class SlotLease:
    def __init__(
        self,
        pool: Pool,
        job: Job,
        index: int = 0,
        length: LengthCheck | None = None,
        emit: Emit | None = None,
    ) -> None:
        self._length = length or LengthCheck(job)
        self._emit = emit if job.request.progress else None
        self._pool = pool
        self._job = job
        self._index = index
        self._context = 0
        self._held = AsyncExitStack()
        self._loaded: LoadedModel | None = None
        self._slot: Slot | None = None
        self._ticket: Ticket | None = None
        self._is_private = job.request.repeatable or not (
            job.request.cache and job.spec.caller.cache
        )
        self._runs_alone = job.request.repeatable
        self._kept: KeptState | None = None
        # A scope of its own keeps a request from taking any state, and from leaving any to others.
        self._own_scope = secrets.token_hex(8) if self._is_private else ""
        self.read_tokens = 0
        self.load_seconds = self.queue_seconds = 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._kept:
            self._kept.close()
        await self._leave()

    @property
    def space(self) -> int:
        """How many tokens the step may write."""
        _, _, ticket = self._holding
        return ticket.granted - len(ticket.prompt)

    @property
    def is_pausable(self) -> bool:
        return self._holding[2].pausable

    def must_pause(self, written: int) -> bool:
        """A repeatable reply pauses only where its steps end, which they do in any case."""
        loaded, _, ticket = self._holding
        return loaded.scheduler.must_pause(ticket, written) and not self._job.request.repeatable

    def run_to_end(self) -> None:
        """Called at each token of a step that cannot be resumed."""
        loaded, _, ticket = self._holding
        loaded.scheduler.run_to_end(ticket)
        if ticket.alone and notices.are_collected() and loaded.scheduler.is_in_the_way(ticket):
            _lose_repeatability("a reply under a constraint or with tools cannot pause for others")
            self._runs_alone = False
            loaded.scheduler.stop_running_alone(ticket)

    async def worker(self) -> Worker:
        return (await self._model()).worker

    async def abilities(self) -> Abilities:
        await self.ask(lambda prompter: prompter.template.abilities())
        return await (await self._model()).abilities(self._job.spec)

    async def ask(self, question: Callable[[Prompter], Awaitable[T]]) -> T:
        """Put a question that takes no slot to the worker or, if it dies, to the next one."""
        tries = _TRIES
        while True:
            loaded, tries = await self._model(), tries - 1
            try:
                return await question(loaded.prompter)
            except EngineError:
                if loaded.worker.process.alive or not tries:
                    raise
                await self._leave()

    async def fitting(self, render: Render) -> Prompt:
        """The prompt, if some context can hold it."""
        limit = (await self.worker()).plan.context_limit
        return await self._length.fitting(lambda: self.ask(render), limit)

    async def reserve(
        self, render: Render, room: ReplyRoom, on_fit: Callable[[Prompt], None]
    ) -> Prompt:
        """Lease a worker whose context fits the prompt, and take a slot and tokens there."""
        while True:
            prompt, loaded = await self.fitting(render), await self._model()
            self._context = len(prompt.tokens) + room.least
            if loaded.worker.plan.covers(self._context) and not loaded.scheduler.evacuating:
                loaded.needs.note_context(self._context)
                on_fit(prompt)
                # A worker that died during the wait takes only its running requests with it.
                if await self._take_slot(loaded, prompt, room) and loaded.worker.process.alive:
                    return prompt
            await self._keep_state()
            await self._leave()

    async def run(
        self, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
    ) -> None:
        loaded, slot, ticket = self._holding
        prefiller = loaded.cache.prefiller
        slot.on_progress, self._emit = self._reporter(len(prompt.tokens)), None
        try:
            if self._kept:
                await prefiller.vacate(slot, ticket)
                is_back = await self._kept.restore(slot, loaded.cache.snapshots)
                self._kept = None
                if ticket.alone and not is_back:
                    _lose_repeatability("its state was lost while it paused for others")
            self.read_tokens += await prefiller.prepare(
                slot, ticket, prompt, reuse=not self._is_private
            )
            await prefiller.generate(slot, ticket, prompt, controls, state, listener)
        finally:
            slot.on_progress = None
            self.read_tokens += state.read_tokens - state.cached_tokens
        loaded.worker.has_served = True

    async def score_prompt(self, prompt: Prompt, alternatives: int) -> list[Token]:
        loaded, slot, ticket = self._holding
        start = self._job.request.scored_from
        scoring = Scoring(ticket, prompt.tokens, start, max(alternatives, 1))
        await loaded.cache.scorer.score(slot, scoring, reuse=not self._is_private)
        self.read_tokens += scoring.read_tokens
        return await logprobs.tokens_from(loaded.worker, scoring.rows, alternatives)

    async def score_last(self, tokens: list[int], alternatives: int) -> list[Token]:
        loaded, slot, ticket = self._holding
        rows = await slot.score(ticket.prompt.scope, tokens, len(tokens) - 1, max(alternatives, 1))
        return await logprobs.tokens_from(loaded.worker, rows, alternatives)

    async def held_tokens(self) -> list[int]:
        return await self._holding[1].held_tokens()

    def _reporter(self, total: int) -> Callable[[Generation], None] | None:
        """The engine counts each step of a prefill by itself, and the caller wants the whole."""
        if not (emit := self._emit):
            return None
        started = time.perf_counter()
        last: Prefilled | None = None

        def report(step: Generation) -> None:
            nonlocal last
            if not last or step.read_tokens > last.done:
                cached, seconds = (
                    last.cached if last else step.cached_tokens,
                    time.perf_counter() - started,
                )
                emit(last := Prefilled(self._index, total, cached, step.read_tokens, seconds))

        return report

    @property
    def _is_seeded(self) -> bool:
        """One token after a scored prompt is not worth reading that again."""
        request = self._job.request
        only_scores = request.prompt_logprobs is not None and request.sampling.max_tokens == 1
        return request.sampling.seed is not None and request.n == 1 and not only_scores

    @property
    def _holding(self) -> tuple[LoadedModel, Slot, Ticket]:
        assert self._loaded
        assert self._slot
        assert self._ticket
        return self._loaded, self._slot, self._ticket

    async def _model(self) -> LoadedModel:
        if not self._loaded:
            started = time.perf_counter()
            lease = self._pool.lease(self._job.spec, self._context)
            self._loaded = await self._held.enter_async_context(lease)
            self.load_seconds += time.perf_counter() - started
            biased = self._job.request.sampling.logit_bias or {}
            ids = [token for token in biased if isinstance(token, int)]
            self._loaded.worker.vocabulary.check(ids, "logit_bias")
        return self._loaded

    async def _take_slot(self, loaded: LoadedModel, prompt: Prompt, room: ReplyRoom) -> bool:
        """False if the worker is being replaced."""
        earlier, count, context = self._ticket, len(prompt.tokens), loaded.worker.plan.context
        caller = self._job.spec.caller
        scope = self._own_scope or loaded.cache.snapshots.scope(self._job.scales, caller.partition)
        writing = _WRITING_COST * min(room.most, _USUAL_REPLY) * (self._index + 1)
        due = due_after(writing + (0 if earlier else count))
        if earlier and earlier.pause_for:
            # The other has the next slot by promise, or else must be first in the queue.
            due = (
                earlier.due
                if earlier.pause_for.is_promised
                else max(due, earlier.pause_for.due + 1)
            )
        self._ticket = ticket = Ticket(
            State(scope, pack(prompt.tokens)),
            least=min(count + room.least, context),
            most=min(count + room.most, context),
            due=due,
            pausable=room.pausable,
            may_call_tools=bool(self._job.tools),
            alone=self._runs_alone,
            seeded=self._is_seeded,
            resumed=bool(earlier and earlier.granted),
            caller=caller.id,
            has_peers=caller.has_peers,
        )
        if self._slot and loaded.scheduler.renew(self._slot, ticket):
            # A sliding window's cells come back in other places, so they always go and come back.
            if ticket.alone and loaded.worker.plan.state_size.window:
                await self._keep_state()
            return True
        await self._keep_state()
        self._give_back_slot()
        started = time.perf_counter()
        self._slot = await loaded.scheduler.take(ticket)
        self.queue_seconds += time.perf_counter() - started
        if self._slot:
            self._slot.scales = self._job.scales
        return self._slot is not None

    async def _keep_state(self) -> None:
        """No cache keeps a private request's slot while it pauses."""
        if self._is_private and self._loaded and self._slot and not self._kept:
            self._kept = KeptState(self._loaded.worker, self._loaded.cache.snapshots)
            await self._kept.save(self._slot)

    def _give_back_slot(self) -> None:
        if self._loaded and (slot := self._slot):
            self._slot = None
            self._loaded.needs.note_context(slot.length)
            self._loaded.scheduler.release(slot)

    async def _leave(self) -> None:
        self._give_back_slot()
        self._loaded = None
        await self._held.aclose()


def _lose_repeatability(cause: str) -> None:
    message = f"This reply may not repeat: {cause}."
    if not (lenient := notices.lenient()):
        raise Unavailable(f"{message} Try again when the model is idle.")
    lenient.add("load", message)
