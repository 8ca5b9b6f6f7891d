"""What a worker uses of the machine. It may be a script, so the processes below it count too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeAlias

import psutil

Family: TypeAlias = list[psutil.Process]


def family_of(pid: int) -> Family:
    """This looks through all of the machine's processes."""
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.Error:
        return []


def cpu_seconds(processes: Family) -> float:
    return _total(processes, lambda process: sum(process.cpu_times()[:2]))


def resident_bytes(processes: Family) -> int:
    return int(_total(processes, lambda process: process.memory_info().rss))


def private_bytes(processes: Family) -> int:
    """The RAM that its exit would free, beyond file pages, which count as free already."""

    def private(process: psutil.Process) -> float:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    return int(_total(processes, private))


def loaded_bytes(processes: Family) -> float:
    """Grows while it loads a file. Reading from a network file system shows only in its size."""

    def loaded(process: psutil.Process) -> float:
        count = process.memory_info().rss
        # Not every system counts reads.
        with contextlib.suppress(AttributeError, psutil.Error, RuntimeError, ValueError):
            count += process.io_counters().read_bytes
        return count

    return _total(processes, loaded)


def _total(processes: Family, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += measure(process)
    return total
