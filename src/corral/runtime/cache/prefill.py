"""Brings a slot as close to a prompt as it can come without reading anything twice.

A start that a slot or the disk holds is restored. One that another request is reading is waited
for. What is left is read in steps, which stop to save a start that others share, and are short
while other replies stream.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from corral.engine.client.generation import Generation, Target, read
from corral.engine.client.prompts import Prompt
from corral.engine.client.worker import Worker
from corral.runtime.cache.prefixes import State, first, pack
from corral.runtime.cache.slots import FEW_TOKENS, Slot, Slots, Ticket
from corral.runtime.cache.snapshots import Snapshots

# The length of a step: while other replies wait for their next token, and otherwise.
_SHARED_STEP_SECONDS = 0.15
_STEP_SECONDS = 0.5
# How long a reader waits for requests that have arrived but are not tokenized yet.
_GATHER_SECONDS = 0.05
# Where a model with forgetful memory takes a checkpoint, counted from a prompt's end.
_CHECKPOINT_OFFSET = 4


@dataclass(eq=False, slots=True)
class _Reader:
    ticket: Ticket
    position: int
    reading: bool = False


class Prefiller:
    def __init__(
        self, worker: Worker, slots: Slots, snapshots: Snapshots, arriving: Callable[[], int]
    ) -> None:
        self._worker = worker
        self._slots = slots
        self._snapshots = snapshots
        self._arriving = arriving
        self._readers: list[_Reader] = []
        self._changed = asyncio.Event()
        self._anchors = 0
        self._saving_idle = asyncio.Lock()

    async def approach(self, target: Target, slot: Slot, ticket: Ticket, prompt: Prompt) -> int:
        """Returns how many tokens it read, as opposed to found."""
        wanted = ticket.prompt
        if self._snapshots.is_worth_saving(slot, kept=slot.state.serves(wanted)):
            await self._snapshots.save(slot)
        if len(wanted) - slot.state.serves(wanted) <= FEW_TOKENS:
            return 0
        reader = _Reader(ticket, slot.state.serves(wanted))
        self._readers.append(reader)
        try:
            await self._gather()
            known = await self._follow(target, slot, reader)
            # The engine takes an image only in a whole prompt.
            return 0 if prompt.images else await self._read(target, slot, reader, prompt, known)
        finally:
            self._readers.remove(reader)
            self._notify()

    def begin(self, slot: Slot, wanted: State) -> None:
        """Note that the slot is about to read `wanted`."""
        plan, kept = self._worker.plan, slot.state.serves(wanted)
        stops = None
        if plan.checkpoints:
            end = len(wanted) - _CHECKPOINT_OFFSET
            earlier = [stop for stop in slot.state.stops or () if stop <= kept]
            added = [stop for stop in (end - plan.batch, end) if stop >= max(kept, 1)]
            stops = tuple(earlier + added)[-plan.checkpoints :]
        slot.state, slot.saved = replace(wanted, stops=stops), min(slot.saved, kept)

    def end(self, slot: Slot, generation: Generation) -> int:
        """Note how far it came. Returns how many tokens it read."""
        # The last token that was sampled has not been read.
        tokens = first(slot.state.tokens, generation.read_tokens) + pack(generation.ids[:-1])
        slot.state = replace(slot.state, tokens=tokens)
        count = generation.read_tokens - generation.cached_tokens
        self._snapshots.note_reading(count, generation.read_seconds)
        return count

    async def save_idle(self) -> None:
        async with self._saving_idle:
            for slot in self._slots.all:
                if slot in self._slots.idle and self._snapshots.is_worth_saving(slot):
                    await self._save_idle(slot)
            await self._snapshots.settle()

    async def _save_idle(self, slot: Slot) -> None:
        self._slots.borrow(slot)
        try:
            await self._snapshots.save(slot)
        finally:
            self._slots.release(slot)

    async def _gather(self) -> None:
        deadline = time.monotonic() + _GATHER_SECONDS
        while self._arriving() and time.monotonic() < deadline:
            await asyncio.sleep(0.002)

    async def _follow(self, target: Target, slot: Slot, reader: _Reader) -> list[State]:
        """Restore the best there is, until no earlier reader is about to save something better.

        Returns the states that it came across.
        """
        wanted = reader.ticket.prompt
        while True:
            anchors = self._anchors
            known = [
                other.state
                for other in self._slots.all
                if other is slot or other in self._slots.idle
            ]
            known += await self._restore(target, slot, wanted)
            reader.position = slot.state.serves(wanted)
            while anchors == self._anchors and self._has_leader(reader):
                await self._changed.wait()
            if anchors == self._anchors:
                return known

    def _has_leader(self, reader: _Reader) -> bool:
        for other in self._readers[: self._readers.index(reader)]:
            common = self._common(other.ticket.prompt, reader.ticket.prompt)
            if common >= other.position and self._snapshots.pays(common - reader.position, common):
                return True
        return False

    async def _restore(self, target: Target, slot: Slot, wanted: State) -> list[State]:
        snapshots, held = self._snapshots, slot.state.serves(wanted)

        def improves(state: State) -> bool:
            return snapshots.pays(state.serves(wanted) - held, len(state))

        if not snapshots.pays(len(wanted) - held, len(wanted)):
            return []
        for other in self._slots.all:
            unsaved = other.state.serves(wanted) - other.saved >= FEW_TOKENS
            if other in self._slots.idle and unsaved and improves(other.state):
                await self._save_idle(other)
        await snapshots.settle()
        entries = await snapshots.near(wanted)
        if useful := [entry for entry in entries if improves(entry.state)]:
            best = max(useful, key=lambda entry: (entry.state.serves(wanted), -len(entry.state)))
            if target.scales and slot.state.scope != wanted.scope:
                # The engine empties a slot whose adapters change, so change them beforehand.
                slot.forget()
                await read(target, [0], Generation(), reuse=False)
            await snapshots.restore(slot, best)
        return [entry.state for entry in entries]

    async def _read(
        self, target: Target, slot: Slot, reader: _Reader, prompt: Prompt, known: list[State]
    ) -> int:
        wanted, count = reader.ticket.prompt, 0
        anchored = min(slot.saved, reader.position)
        reader.reading = True
        while True:
            while self._must_yield(reader):
                await self._changed.wait()
            fork = self._next_fork(reader, known, anchored)
            end = min(reader.position + self._step(), fork or len(wanted))
            if not fork and len(wanted) - end < FEW_TOKENS:
                return count
            if end > reader.position:
                generation, reuse = Generation(), slot.state.scope == wanted.scope
                self.begin(slot, replace(wanted, tokens=first(wanted.tokens, end)))
                try:
                    await read(target, prompt.tokens[:end], generation, reuse=reuse)
                finally:
                    count += self.end(slot, generation)
                reader.position = end
            if end == fork:
                await self._snapshots.save(slot, anchor=True)
                anchored, self._anchors = end, self._anchors + 1
            self._notify()

    def _must_yield(self, reader: _Reader) -> bool:
        """Readers take turns whole, since sharing the engine would make them all late."""
        return any(o.reading and o.ticket.due < reader.ticket.due for o in self._readers)

    def _next_fork(self, reader: _Reader, known: list[State], anchored: int) -> int | None:
        """The nearest point ahead where another prompt parts from this one, if worth a save."""
        ticket = reader.ticket
        others = [other.prompt for other in self._slots.tickets if other is not ticket]
        forks = (self._common(state, ticket.prompt) for state in (*others, *known))
        ahead = (fork for fork in forks if fork >= reader.position)
        return min(
            (fork for fork in ahead if self._snapshots.pays(fork - anchored, fork)), default=None
        )

    def _common(self, left: State, right: State) -> int:
        return min(left.shared(right), len(left) - 1, len(right) - 1)

    def _step(self) -> int:
        batch, rate = self._worker.plan.batch, self._snapshots.read_rate or 0
        if self._slots.busy > len(self._readers):
            return max(round(rate * _SHARED_STEP_SECONDS) // 16 * 16, FEW_TOKENS)
        return batch * max(round(rate * _STEP_SECONDS / batch), 1)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
