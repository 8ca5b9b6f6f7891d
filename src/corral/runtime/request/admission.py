"""Counts the work in flight: to bound the queue, and to drain it at a shutdown."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from corral.core.errors import ModelNotFound, Unavailable
from corral.core.types.events import Chunk, Emit, Event
from corral.core.util.tasks import Signal
from corral.runtime.models.spec import Spec
from corral.runtime.workers.pool import Pool
from corral.store.store import Store


@dataclass(eq=False, slots=True)
class Admission:
    model: str
    unfinished: int

    def counting(self, emit: Emit) -> Emit:
        def counted(event: Event) -> None:
            self.unfinished -= isinstance(event, Chunk) and event.finish_reason is not None
            emit(event)

        return counted


class AdmissionControl:
    """Each caller has a queue of its own for each worker."""

    def __init__(self, pool: Pool, store: Store, most_queued: int | None) -> None:
        self.is_bounded = most_queued is not None
        """Whether it serves remote callers, whose requests have limits of their own."""
        self._store = store
        self.closed = False
        self._pool = pool
        self._most_queued = most_queued
        self._queues: dict[tuple[str, str], set[Admission]] = {}
        self._left = Signal()

    @property
    def queued(self) -> int:
        """Replies and requests for vectors that have been asked for, and do not run."""
        return sum(
            max(_unfinished(admitted) - sum(self._pool.running(*queue)), 0)
            for queue, admitted in self._queues.items()
        )

    @contextlib.contextmanager
    def admit(self, spec: Spec, replies: int = 1) -> Iterator[Admission]:
        """An empty queue takes any request, since waiting would not help one that is too large."""
        # A program keeps the model that it has open. A server's caller may have just found it.
        if self.is_bounded and self._store.has_removed(spec.model):
            raise ModelNotFound(f"The model {spec.name} has been removed.")
        if self.closed:
            raise Unavailable("Corral is shutting down.")
        queue = spec.key, spec.caller.id
        if self._most_queued:
            holding, batching = self._pool.running(*queue)
            queued = _unfinished(self._queues.get(queue, ())) - holding - min(batching, 1)
            if queued > 0 and queued + replies > self._most_queued:
                raise Unavailable(
                    f"The queue is full: {queued} requests wait for this model. Try again shortly."
                )
        self._queues.setdefault(queue, set()).add(admission := Admission(spec.name, replies))
        try:
            yield admission
        finally:
            self._queues[queue].remove(admission)
            if not self._queues[queue]:
                del self._queues[queue]
            self._left.notify()

    async def drain(self, model: str) -> None:
        """Wait for the requests that a model has now."""
        admitted = set().union(*self._queues.values())
        running = {each for each in admitted if each.model == model}
        await self._left.until(lambda: all(map(running.isdisjoint, self._queues.values())))

    async def close(self, drain_seconds: float) -> None:
        self.closed = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                await self._left.until(lambda: not self._queues)


def _unfinished(admitted: Iterable[Admission]) -> int:
    return sum(each.unfinished for each in admitted)
