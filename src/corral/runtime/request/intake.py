"""Counts the work in flight: to bound the queue, and to drain it at a shutdown."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from corral.core.errors import Unavailable
from corral.core.events import Chunk, Emit, Event
from corral.core.tasks import Signal
from corral.runtime.workers.pool import Pool


@dataclass(eq=False, slots=True)
class Admission:
    unfinished: int

    def counting(self, emit: Emit) -> Emit:
        def counted(event: Event) -> None:
            self.unfinished -= isinstance(event, Chunk) and event.finish_reason is not None
            emit(event)

        return counted


class Intake:
    def __init__(self, pool: Pool, most_queued: int | None) -> None:
        self.closed = False
        self._pool = pool
        self._most_queued = most_queued
        self._admitted: set[Admission] = set()
        self._left = Signal()

    @property
    def queued(self) -> int:
        """Replies that have been asked for, and hold no slot."""
        return max(sum(each.unfinished for each in self._admitted) - self._pool.running, 0)

    @contextlib.contextmanager
    def admit(self, replies: int = 1) -> Iterator[Admission]:
        """An empty queue takes any request, since waiting would not help one that is too large."""
        if self.closed:
            raise Unavailable("Corral is shutting down.")
        if self._most_queued and (queued := self.queued) and queued + replies > self._most_queued:
            raise Unavailable(f"The queue is full: {queued} requests wait. Try again shortly.")
        self._admitted.add(admission := Admission(replies))
        try:
            yield admission
        finally:
            self._admitted.remove(admission)
            self._left.notify()

    async def close(self, drain_seconds: float) -> None:
        self.closed = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                await self._left.until(lambda: not self._admitted)
