"""Brings a slot as close to a prompt as it can come without reading anything twice.

A prefix that another slot holds is shared, and one that a snapshot holds is restored. One that
another request is reading is waited for. The rest is read in steps, one prompt at a time. The steps
stop where prompts fork, and are short enough to let other requests in.

Rounding depends on where a prompt lies in the KV cache and on what shares its batch. So a seeded
request that finds the worker idle makes both the same each time, cached or not.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from corral.core.util.tasks import Signal
from corral.engine.client.generation import Controls
from corral.engine.client.prompts import Prompt, Prompter
from corral.engine.client.worker import Worker
from corral.runtime.cache.costs import Costs
from corral.runtime.cache.drafts import Drafts
from corral.runtime.cache.prefix_cache import Entry
from corral.runtime.cache.prefixes import Kind, State, pack, shared
from corral.runtime.cache.scheduler import Scheduler, Ticket
from corral.runtime.cache.slots import Slot
from corral.runtime.cache.snapshots import Snapshot, Snapshots
from corral.runtime.cache.swapping import Swapping

# A step lasts about this many decode steps: while other replies wait for a token, and otherwise.
_SHARED_STEP, _LONE_STEP = 10, 100
# The engine's attention works in tiles of this many tokens.
_TILE = 64
# With more steps than this to go, a prefill leaves a third of the time to the running replies.
_LONG_PREFILL = 8
# How long a reader waits for requests that have arrived but are not tokenized yet.
_GATHER_SECONDS = 0.05


@dataclass(eq=False, slots=True)
class _Reader:
    slot: Slot
    ticket: Ticket
    prompt: Prompt
    following: bool = False

    @property
    def position(self) -> int:
        return self.slot.likely_serves(self.ticket.prompt)

    @property
    def unread(self) -> int:
        return len(self.ticket.prompt) - self.position


@dataclass
class Prefiller:
    worker: Worker
    prompter: Prompter
    slots: list[Slot]
    scheduler: Scheduler[Slot]
    snapshots: Snapshots
    swapping: Swapping
    costs: Costs
    drafts: Drafts
    arriving: Callable[[], int]

    def __post_init__(self) -> None:
        self._readers: list[_Reader] = []
        self._changed = Signal()
        self._forks_passed = 0
        # The slots that are generating, and whether each could do with drafts.
        self._writers: dict[Slot, bool] = {}
        # The slot whose KV entries start the KV cache, with no other slot's among or after them.
        self._packed: Slot | None = None

    async def prefill(self, slot: Slot, ticket: Ticket, prompt: Prompt, *, reuse: bool) -> int:
        """Returns how many tokens it read, as opposed to found. The last few are left unread."""
        self._readers.append(reader := _Reader(slot, ticket, prompt))
        try:
            self.costs.note_prompt(ticket.prompt)
            repeats = self._repeats(reader)
            if not repeats or self._packed is not slot:
                self._packed = None
            elif ticket.resumed:
                return 0 if prompt.images else await self._read(reader, [], reuse=False)
            await self.snapshots.preserve(slot, kept=reader.position)
            if ticket.alone:
                if slot.contents.scope != ticket.prompt.scope:
                    await self.swapping.clear_all(slot)
                return 0
            await self._share(reader)
            if repeats:
                return await self._read_repeatably(reader, reuse=reuse)
            await self.swapping.clear_way(reader.unread, ticket.granted - len(ticket.prompt))
            await self.swapping.make_room(slot)
            if reader.unread <= self.costs.few_tokens:
                return 0
            known = await self._find(reader) if reuse else []
            # The engine takes an image only in a whole prompt.
            return 0 if prompt.images else await self._read(reader, known, reuse=reuse)
        finally:
            self._readers.remove(reader)
            self._changed.notify()

    async def vacate(self, slot: Slot, ticket: Ticket) -> None:
        """For a prompt that must be read from its start."""
        self._packed = None
        await self.snapshots.preserve(slot)
        await (self.swapping.clear_all(slot) if ticket.alone else self.swapping.make_room(slot))

    def is_repeatable(self, slot: Slot, ticket: Ticket) -> bool:
        """Whether the reply would repeat to the last bit, as far as it has come."""
        return ticket.alone or self._packed is slot

    @contextlib.contextmanager
    def decoding(self, slot: Slot, ticket: Ticket, controls: Controls) -> Iterator[None]:
        """Around a slot's writing, which long prefills leave time for."""
        # Drafts have no logprobs, and change the shape of a batch, and with it the rounding.
        self._writers[slot] = controls.logprobs is None and not self.is_repeatable(slot, ticket)
        self._switch_drafts()
        try:
            yield
        finally:
            del self._writers[slot]
            self._switch_drafts()
            self._changed.notify()

    def _repeats(self, reader: _Reader) -> bool:
        ticket = reader.ticket
        if ticket.resumed:
            return self._packed is reader.slot
        is_idle = len(self.scheduler.tickets) == 1 and not self.arriving()
        return ticket.seeded and not ticket.alone and is_idle

    async def _read_repeatably(self, reader: _Reader, *, reuse: bool) -> int:
        """Ends in the state that the same request will start from once its prompt is cached."""
        slot, wanted, snapshots = reader.slot, reader.ticket.prompt, self.snapshots
        is_short, has_checkpoints = len(wanted) <= _TILE, self.worker.plan.checkpoints
        if is_short or not self._packed:
            self._packed = slot
            # A restore puts the KV entries at the start.
            if snapshots.unsaved(slot) and self.costs.save_pays(reader.position, slot.length):
                await snapshots.save(slot)
            await self.swapping.clear_all(slot)
        if is_short or (reuse and has_checkpoints and await self._restore_all_but_last(reader)):
            return 0
        known = await self._find(reader) if reuse else []
        if not has_checkpoints and slot.contents.serves(wanted) == len(wanted) - 1:
            return 0
        count = 0 if reader.prompt.images else await self._read(reader, known, reuse=reuse)
        if not has_checkpoints:
            # The engine will read the last token again by itself, as it does for a cached prompt.
            return count + await slot.read_whole(wanted, reader.prompt)
        if not reader.prompt.images:
            count += await slot.read(wanted.scope, reader.prompt.tokens[:-1])
            await snapshots.save(slot, Kind.TURN)
            # A sliding window's KV entries come back in other places.
            if self.worker.plan.state_size.window:
                await self._restore_all_but_last(reader)
        return count

    async def _restore_all_but_last(self, reader: _Reader) -> bool:
        """The prompt but for its last token, whatever that costs. From a longer state, a recurrent
        model would go back to a checkpoint, and read on in other batches."""
        wanted = reader.ticket.prompt
        for snapshot in await self.snapshots.near(wanted, 0):
            if len(snapshot.state) == snapshot.state.serves(wanted) == len(wanted) - 1:
                await self.snapshots.restore(reader.slot, snapshot)
                return reader.slot.length == len(snapshot.state)
        return False

    def _switch_drafts(self) -> None:
        slots = {slot.number: takes for slot, takes in self._writers.items()}
        self.drafts.want(slots, self.costs.tokens_in(1))

    def _can_share(self, reader: _Reader) -> bool:
        """Cells are found by position, so there must be one for each token, and none forgotten."""
        plain = not self.worker.plan.checkpoints and not reader.prompt.images
        return plain and self.worker.engine.has_hook("prefix_sharing")

    async def _share(self, reader: _Reader) -> None:
        wanted = reader.ticket.prompt
        if self._can_share(reader) and reader.unread > self.costs.few_tokens:
            source = max(self.slots, key=lambda other: other.contents.serves(wanted))
            if source.contents.serves(wanted) - reader.position >= self.costs.few_tokens:
                await reader.slot.share(source, wanted)

    async def _find(self, reader: _Reader) -> list[Snapshot]:
        """Take the best there is, until no earlier reader is about to reach something better.

        Returns the snapshots that it came across.
        """
        deadline = time.monotonic() + _GATHER_SECONDS
        while self.arriving() and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
        while True:
            passed = self._forks_passed
            await self._share(reader)
            known = await self._restore(reader)
            if passed == self._forks_passed and not self._has_leader(reader):
                return known
            reader.following = True
            self._changed.notify()
            while passed == self._forks_passed and self._has_leader(reader):
                await self._changed.wait()
            reader.following = False

    def _has_leader(self, reader: _Reader) -> bool:
        for other in self._readers[: self._readers.index(reader)]:
            common = _common(other.ticket.prompt, reader.ticket.prompt)
            if common >= other.position and self._is_worth_a_stop(reader, common, reader.position):
                return True
        return False

    def _is_worth_a_stop(self, reader: _Reader, fork: int, start: int, uses: int = 1) -> bool:
        """Whether it pays to hand on the tokens up to `fork`, to those who have `start` of them."""
        if self._can_share(reader):
            return fork - start >= self.costs.few_tokens
        # The engine reads the end of each call apart, for a checkpoint: two more passes in all.
        price = self.costs.few_tokens // uses if self.worker.plan.checkpoints else 0
        gain = fork - start - price
        return self.snapshots.can_keep(fork) and self.costs.save_pays(gain, fork, uses)

    async def _restore(self, reader: _Reader) -> list[Snapshot]:
        wanted, costs, held = reader.ticket.prompt, self.costs, reader.position
        if not self._can_share(reader):
            await self.swapping.save_source(wanted, held)
        known = await self.snapshots.near(wanted, held)
        room = self.scheduler.unreserved + reader.ticket.granted

        def spared_seconds(snapshot: Snapshot) -> tuple[float, int, int]:
            gain, size = snapshot.state.serves(wanted) - held, len(snapshot.state)
            from_disk = isinstance(snapshot, Entry)
            if size > room or not costs.restore_pays(gain, size, from_disk=from_disk):
                return 0, 0, 0
            seconds = costs.read_seconds(gain) - costs.restore_seconds(size, from_disk=from_disk)
            return seconds, gain, -size - from_disk

        best = max(known, key=spared_seconds, default=None)
        if best and spared_seconds(best)[1]:
            await self.swapping.make_room(reader.slot, len(best.state))
            await self.snapshots.restore(reader.slot, best)
        return known

    async def _read(self, reader: _Reader, known: list[Snapshot], *, reuse: bool) -> int:
        slot, wanted, count, pause = reader.slot, reader.ticket.prompt, 0, 0.0
        checkpoints = await self._checkpoints(reader) if reuse else {}
        anchors = (s.state.serves(wanted) for s in known if s.kind != Kind.LATEST)
        anchored = max(anchors, default=0)
        if not self.worker.plan.checkpoints:
            anchored = max(anchored, min(slot.saved, reader.position))
        while True:
            await self._wait_turn(reader, pause)
            forks = self._forks(reader, known, anchored) if reuse else {}
            forks |= {
                at: kind
                for at, kind in checkpoints.items()
                if self._is_worth_a_stop(reader, at, anchored) and at not in forks
            }
            sure = slot.contents.serves(wanted)
            # Going back to a checkpoint just to save it there would take the one before it.
            start = sure + (bool(self.worker.plan.checkpoints) and slot.length > sure)
            fork = min((at for at in forks if at >= start and at > anchored), default=None)
            # A step's usual length follows the speed that was last measured.
            step = self.worker.plan.batch if self._packed else self._step()
            end = min(reader.position + step, fork or len(wanted))
            if not fork and len(wanted) - end < _TILE:
                return count
            started = time.monotonic()
            if end > sure or slot.length > end:
                count += await slot.read(wanted.scope, reader.prompt.tokens[:end])
            pause = (time.monotonic() - started) / 2
            if end == fork:
                if not self._can_share(reader):
                    await self.snapshots.save(slot, forks[fork])
                anchored, self._forks_passed = end, self._forks_passed + 1
            self._changed.notify()

    async def _wait_turn(self, reader: _Reader, pause_seconds: float) -> None:
        """One prompt is prefilled at a time, since sharing the engine would make them all late."""
        if reader.unread > _LONG_PREFILL * self._step():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_seconds):
                    while self._writers:
                        await self._changed.wait()
        while any(not o.following and o.ticket.due < reader.ticket.due for o in self._readers):
            await self._changed.wait()

    async def _checkpoints(self, reader: _Reader) -> dict[int, Kind]:
        """A sliding-window or recurrent model can go back only to where it was saved."""
        if not self.worker.plan.checkpoints:
            return {}
        wanted = reader.ticket.prompt
        starts = await self.prompter.forks(reader.prompt)
        forks = [min(shared(pack(start), wanted.tokens), len(wanted) - 1) for start in starts]
        return dict.fromkeys(forks[1:], Kind.TURN) | dict.fromkeys(forks[:1], Kind.SHARED)

    def _forks(self, reader: _Reader, known: list[Snapshot], anchored: int) -> dict[int, Kind]:
        """The points ahead where other prompts part from this one, if they are worth a stop."""
        wanted, position = reader.ticket.prompt, reader.position
        if self._can_share(reader):
            # Anyone else can share them later, with no stop.
            others = [other.ticket.prompt for other in self._readers if other is not reader]
            anchored = position
        else:
            others = [t.prompt for t in self.scheduler.tickets if t is not reader.ticket]
            others += [snapshot.state for snapshot in known]
            others += [slot.contents for slot in self.scheduler.idle]
        forks = [fork for other in others if (fork := _common(other, wanted)) >= position]
        return {
            fork: Kind.SHARED
            for fork in set(forks)
            if self._is_worth_a_stop(reader, fork, anchored, sum(at >= fork for at in forks))
        }

    def _step(self) -> int:
        plan, is_shared = self.worker.plan, self.scheduler.busy > len(self._readers)
        tokens = self.costs.tokens_in(_SHARED_STEP if is_shared else _LONE_STEP)
        # A mixture reads all of its experts in each step, and a checkpoint follows each step.
        wants_batches = plan.checkpoints or self.worker.launch.files.header.get("expert_count")
        least = plan.batch if wants_batches and not is_shared else _TILE
        return max((tokens or (_TILE if is_shared else plan.batch)) // _TILE * _TILE, least)


def _common(left: State, right: State) -> int:
    return min(left.shared(right), len(left) - 1, len(right) - 1)
