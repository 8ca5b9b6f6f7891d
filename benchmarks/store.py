"""A 1 GB pull, and a listing of 500 models: python -m benchmarks.store"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corral.store.local import creation
from corral.store.store import Store
from tests.support.registry import running_registry
from tests.support.tiny import tiny_model

ROUNDS = 5
CORRAL = Path(sys.executable).with_name("corral")


def timed(command, env=None):
    """Its seconds, and its peak memory in MiB."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=os.environ | (env or {}), **quiet)
    peak_kib = 0
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            peak_kib = int(line.split()[1]) if line.startswith("VmHWM") else peak_kib
        time.sleep(0.01)
    assert process.returncode == 0, command
    return time.perf_counter() - start, peak_kib / 1024


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def pull(folder):
    store, large = Store(folder / "source"), tiny_model(folder, "llama")
    with large.open("ab") as file:
        while file.tell() < 10**9:
            file.write(os.urandom(1 << 20))
    env, ours, theirs = {"CORRAL_HOME": str(folder / "home")}, [], []
    with running_registry(folder) as registry:
        store.push(store.get(str(large)), name := f"{registry.host}/large")
        digest = subprocess.check_output(["sha256sum", large], text=True).split()[0]
        url = f"http://{registry.host}/v2/large/blobs/sha256:{digest}"
        for _ in range(ROUNDS):
            os.sync()
            theirs.append(
                timed(["sh", "-c", 'curl -so "$0" "$1" && sha256sum "$0"', large, url])[0]
            )
            large.unlink()
            os.sync()
            ours.append(timed([CORRAL, "pull", name], env))
            timed([CORRAL, "rm", name], env)
    seconds, peaks = zip(*ours, strict=True)
    print(
        f"pull: {spread(seconds)} s in {max(peaks):.0f} MiB; curl and sha256sum: {spread(theirs)} s"
    )
    print(f"ratio: {spread([a / b for a, b in zip(seconds, theirs, strict=True)])}")


def listing(folder):
    store = Store(folder / "many")
    model = store.get(str(tiny_model(folder, "llama")))
    for number in range(500):
        creation.create(store, f"model-{number}", model)
    env = {"CORRAL_HOME": str(folder / "many")}
    print(f"list: {spread([timed([CORRAL, 'list'], env)[0] for _ in range(ROUNDS)])} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        pull(Path(work))
        listing(Path(work))
