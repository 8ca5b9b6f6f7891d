"""Against the layouts of real CPUs."""

import struct

import pytest

from corral.planner import hybrid_cpus
from corral.planner.cores import usable_cores

CPU = "sys/devices/system/cpu/cpu{}/{}"
# Eight performance cores of two threads each, then sixteen for efficiency.
I9_13900K = {"sys/devices/cpu_core/cpus": "0-15"} | {
    CPU.format(n, "topology/thread_siblings_list"): f"{n & ~1}-{n | 1}" if n < 16 else str(n)
    for n in range(32)
}
RK3588 = {CPU.format(n, "cpu_capacity"): 414 if n < 4 else 1024 for n in range(8)}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (I9_13900K, range(32), 8),
        (I9_13900K, range(16, 20), 4),
        (RK3588, range(8), 4),
        (RK3588, range(2), 2),
        ({}, range(6), 6),
    ],
)
def test_linux(tmp_path, files, allowed, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_cores(tmp_path, hybrid_cpus.on_linux(tmp_path, set(allowed))) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 2}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 0)],
)
def test_macos(levels, expected):
    values = {"hw.nperflevels": struct.pack("<i", len(levels))} if levels else {}
    for at, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{at}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{at}.physicalcpu"] = struct.pack("<i", count)
    assert hybrid_cpus.on_macos(lambda name: values.get(name, b"")) == expected


@pytest.mark.parametrize(("classes", "expected"), [([1] * 6 + [0] * 10, 6), ([0] * 8, 8), ([], 0)])
def test_windows(classes, expected):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 0, each) for each in classes)
    assert hybrid_cpus.on_windows(records) == expected
