"""How much RAM this process may use: the machine's, or less inside a container."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from corral.core.configuration.settings import Settings
from corral.core.util.units import GIB
from corral.planner.cores import cgroups, read
from corral.planner.hybrid_cpus import performance_cores
from corral.planner.machine import Machine

# For the programs that the user is working in.
_MACOS_IN_USE_BYTES = GIB
# The files of cgroup v2 and of v1: the limit, the use, and the prefix of memory.stat's keys.
_VERSIONS = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def this_machine(ram_bytes: int, settings: Settings) -> Machine:
    """Without its GPUs, which only an engine can list."""
    # Snapshots in RAM are files that have no name, which only Linux has.
    snapshot_limit = settings.cache_ram if hasattr(os, "memfd_create") else 0
    # What macOS would give is only an estimate, so there the setting may also raise it.
    most = total_ram_bytes() if sys.platform == "darwin" else ram_bytes
    ram_bytes = min(most, settings.memory_limit or ram_bytes)
    return Machine(ram_bytes, performance_cores(), snapshot_limit=snapshot_limit)


def free_ram_bytes(root: Path = Path("/")) -> int:
    """What can be had without swapping. File cache counts as free, mapped weights included."""
    if sys.platform == "darwin":
        return _macos_would_give(psutil.virtual_memory())
    rooms = (limit - used for limit, used in _limits(root))
    return max(0, min([int(psutil.virtual_memory().available), *rooms]))


def total_ram_bytes(root: Path = Path("/")) -> int:
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _limits(root))])


def _macos_would_give(memory: Any) -> int:
    """It keeps its RAM full, and compresses or swaps all but wired pages as soon as it must."""
    return int(max(memory.available, memory.total - memory.wired - _MACOS_IN_USE_BYTES))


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
