"""A request's hold on a worker, which it may have to trade for another."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Self, TypeVar

from corral.engine.process.process import WorkerDied
from corral.runtime.models.spec import Spec
from corral.runtime.workers.loaded_model import LoadedModel
from corral.runtime.workers.pool import Pool

T = TypeVar("T")

_CRASH_TRIES = 3


class WorkerLease:
    """Entering it waits until the model is loaded."""

    model: LoadedModel

    def __init__(self, pool: Pool, spec: Spec) -> None:
        self._pool, self._spec = pool, spec
        self._held = AsyncExitStack()
        self.load_seconds = 0.0

    async def __aenter__(self) -> Self:
        await self.replace(0)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._held.aclose()

    async def replace(self, context: int) -> None:
        """Let go of this worker, and wait for a live one that covers `context`."""
        await self._held.aclose()
        started = time.perf_counter()
        self.model = await self._held.enter_async_context(self._pool.lease(self._spec, context))
        self.load_seconds += time.perf_counter() - started


async def retrying_crashes(
    work: Callable[[], Awaitable[T]], can_repeat: Callable[[], bool] = lambda: True
) -> T:
    """The tries are few, since the request itself may be what crashes the worker."""
    for _ in range(_CRASH_TRIES - 1):
        try:
            return await work()
        except WorkerDied:
            if not can_repeat():
                raise
    return await work()
