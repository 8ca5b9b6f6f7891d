from types import SimpleNamespace

import psutil
import pytest

from corral.core.util.units import GIB
from corral.planner.hardware import free_ram_bytes, total_ram_bytes

CACHE = f"anon {GIB}\nshmem {GIB}\nactive_file {2 * GIB}\ninactive_file {4 * GIB}\n"
V1_CACHE = f"inactive_file 1\ntotal_active_file {2 * GIB}\ntotal_inactive_file {4 * GIB}\n"
V1 = {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 8 * GIB, "memory.stat": V1_CACHE}
V2 = {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": CACHE}


@pytest.mark.parametrize(
    ("line", "groups", "free", "total"),
    [
        ("", {}, 40, 64),
        ("0::/", {"": {"memory.max": "max"}}, 40, 64),
        ("0::/", {"": V2}, 6, 8),
        ("0::/pod/app", {"pod": V2, "pod/app": {"memory.max": 16 * GIB}}, 6, 8),
        ("0::/", {"": {"memory.max": GIB, "memory.current": 2 * GIB}}, 0, 1),
        ("4:memory:/docker/abc", {"memory": V1}, 6, 8),
        ("4:memory:/", {"memory": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, 40, 64),
    ],
)
def test_limits_bind_and_page_cache_is_free(tmp_path, monkeypatch, line, groups, free, total):
    host = SimpleNamespace(available=40 * GIB, total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line)
    for group, files in groups.items():
        folder = tmp_path / "sys/fs/cgroup" / group
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")
    assert (free_ram_bytes(tmp_path), total_ram_bytes(tmp_path)) == (free * GIB, total * GIB)
