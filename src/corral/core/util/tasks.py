"""Awaiting blocking work, and several things at once."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from corral.core.util.progress import Progress, Update

P = ParamSpec("P")
T = TypeVar("T")


class _Abandoned(BaseException):
    """Unwinds work that nobody waits for any more."""


class Signal:
    """Wakes all who wait, in the order in which they began to."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self.wait()


async def run_cancellable(work: Callable[[Progress], T], progress: Progress) -> T:
    """Run `work` in a thread. If the caller is cancelled, it stops at its next progress report.

    The thread is a daemon, so that a download stuck in the network cannot hold up an exit.
    """
    abandoned = threading.Event()
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def report(update: Update) -> None:
        if abandoned.is_set():
            raise _Abandoned
        progress(update)

    def run() -> None:
        try:
            outcome.set_result(work(report))
        except _Abandoned:
            outcome.set_exception(concurrent.futures.CancelledError())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="corral-work", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        abandoned.set()
        # A moment for it to remove what it half wrote.
        with contextlib.suppress(Exception, asyncio.CancelledError):
            await asyncio.wait_for(asyncio.wrap_future(outcome), 2)
        raise


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but it also works as the interpreter exits and threads cannot."""
    try:
        outcome = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:
        return work()
    return await outcome


async def in_named_thread(queue: str, work: Callable[[], T]) -> T:
    """Run `work` on the one thread of that queue, in the caller's context.

    However much waits there, it takes no thread from a model's load, and only one piece of work
    takes memory. That of a caller who is cancelled while it waits never starts.
    """
    thread, context = _thread_of(queue, os.getpid()), contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(thread, context.run, work)


@functools.cache
def _thread_of(queue: str, pid: int) -> concurrent.futures.Executor:
    """By `pid`, since no thread survives a fork."""
    return concurrent.futures.ThreadPoolExecutor(1, f"corral-{queue}")


@contextlib.asynccontextmanager
async def entered_in_thread(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """For one that blocks as it starts and ends. Both run on one thread, which a lock may need."""
    loop, stack = asyncio.get_running_loop(), contextlib.ExitStack()
    thread = concurrent.futures.ThreadPoolExecutor(1)
    try:
        yield await loop.run_in_executor(thread, stack.enter_context, manager)
    except BaseException as error:
        ending = thread.submit(stack.__exit__, type(error), error, error.__traceback__)
        await asyncio.shield(asyncio.wrap_future(ending))
        raise
    else:
        await asyncio.shield(loop.run_in_executor(thread, stack.close))
    finally:
        thread.shutdown(wait=False)


def threaded(work: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Makes a function that blocks into one to await."""

    @functools.wraps(work)
    async def run(*arguments: P.args, **options: P.kwargs) -> T:
        return await asyncio.to_thread(work, *arguments, **options)

    return run


async def run_all(works: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results, in order. The first failure cancels the rest, and is raised as itself."""
    if len(works) == 1:
        return [await works[0]]
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
