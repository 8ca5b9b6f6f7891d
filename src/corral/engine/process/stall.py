"""Tells a slow load from a stuck one. A large model on a slow disk may rightly take an hour."""

from __future__ import annotations

import asyncio
import contextlib

import psutil

# Answering health checks takes less than this.
_BUSY_SHARE = 0.02
_BUSY_BYTES = 1 << 20


async def stalled(pid: int, seconds: float) -> None:
    """Returns once the process and its children have done next to nothing for `seconds`."""
    cpu = moved = 0.0
    while True:
        await asyncio.sleep(seconds)
        (cpu, moved), before = _work(pid), (cpu, moved)
        if abs(cpu - before[0]) < seconds * _BUSY_SHARE and abs(moved - before[1]) < _BUSY_BYTES:
            return


def _work(pid: int) -> tuple[float, float]:
    cpu = moved = 0.0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            cpu += sum(process.cpu_times()[:2])
            # Reading from a network file system shows only as growth.
            moved += process.memory_info().rss
            # Not every system counts reads.
            with contextlib.suppress(AttributeError, psutil.Error, RuntimeError, ValueError):
                moved += process.io_counters().read_bytes
    return cpu, moved
