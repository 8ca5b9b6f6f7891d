import pytest

from corral.planner.cores import usable_cores

V2 = {"proc/self/cgroup": "0::/pod/app"}
V1 = {"proc/self/cgroup": "3:memory:/\n2:cpu,cpuacct:/docker/abc"}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(32), 16),
        ({}, [0, 16], 1),
        ({}, [0, 1, 2], 3),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "400000 100000"}, range(32), 4),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000"}, range(32), 16),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, range(32), 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(32), 1),
        *(
            (
                V1
                | {
                    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota,
                    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
                },
                range(32),
                expected,
            )
            for quota, expected in [("400000", 4), ("-1", 16)]
        ),
    ],
)
def test_threads_follow_cores_affinity_and_quota(tmp_path, files, allowed, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    topology = {siblings.format(cpu): f"{cpu % 16},{cpu % 16 + 16}" for cpu in range(32)}
    for name, content in (topology | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_cores(tmp_path, set(allowed)) == expected
