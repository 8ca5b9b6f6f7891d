"""A request's events as an iterator, for the edges that must pull them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def batches(
    work: Callable[[Callable[[T], None]], Coroutine[Any, Any, object]],
) -> AsyncGenerator[list[T], None]:
    """What `work` emits, as many items at a time as are ready. Closing this cancels the work.

    The work never waits for its reader, so a slow client cannot hold a slot.
    """
    ready: list[T] = []
    wake = asyncio.Event()

    def emit(item: T) -> None:
        ready.append(item)
        wake.set()

    task = asyncio.create_task(work(emit))
    task.add_done_callback(lambda _: wake.set())
    try:
        while ready or not task.done():
            if not ready:
                wake.clear()
                await wake.wait()
                continue
            batch, ready[:] = ready[:], []
            yield batch
        task.result()
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()
