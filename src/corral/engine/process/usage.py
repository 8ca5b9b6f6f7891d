"""What a worker uses of the machine. It may be a script, so the processes below it count too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import psutil


def cpu_seconds(pid: int) -> float:
    return _total(pid, lambda process: sum(process.cpu_times()[:2]))


def private_bytes(pid: int) -> int:
    """The RAM that its exit would free, beyond file pages, which count as free already."""

    def private(process: psutil.Process) -> float:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    return int(_total(pid, private))


def loaded_bytes(pid: int) -> float:
    """Grows while it loads a file. Reading from a network file system shows only in its size."""

    def loaded(process: psutil.Process) -> float:
        count = process.memory_info().rss
        # Not every system counts reads.
        with contextlib.suppress(AttributeError, psutil.Error, RuntimeError, ValueError):
            count += process.io_counters().read_bytes
        return count

    return _total(pid, loaded)


def _total(pid: int, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += measure(process)
    return total
