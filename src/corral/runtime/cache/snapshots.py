"""Moves one worker's slots to and from the prefix cache, whenever that beats reading again."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import secrets
from dataclasses import replace
from pathlib import Path

from corral.core.errors import CorralError
from corral.core.tasks import in_thread
from corral.engine.client import slot_files
from corral.engine.client.slot_layout import refit
from corral.engine.client.worker import Worker
from corral.runtime.cache.prefix_cache import Entry, PrefixCache
from corral.runtime.cache.prefixes import State, pack
from corral.runtime.cache.slots import FEW_TOKENS, Slot
from corral.runtime.spec import Spec

log = logging.getLogger("corral")

# A cautious figure for a disk, with the checksum and the engine's own copy.
_DISK_BYTES_PER_SECOND = 500e6
# A restore must be twice as fast as reading. A save may never be used, so it must be cheaper still.
_RESTORE_MARGIN = 2
_SAVE_MARGIN = 5


class Snapshots:
    def __init__(self, spec: Spec, worker: Worker, cache: PrefixCache) -> None:
        self._worker = worker
        self._cache = cache
        plan = worker.plan
        kv_bytes = sum(device.kv_bytes for device in plan.devices)
        self._token_seconds = kv_bytes / (plan.context * plan.slots) / _DISK_BYTES_PER_SECOND
        self._scope = _scope(spec, worker)
        self._saving: set[asyncio.Task[None]] = set()
        self.read_rate: float | None = None
        """Prompt tokens per second, as measured lately."""

    def scope(self, scales: tuple[float, ...]) -> str:
        return f"{self._scope}{scales or ''}"

    def note_reading(self, tokens: int, seconds: float) -> None:
        if tokens >= FEW_TOKENS and seconds > 0:
            self.read_rate = (tokens / seconds + (self.read_rate or tokens / seconds)) / 2

    def pays(self, gain: int, size: int, margin: float = _RESTORE_MARGIN) -> bool:
        """Whether to move the state of `size` tokens, to be spared reading `gain` of them."""
        if gain < FEW_TOKENS or not self._cache.limit_bytes:
            return False
        return not self.read_rate or gain / self.read_rate > margin * size * self._token_seconds

    def is_worth_saving(self, slot: Slot, kept: int = 0) -> bool:
        """`kept` tokens are not about to be lost."""
        size = len(slot.state)
        return self.pays(size - max(slot.saved, kept), size, _SAVE_MARGIN)

    async def near(self, prompt: State) -> list[Entry]:
        entries = await in_thread(lambda: self._cache.near(prompt))
        return [entry for entry in entries if len(entry.state) < self._worker.plan.context]

    async def save(self, slot: Slot, *, anchor: bool = False) -> None:
        """The slot must be idle. Filing an anchor is waited for; any other goes on behind."""
        state, slot.saved = slot.state, len(slot.state)
        try:
            file = await slot_files.save(self._worker, slot.number)
        except CorralError as error:
            log.debug("A slot could not be saved: %s", error)
            return
        filing = asyncio.create_task(in_thread(lambda: self._file(file, state, anchor)))
        self._saving.add(filing)
        filing.add_done_callback(self._saving.discard)
        if anchor:
            await asyncio.shield(filing)

    async def settle(self) -> None:
        """Wait until all that was saved can be found."""
        if self._saving:
            await asyncio.wait(self._saving)

    async def restore(self, slot: Slot, entry: Entry) -> None:
        """On any fault, the slot is left as it was or empty."""
        file = self._worker.process.slot_folder / secrets.token_hex(8)
        try:
            if await in_thread(lambda: self._fetch(entry, file)):
                slot.forget()
                await slot_files.restore(self._worker, slot.number, file)
                slot.state, slot.saved = entry.state, len(entry.state)
        except (CorralError, OSError) as error:
            log.debug("A slot could not be restored: %s", error)
        finally:
            file.unlink(missing_ok=True)

    def _file(self, file: Path, state: State, anchor: bool) -> None:
        try:
            tokens = slot_files.read_tokens(file)
        except (CorralError, OSError):
            file.unlink(missing_ok=True)
            return
        # The file knows better what the slot held, but not which images.
        if -1 not in tokens:
            state = replace(state, tokens=pack(tokens))
        self._cache.add(file, state, self._worker.plan.slots, anchor=anchor)

    def _fetch(self, entry: Entry, file: Path) -> bool:
        slots = self._worker.plan.slots
        if entry.slots == slots:
            return self._cache.lend(entry, file)
        lent = file.with_suffix(".lent")
        has_values = not self._worker.launch.files.header.get("attention.key_length_mla")
        try:
            return self._cache.lend(entry, lent) and refit(
                lent, file, entry.slots, slots, has_values=has_values
            )
        finally:
            lent.unlink(missing_ok=True)


def _scope(spec: Spec, worker: Worker) -> str:
    """The engine takes any state of the right shape, so all that shaped it must be in the key."""
    plan, files = worker.plan, worker.launch.files
    facts = (
        worker.engine.identity,
        spec.model.identity,
        files.stamps,
        (plan.kv_type, plan.flash_attention, spec.load.rope_base, spec.load.rope_scale),
        # LongRoPE turns to other frequencies beyond the original context.
        plan.context > files.header.get("rope.scaling.original_context_length", 2**32),
        # A draft model's state is in no snapshot, but shapes the checkpoints.
        bool(files.draft and plan.speculates),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
