"""Which cores are fast. Threads wait for each other, so one on an efficiency core slows all."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections import Counter
from collections.abc import Callable, Set
from pathlib import Path

from corral.planner.cores import read, usable_cores


def performance_cores() -> int:
    if sys.platform == "darwin":
        return on_macos(_sysctl) or usable_cores()
    if sys.platform == "win32":
        return on_windows(_core_records()) or usable_cores()
    return usable_cores(allowed=on_linux(Path("/"), os.sched_getaffinity(0)))


def on_linux(root: Path, allowed: Set[int]) -> Set[int]:
    """The fast ones among those CPUs, or all of them if there are none."""
    # Intel's hybrids list theirs. Others give each a capacity, and a little core has under half.
    if listed := read(root / "sys/devices/cpu_core/cpus"):
        spans = ([int(end) for end in span.split("-")] for span in listed.split(","))
        return allowed & {cpu for ends in spans for cpu in range(ends[0], ends[-1] + 1)} or allowed
    folder = root / "sys/devices/system/cpu"
    capacities = {cpu: int(read(folder / f"cpu{cpu}/cpu_capacity") or 0) for cpu in allowed}
    return {cpu for cpu in allowed if 2 * capacities[cpu] >= max(capacities.values())}


def on_macos(sysctl: Callable[[str], bytes]) -> int:
    """0 on Intel's Macs that have no levels. The slowest of two need not be for efficiency."""

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    levels = (f"hw.perflevel{level}" for level in range(number("hw.nperflevels")))
    fast = (level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency"))
    return sum(number(f"{level}.physicalcpu") for level in fast)


def on_windows(records: bytes) -> int:
    """From a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core. The top class is fastest."""
    classes, at = Counter[int](), 0
    while at < len(records):
        _, size, _, efficiency_class = struct.unpack_from("<IIBB", records, at)
        classes[efficiency_class] += 1
        at += size
    return classes[max(classes, default=0)]


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    ask = ctypes.CDLL(None).sysctlbyname
    has_failed = ask(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if has_failed else value.raw[: size.value]


if sys.platform == "win32":

    def _core_records() -> bytes:
        records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(1 << 16)
        ask = ctypes.windll.kernel32.GetLogicalProcessorInformationEx
        return records.raw[: size.value] if ask(0, records, ctypes.byref(size)) else b""
