"""How many threads can really run at once. More than that is many times slower, not a little."""

from __future__ import annotations

import os
from collections.abc import Iterator, Set
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/"), allowed: Set[int] | None = None) -> int:
    """Physical cores in the affinity mask, capped by the cgroup quota."""
    if allowed is None and hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    if allowed is None:
        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {read(root / topology.format(cpu)) or cpu for cpu in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders for `controller`, v1 or v2. A parent's limit binds too."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            yield mount / folder


def read(path: Path) -> str:
    """A kernel file's text, or nothing where this system has no such file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[int]:
    for group in cgroups(root, "cpu"):
        version_1 = [read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")]
        quota, period, *_ = [*(read(group / "cpu.max").split() or version_1), ""]
        if quota.isdigit() and period.isdigit():
            yield int(quota) // int(period)
