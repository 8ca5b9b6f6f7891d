"""Keeps one worker's slots in RAM and on disk, whenever that beats reading them again."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeAlias

from corral.core.util.tasks import in_thread
from corral.engine.client import slot_files
from corral.engine.client.worker import Worker
from corral.runtime.cache.costs import Costs
from corral.runtime.cache.prefix_cache import Entry, PrefixCache
from corral.runtime.cache.prefixes import Kind, State
from corral.runtime.cache.ram_cache import RamCache, RamSnapshot
from corral.runtime.cache.slots import Slot
from corral.runtime.models.spec import Spec

Snapshot: TypeAlias = RamSnapshot | Entry

# A greeting is not worth a file, however slow the model.
_LEAST_ON_DISK = 64


class Snapshots:
    def __init__(self, spec: Spec, worker: Worker, disk: PrefixCache, costs: Costs) -> None:
        self.ram = RamCache(worker.plan.snapshot_bytes)
        self._worker = worker
        self._disk = disk
        self._costs = costs
        self._scope = _scope(spec, worker)
        self._filing: dict[asyncio.Task[None], State] = {}
        self._writer: asyncio.Task[None] | None = None
        self._file(in_thread(disk.trim), State())

    def scope(self, scales: tuple[float, ...], partition: str) -> str:
        return f"{self._scope}{scales or ''}{partition}"

    def can_keep(self, tokens: int) -> bool:
        fits = self._worker.plan.state_size.bytes_of(tokens) <= self.ram.limit_bytes
        return fits or self._is_for_disk(tokens)

    def unsaved(self, slot: Slot, kept: int = 0) -> int:
        """The tokens that would have to be read again if the slot lost all but `kept`."""
        state = slot.contents
        if not self._may_keep(state):
            return 0
        elsewhere = (snapshot.state.serves(state) + 1 for snapshot in self.ram.snapshots)
        return max(slot.length - max(slot.saved, kept, *elsewhere), 0)

    async def preserve(self, slot: Slot, kept: int = 0) -> None:
        """Before the slot loses all but `kept` tokens, save it if that is likely to pay."""
        costs, lost = self._costs, self.unsaved(slot, kept)
        if lost < costs.few_tokens:
            return
        # A conversation that goes on from most of a state seldom comes back for the rest.
        chance = costs.return_chance * (1 - kept / slot.length)
        costs.note_loss(slot.contents, slot.length - lost)
        if costs.save_pays(lost, slot.length, chance):
            await self.save(slot)

    async def save(self, slot: Slot, kind: Kind = Kind.LATEST, *, to_disk: bool = False) -> None:
        """To RAM if there is room. The disk gets it later, or else at once."""
        if not to_disk and await self._save_to_ram(slot, kind):
            if self.ram.is_crowded:
                self.write_behind(lambda: self.ram.is_crowded)
        elif self._is_for_disk(slot.length):
            path, state = slot_files.new_path(self._worker), None
            try:
                state = await self._save(slot, path)
            finally:
                if not state:
                    path.unlink(missing_ok=True)
            if state:
                saved = state
                self._file(in_thread(lambda: self._disk.add(path, saved, kind)), saved)

    async def near(self, prompt: State, held: int) -> list[Snapshot]:
        """Those that may serve more of `prompt` than the `held` tokens, and their neighbours."""
        entries: list[Entry] = []
        if self._is_for_disk(len(prompt) - held):
            if filing := [
                task
                for task, state in self._filing.items()
                if state.serves(prompt) > held + _LEAST_ON_DISK
            ]:
                await asyncio.wait(filing)
            entries = await in_thread(lambda: self._disk.near(prompt))
        return [*self.ram.snapshots, *entries]

    async def restore(self, slot: Slot, snapshot: Snapshot) -> None:
        if isinstance(snapshot, RamSnapshot):
            # Its descriptor must not come to mean another file while the engine opens it.
            await asyncio.shield(self._restore_from_ram(slot, snapshot))
            return
        path, started = slot_files.new_path(self._worker), time.perf_counter()
        try:
            if await in_thread(lambda: self._disk.lend(snapshot, path)):
                self._costs.verify.add(path.stat().st_size, time.perf_counter() - started)
                await slot.restore(snapshot.state, path)
        except OSError:
            pass
        finally:
            path.unlink(missing_ok=True)

    def write_behind(self, go_on: Callable[[], bool]) -> None:
        """Copy from RAM to the disk, the oldest first, for as long as `go_on` says."""

        async def write() -> None:
            while go_on() and (waiting := self.ram.unwritten):
                await self._write(waiting[0])

        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(write())

    async def settle(self) -> None:
        """Wait for the disk."""
        if tasks := [*self._filing, *filter(None, [self._writer])]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        """Give the disk all that it lacks, and free the RAM."""
        await self.settle()
        self.write_behind(lambda: True)
        await self.settle()
        for snapshot in [*self.ram.snapshots]:
            self.ram.drop(snapshot)

    def _may_keep(self, state: State) -> bool:
        """A request that keeps out of the cache has a scope of its own."""
        return len(state) > 0 and state.scope.startswith(self._scope)

    async def _save(self, slot: Slot, path: Path) -> State | None:
        state = await slot.save(path)
        return state if state and self._may_keep(state) else None

    def _is_for_disk(self, tokens: int) -> bool:
        return tokens >= _LEAST_ON_DISK and self._disk.limit_bytes > 0

    async def _save_to_ram(self, slot: Slot, kind: Kind) -> bool:
        async def save() -> bool:
            with self.ram.blank(self._worker.plan.state_size.bytes_of(slot.length), kind) as blank:
                if blank and (state := await self._save(slot, blank.path)):
                    self.ram.add(blank, state, unwritten=self._is_for_disk(len(state)))
                    return True
            return False

        # Its descriptor must not come to mean another file while the engine opens it.
        return await asyncio.shield(save())

    async def _restore_from_ram(self, slot: Slot, snapshot: RamSnapshot) -> None:
        if snapshot in self.ram.snapshots:
            self.ram.touch(snapshot)
            with self.ram.using(snapshot) as path:
                await slot.restore(snapshot.state, path)

    async def _write(self, snapshot: RamSnapshot) -> None:
        def write(path: Path) -> None:
            self._disk.add(path, snapshot.state, snapshot.kind, copy=True)

        with self.ram.using(snapshot) as path:
            await in_thread(lambda: write(path))
        snapshot.unwritten = False

    def _file(self, work: Coroutine[Any, Any, None], state: State) -> None:
        task = asyncio.create_task(work)
        self._filing[task] = state
        task.add_done_callback(self._filing.pop)


def _scope(spec: Spec, worker: Worker) -> str:
    """The engine takes any state of the right shape, so all that shaped it must be in the key."""
    plan, files = worker.plan, worker.launch.files
    facts = (
        worker.engine.identity,
        spec.model.identity,
        files.stamps,
        (plan.kv_type, plan.flash_attention, spec.load.rope_base, spec.load.rope_scale),
        # LongRoPE turns to other frequencies beyond the original context.
        plan.tokens > files.header.get("rope.scaling.original_context_length", 2**32),
        # A draft model's state is in no snapshot, but shapes the checkpoints. The engine can do
        # without a head's part of them, and ignores it where there is no head.
        bool(files.draft and plan.speculates and not plan.draft_head),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
