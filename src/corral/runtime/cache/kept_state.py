"""The slot of a paused request that keeps out of the prefix cache. Only that request has it."""

from __future__ import annotations

import asyncio
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from corral.engine.client import slot_files
from corral.engine.client.worker import Worker
from corral.runtime.cache.prefixes import Kind, State
from corral.runtime.cache.slots import Slot
from corral.runtime.cache.snapshots import Snapshots


class KeptState:
    """In RAM if there is room, and otherwise in the worker's own folder."""

    def __init__(self, worker: Worker, snapshots: Snapshots) -> None:
        self._worker, self._snapshots = worker, snapshots
        self._files = ExitStack()
        self._path = Path()
        self._state: State | None = None
        self._move: asyncio.Future[Any] | None = None

    async def save(self, slot: Slot) -> None:
        size_bytes = self._worker.plan.state_size.bytes_of(slot.length)
        if blank := self._files.enter_context(self._snapshots.ram.blank(size_bytes, Kind.LATEST)):
            self._path = blank.path
        else:
            self._path = slot_files.new_path(self._worker)
            self._files.callback(self._path.unlink, missing_ok=True)
        self._move = asyncio.ensure_future(slot.save(self._path))
        self._state = await asyncio.shield(self._move)

    async def restore(self, slot: Slot, snapshots: Snapshots) -> bool:
        """Whether the slot has it again. `snapshots` are those of the slot's worker."""
        if self._state and snapshots.scope((), "") == self._snapshots.scope((), ""):
            self._move = asyncio.ensure_future(slot.restore(self._state, self._path))
            await asyncio.shield(self._move)
        self.close()
        return slot.contents == self._state

    def close(self) -> None:
        # A descriptor must not come to mean another file while the engine opens it.
        if self._move and not self._move.done():
            self._move.add_done_callback(lambda _: self._files.close())
        else:
            self._files.close()
