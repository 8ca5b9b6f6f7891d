"""How much RAM this process may use: the machine's, or less inside a container."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from corral.core.configuration.settings import Settings
from corral.planner.cores import cgroups, read, usable_cores
from corral.planner.machine import Machine

# The files of cgroup v2 and of v1: the limit, the use, and the prefix of memory.stat's keys.
_VERSIONS = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def this_machine(ram_bytes: int, settings: Settings) -> Machine:
    """Without its GPUs, which only an engine can list."""
    # Snapshots in RAM are files that have no name, which only Linux has.
    snapshot_limit = settings.cache_ram if hasattr(os, "memfd_create") else 0
    ram_bytes = min(ram_bytes, settings.memory_limit or ram_bytes)
    return Machine(ram_bytes, usable_cores(), snapshot_limit=snapshot_limit)


def free_ram_bytes(root: Path = Path("/")) -> int:
    """What can be had without swapping. File cache counts as free, mapped weights included."""
    rooms = (limit - used for limit, used in _limits(root))
    return max(0, min([int(psutil.virtual_memory().available), *rooms]))


def total_ram_bytes(root: Path = Path("/")) -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _limits(root))])


def _limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit that binds this process, and how much of it the kernel cannot reclaim."""
    for group in cgroups(root, "memory"):
        for limit_file, use_file, prefix in _VERSIONS:
            if (limit := read(group / limit_file)).isdigit():
                words = read(group / "memory.stat").split()
                stat = dict(zip(words[::2], words[1::2], strict=False))
                cache = sum(
                    int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                yield int(limit), max(0, int(read(group / use_file) or 0) - cache)
