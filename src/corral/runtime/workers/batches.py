"""The batches of texts that one worker embeds or scores. Its requests take turns by them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from corral.core.types.callers import Caller
from corral.engine.client import slot_files, vectors
from corral.engine.client.worker import Worker

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# One batch runs, and the next is ready.
_AT_ONCE = 2


class Batches:
    def __init__(self, worker: Worker) -> None:
        self.requests = Counter[str]()
        """How many each caller has here."""
        self._worker = worker
        self._turn = asyncio.Semaphore(_AT_ONCE)
        self._own_turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))
        self._slots = asyncio.Lock()
        self._partition: str | None = ""

    @contextlib.asynccontextmanager
    async def turn(self, caller: Caller) -> AsyncIterator[None]:
        """A caller queues behind its own batches first, so that it is never far ahead of others."""
        self.requests[caller.id] += 1
        try:
            async with self._own_turns[caller.id], self._turn:
                yield
        finally:
            self.requests[caller.id] -= 1

    async def run(self, caller: Caller, inputs: list[list[int]]) -> NDArray[np.float32]:
        worker = self._worker
        if not worker.launch.files.header.get("attention.causal", True):
            return await vectors.pool(worker, inputs)
        # For a causal model, the engine reuses whatever start a slot holds.
        async with self._slots:
            if self._partition != caller.partition or not caller.cache:
                self._partition = None
                for slot in range(worker.plan.slots):
                    await slot_files.erase(worker, slot)
            self._partition = caller.partition if caller.cache else None
            return await vectors.pool(worker, inputs)
