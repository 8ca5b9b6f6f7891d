"""Tells the engine which slots may draft, and what a draft costs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from corral.core.errors import CorralError
from corral.engine.client.generation import Generation
from corral.engine.client.worker import Worker
from corral.planner import defaults

_POLL_SECONDS = 0.05
# As on a CPU, where a step has the least time to spare.
_USUAL_STEP_TOKENS = 5
# A recurrent model's state is copied before each draft. After a wrong one it is put back, and the
# right tokens are read again.
_REPLAY_STEPS = 1.4


class Drafts:
    """Under a plan that `drafts_alone`, a slot drafts only while no other is at work.

    Beside a draft head, the engine takes a wrong draft back from a recurrent model by way of states
    that it kept. It loses those if two other slots share the batch, and then writes wrong text.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._wanted: dict[int, bool] = {}
        self._calls = 0
        # The engine goes on with a call that was cut short, until it notices.
        self._cut = self._cut_and_gone = 0
        self._watching: asyncio.Task[None] | None = None

    def want(self, slots: dict[int, bool], step_tokens: int | None) -> None:
        """Whether each slot that is writing could do with drafts. They pay only while a step has
        time to spare, which more replies use up. `step_tokens` are read in the time of one."""
        has_time, worker = len(slots) <= (step_tokens or 1), self._worker
        self._wanted = {slot: takes and has_time for slot, takes in slots.items()}
        if (board := worker.process.board) and not worker.launch.has_draft_cache:
            is_recurrent = bool(worker.plan.state_size.fixed_bytes)
            price = defaults.SHORTEST_DRAFT / max(step_tokens or 0, _USUAL_STEP_TOKENS)
            board.draft_price = price + _REPLAY_STEPS * is_recurrent
        self._switch()

    @contextlib.contextmanager
    def call(self, state: Generation | None = None) -> Iterator[None]:
        """Around all that has the engine read or write in a slot."""
        self._calls += 1
        self._switch()
        try:
            yield
        finally:
            self._calls -= 1
            self._cut += not state or state.may_overrun
            self._switch()

    def _switch(self) -> None:
        plan, process = self._worker.plan, self._worker.process
        if not plan.drafts_alone:
            for slot, is_wanted in self._wanted.items():
                process.allow_drafts(slot, is_wanted)
            return
        is_alone = self._calls == 1 and self._cut == self._cut_and_gone
        for slot in range(plan.slots):
            process.allow_drafts(slot, is_alone and self._wanted.get(slot, False))
        if self._calls == 1 and not is_alone and not self._watching:
            self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        try:
            while self._calls == 1 and (cut := self._cut) != self._cut_and_gone:
                slots = await self._worker.call("/slots")
                if sum(slot["is_processing"] for slot in slots) <= 1:
                    self._cut_and_gone = cut
                    self._switch()
                else:
                    await asyncio.sleep(_POLL_SECONDS)
        except CorralError:
            pass  # The worker has gone, and its requests say so.
        finally:
            self._watching = None
