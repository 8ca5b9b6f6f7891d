"""Queues a reply's steps for a slot, and keeps that slot from one step to the next."""

from __future__ import annotations

import secrets
import time

from corral.engine.client.prompts import Prompt
from corral.runtime.cache.kept_state import KeptState
from corral.runtime.cache.prefixes import State, pack
from corral.runtime.cache.scheduler import Ticket, due_after
from corral.runtime.cache.slots import Slot
from corral.runtime.reply.held_slot import HeldSlot, lose_repeatability
from corral.runtime.reply.output import Output
from corral.runtime.reply.step import ReplyRoom
from corral.runtime.request.prepare import Job
from corral.runtime.workers.loaded_model import LoadedModel

# For the order of the queue: a written token counts as this many read ones, in a reply this long.
_WRITING_COST = 4
_USUAL_REPLY = 512


class SlotHolder:
    def __init__(self, job: Job, output: Output) -> None:
        self._job, self._output = job, output
        self._held: HeldSlot | None = None
        self._ticket: Ticket | None = None
        self._kept: KeptState | None = None
        # A scope of its own keeps a request from taking any state, and from leaving any to others.
        self._private_scope = secrets.token_hex(8) if job.is_private else ""

    async def take(self, model: LoadedModel, prompt: Prompt, room: ReplyRoom) -> HeldSlot | None:
        """A slot, with tokens of the KV cache for the step. None if it takes another worker,
        because this one is too small, is being replaced or has died."""
        if self._held:
            await self._held.drop_overrun(prompt)
        context = len(prompt.tokens) + room.least
        if model.worker.plan.covers(context) and not model.scheduler.evacuating:
            model.needs.note_context(context)
            self._output.accept(prompt)
            self._ticket = ticket = self._next_ticket(model, prompt, room)
            if slot := await self._wait_for(model, ticket):
                slot.scales = self._job.scales
                self._held = HeldSlot(self._job, self._output, model, slot, ticket)
                # A worker that died during the wait takes only its running requests with it.
                if model.worker.process.alive:
                    self._output.had_slot = True
                    await self._restore_state(self._held)
                    return self._held
        await self._keep_state()
        self._release()
        return None

    async def aclose(self) -> None:
        if self._kept:
            self._kept.close()
        self._release()

    async def _wait_for(self, model: LoadedModel, ticket: Ticket) -> Slot | None:
        if self._held and model.scheduler.renew(self._held.slot, ticket):
            # A sliding window's entries come back in other places, so they always go and come back.
            if ticket.alone and model.worker.plan.state_size.window:
                await self._keep_state()
            return self._held.slot
        await self._keep_state()
        self._release()
        started = time.perf_counter()
        slot = await model.scheduler.take(ticket)
        self._output.queue_seconds += time.perf_counter() - started
        return slot

    def _next_ticket(self, model: LoadedModel, prompt: Prompt, room: ReplyRoom) -> Ticket:
        job, earlier = self._job, self._ticket
        request, caller, tokens = job.request, job.spec.caller, prompt.tokens
        scope = self._private_scope or model.cache.snapshots.scope(job.scales, caller.partition)
        writing = _WRITING_COST * min(room.most, _USUAL_REPLY) * (self._output.index + 1)
        due = due_after(writing + (0 if earlier else len(tokens)))
        if earlier and (other := earlier.pause_for):
            # The other has the next slot by promise, or else must be first in the queue.
            due = earlier.due if other.is_promised else max(due, other.due + 1)
        # One token after a scored prompt is not worth reading that again.
        only_scores = request.prompt_logprobs is not None and request.sampling.max_tokens == 1
        return Ticket(
            State(scope, pack(tokens)),
            least=min(len(tokens) + room.least, model.worker.plan.context),
            most=min(len(tokens) + room.most, model.worker.plan.context),
            due=due,
            pausable=room.pausable,
            may_call_tools=bool(job.tools),
            alone=earlier.alone if earlier else request.repeatable,
            seeded=request.sampling.seed is not None and request.n == 1 and not only_scores,
            resumed=bool(earlier and earlier.granted),
            caller=caller.id,
            has_peers=caller.has_peers,
        )

    async def _keep_state(self) -> None:
        """No cache keeps a private request's slot while it pauses."""
        if self._job.is_private and self._output.has_begun and self._held and not self._kept:
            self._kept = KeptState(self._held.model.worker, self._held.model.cache.snapshots)
            await self._kept.save(self._held.slot)

    async def _restore_state(self, held: HeldSlot) -> None:
        if self._kept:
            await held.model.cache.prefiller.vacate(held.slot, held.ticket)
            is_back = await self._kept.restore(held.slot, held.model.cache.snapshots)
            self._kept = None
            if held.ticket.alone and not is_back:
                lose_repeatability("its state was lost while it paused for others")

    def _release(self) -> None:
        if held := self._held:
            self._held = held.slot.on_progress = None
            held.model.needs.note_context(held.slot.length)
            held.model.scheduler.release(held.slot)
