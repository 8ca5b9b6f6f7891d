"""Moves idle slots out of the KV cache: to make room, and to spare the busy ones."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from corral.planner.estimate import CONTEXT_STEP
from corral.planner.plan import Plan
from corral.runtime.cache.costs import Costs
from corral.runtime.cache.prefixes import State
from corral.runtime.cache.scheduler import Scheduler
from corral.runtime.cache.slots import Slot
from corral.runtime.cache.snapshots import Snapshots

# The part of its own time that a request may spend on moving idle slots out of its way.
_AFFORDABLE = 0.05
_USUAL_REPLY = 128


class Swapping:
    def __init__(
        self, plan: Plan, scheduler: Scheduler[Slot], snapshots: Snapshots, costs: Costs
    ) -> None:
        self._plan = plan
        self._scheduler = scheduler
        self._snapshots = snapshots
        self._costs = costs
        # Every step passes through here first, so an idle slot stays idle while this is held.
        self._turn = asyncio.Lock()

    async def make_room(self, slot: Slot, tokens: int = 0) -> None:
        """For all that is reserved, and for `tokens` in this slot.

        The engine would otherwise empty idle slots itself, with no save.
        """
        async with self._turn:
            holders = self._scheduler.holders
            taken = {held: max(held.kv_entries, ticket.granted) for held, ticket in holders.items()}
            taken[slot] = max(taken[slot], tokens)
            idle = self._occupied()
            excess = (
                sum(taken.values()) + sum(other.kv_entries for other in idle) - self._plan.tokens
            )
            chosen = []
            for other in idle:
                if excess > 0:
                    chosen.append(other)
                    excess -= other.kv_entries
            await self._swap_out(chosen)

    async def clear_way(self, unread: int, most_written: int) -> None:
        """Idle slots cost a CPU's attention time too. So move them out, where that is cheap."""
        costs = self._costs
        if self._plan.all_on_gpu or not costs.step_seconds:
            return
        async with self._turn:
            writing = costs.step_seconds * min(most_written, _USUAL_REPLY)
            budget, chosen = _AFFORDABLE * (costs.read_seconds(unread) + writing), []
            for other in self._occupied():
                seconds = costs.save_seconds(other.length)
                if self._snapshots.unsaved(other) < costs.few_tokens:
                    chosen.append(other)
                elif self._snapshots.can_keep(other.length) and seconds <= budget:
                    chosen.append(other)
                    budget -= seconds
            # The engine looks at this many KV entries in any case.
            if sum(other.kv_entries for other in chosen) > CONTEXT_STEP:
                await self._swap_out(chosen)

    async def clear_all(self, slot: Slot) -> None:
        """A prompt's place in the cache changes its rounding, so a repeatable one starts empty."""
        async with self._turn:
            await self._swap_out(self._occupied())
            await slot.erase()

    async def save_source(self, prompt: State, held: int) -> None:
        """Where slots cannot share, the way from one to another is through a snapshot."""
        snapshots = self._snapshots
        async with self._turn:
            source = max(self._occupied(), key=lambda s: s.contents.serves(prompt), default=None)
            if source and snapshots.unsaved(source):
                in_ram = (snapshot.state.serves(prompt) for snapshot in snapshots.ram.snapshots)
                gain = source.contents.serves(prompt) - max(held, source.saved, *in_ram)
                if self._costs.save_pays(gain, source.length):
                    await snapshots.save(source)

    async def save_idle(self, go_on: Callable[[], bool], *, closing: bool = False) -> None:
        """Until the worker closes, a state that is mostly saved already can wait."""
        snapshots = self._snapshots
        async with self._turn:
            for slot in self._occupied():
                if go_on() and slot in self._scheduler.idle and (gain := snapshots.unsaved(slot)):
                    urgency = 1 if closing else gain / slot.length
                    costs, size = self._costs, slot.length
                    if costs.restore_pays(gain, size) and (
                        costs.save_seconds(size) < urgency * costs.read_seconds(gain)
                    ):
                        await snapshots.save(slot, to_disk=closing)

    def _occupied(self) -> list[Slot]:
        """Idle slots that take KV entries, the least recently used first."""
        return sorted((s for s in self._scheduler.idle if s.kv_entries), key=lambda slot: slot.used)

    async def _swap_out(self, slots: list[Slot]) -> None:
        async def swap_out(slot: Slot) -> None:
            if slot in self._scheduler.idle:
                await self._snapshots.preserve(slot)
                await slot.erase(lambda: slot in self._scheduler.idle)

        # Together, since the engine takes them all between the same two batches.
        await asyncio.gather(*map(swap_out, slots))
