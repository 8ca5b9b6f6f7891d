"""From the first run to a crash, on a real backend that is not the CPU's: ggml's RPC.

The mirror's CUDA wheel is the installed one with that backend, and it needs a runtime library.
"""

import importlib.util
import json
import math
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

import corral
from corral.core.configuration.config import Config
from corral.core.errors import EngineError
from corral.core.util.progress import silent
from corral.engine.builds.engines import Engines
from corral.engine.gpu import installer, selftest
from corral.engine.gpu.hardware.card import Card
from corral.engine.gpu.recipes import System, recipes_for
from corral.engine.hooks.build import HOOKS
from corral.store.local import creation
from corral.store.local.package import Package
from corral.store.store import Store
from tests.engine.gpu import rpc
from tests.engine.gpu.mirror import zipped
from tests.support.helpers import (
    FRANCE,
    SMOL,
    corral_cli,
    serving,
    succeeding,
    wait_until,
    worker_of,
)
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")

ASK = ("run", SMOL, FRANCE, "--temperature", 0, "--max-tokens", 8)
PROMPT = list(range(40, 240))
ADDED_TO_INIT = """
import ctypes, os
from . import xllamacpp as _extension
ctypes.CDLL("libcublas.so.13").is_the_tests
with open(os.environ["TEST_STARTS"], "a") as _log:
    _log.write(".")
_rpc = ctypes.CDLL(os.environ["TEST_RPC_LIBRARY"])
_rpc.ggml_backend_rpc_add_server.restype = ctypes.c_void_p
for _address in os.environ["TEST_RPC"].split():
    _backend = ctypes.c_void_p(_rpc.ggml_backend_rpc_add_server(_address.encode()))
    ctypes.CDLL(_extension.__file__).ggml_backend_register(_backend)
"""


@pytest.fixture(scope="module")
def wheel():
    package = Path(importlib.util.find_spec("xllamacpp").origin).parent
    files = {f"xllamacpp/{path.name}": path.read_bytes() for path in package.glob("*.*")}
    files["xllamacpp/__init__.py"] += ADDED_TO_INIT.encode()
    return zipped(files)


@dataclass
class Machine:
    gpus: list
    starts: Path
    """Has a character for each process that has loaded the GPU's wheel."""


@pytest.fixture
def machine(wheel, mirror, driver, start_gpu, rpc_library, compiled, tmp_path, monkeypatch):
    """Makes a machine with GPUs of that many free MiB, and with nothing of CUDA but the driver."""
    monkeypatch.setenv("CXX", "no-such-compiler")
    mirror.publish("cu132", wheel)
    (recipe,) = recipes_for(
        "cuda", [Card("NVIDIA", "", architecture="8.9", cuda=(13, 2))], System(glibc=(9,))
    )
    library = compiled("libcublas.so.13", "int is_the_tests;").read_bytes()
    for project, version in recipe.runtime.items():
        files = {"nvidia/cu13/lib/libcublas.so.13": library} if "cublas" in project else {"a": b""}
        mirror.publish_package(project, version, zipped(files))

    def make(*free, preload=None):
        gpus, starts = [start_gpu(preload=preload) for _ in free], tmp_path / "starts"
        # The engine describes each by its address.
        driver(*(f"8.9 16000 {mib} {gpu.address}" for mib, gpu in zip(free, gpus, strict=True)))
        monkeypatch.setenv("TEST_RPC", " ".join(gpu.address for gpu in gpus))
        monkeypatch.setenv("TEST_RPC_LIBRARY", str(rpc_library))
        monkeypatch.setenv("TEST_STARTS", str(starts))
        return Machine(gpus, starts)

    return make


def status_of(model):
    handle = model._async._handle
    return handle.runtime.status().of(handle.spec)


def scored(model, **options):
    reply = model.complete(PROMPT, temperature=0, max_tokens=6, logprobs=0, **options)
    return reply, [(token.id, pytest.approx(token.logprob, abs=0.05)) for token in reply.tokens]


def test_the_first_run_uses_the_gpu_and_later_ones_ask_nothing(machine, mirror, own_home):
    made = machine(8000)
    assert json.loads(succeeding("fit", SMOL, "--json").stdout)["gpu_layers"] == 31
    assert not mirror.seen
    first = succeeding(*ASK)
    assert "Paris" in first.stdout
    assert mirror.downloads == {"xllamacpp", "nvidia_cublas", "nvidia_cuda_runtime"}
    assert "Downloading xllamacpp-" in first.stderr
    assert "MiB)" in first.stderr
    assert "runs on" not in first.stderr

    mirror.seen.clear()
    made.starts.write_text("")
    with serving(own_home, "--model", SMOL) as server:
        assert f"runs on: {made.gpus[0].address}." in server.log.read_text()
        assert "Paris" in succeeding(*ASK).stdout
        (row,) = json.loads(succeeding("ps", "--json").stdout)
    assert (row["engine"], row["device"], row["slowdown"]) == ("gpu", made.gpus[0].address, None)
    assert row["vram_bytes"] > 0
    # The worker, and no probe.
    assert (made.starts.read_text(), mirror.seen) == (".", [])

    shown = succeeding("engine").stdout
    assert "compute capability 8.9" in shown
    assert "cu132" in shown
    succeeding("engine", "rm", "gpu")
    off = succeeding(*ASK, env={"CORRAL_GPU_INSTALL": "0"})
    (line,) = off.stderr.splitlines()
    assert ("Paris" in off.stdout, "runs on: CPU" in line, "gpu_install" in line) == (True,) * 3


def test_a_split_a_part_and_the_cache_give_the_cpus_results(machine, tmp_path, driver, caplog):
    path = tiny_model(tmp_path, "llama", width=256)
    made = machine(8000, 8000)
    with corral.load(path, gpu_layers=0, slots=2) as model:
        assert (status_of(model).device, status_of(model).vram_bytes) == ("CPU", 0)
        expected = scored(model, cache=False)[1]
    settings = {"tensor_split": [1, 1], "slots": 2, "ctx": 1024}
    with corral.load(path, **settings) as model:
        assert status_of(model).device == " and ".join(gpu.address for gpu in made.gpus)
        assert all(worker_of(model).plan.tensor_split)
        assert len(worker_of(model).engine.hooks) == len(HOOKS)
        reply, found = scored(model)
        assert (found, reply.usage.cached_tokens) == (expected, 0)
    with corral.load(path, **settings) as model:
        reply, found = scored(model)
        assert (found, reply.usage.cached_tokens) == (expected, len(PROMPT) - 1)

    # Another program has taken nearly all of both.
    driver(*(f"8.9 16000 {mib} {g.address}" for mib, g in zip((100, 805), made.gpus, strict=True)))
    plan = corral.fit(path, slots=2)
    with corral.load(path, slots=2) as model:
        worker = worker_of(model)
        assert 0 < worker.plan.gpu_layers == plan.gpu_layers < worker.plan.layers
        assert worker.engine.kernels
        assert scored(model, cache=False)[1] == expected
    assert f"{made.gpus[1].address} ({plan.gpu_layers} of 7 layers) and CPU" in caplog.text
    assert "holds only a part" in caplog.text


def test_sampling_on_the_device_and_then_a_crash(machine, tmp_path, start_gpu, monkeypatch):
    path, (gpu,) = tiny_model(tmp_path, "llama"), machine(8000).gpus
    with corral.load(path, slots=2) as model:
        worker, sent = worker_of(model), []
        assert worker.device_sampling.least_tokens > 0
        worker.device_sampling.least_tokens = math.inf
        expected = model.complete("Hello", temperature=0, max_tokens=20).text
        worker.device_sampling.least_tokens, call = 1, worker.call

        def noting(route, body=None, *others, **options):
            sent.append("backend_sampling" in (body or ()))
            return call(route, body, *others, **options)

        monkeypatch.setattr(worker, "call", noting)
        assert model.complete("Hello", choices=["yes"]).text == "yes"
        assert model.complete("Hello", logprobs=1, max_tokens=3).tokens[0].logprob < 0
        assert not any(sent)
        assert model.complete("Hello", temperature=0, max_tokens=20).text == expected
        assert len({model.complete("Hello", max_tokens=20).text for _ in range(2)}) == 2
        assert sum(sent) == 3

        gpu.process.kill()
        with pytest.raises(corral.EngineError):
            model.complete("Again", max_tokens=5)
        assert model.complete("Hello", temperature=0, max_tokens=20).text == expected
        assert (status_of(model).engine, status_of(model).device) == ("native", "CPU")
        assert "The engine `gpu` failed" in status_of(model).slowdown
    # Neither the CPU's kernels nor the GPU's engine are given up for that.
    start_gpu(int(gpu.address.partition(":")[2]))
    with corral.load(path, slots=2) as model:
        assert status_of(model).device == gpu.address
        for _ in range(2):
            crashed = worker_of(model).process
            crashed.kill("It broke.")
            wait_until(lambda: status_of(model) is None)
            model.tokenize("Hello")
        assert "crashed twice in a row. It broke." in status_of(model).slowdown
        assert (worker_of(model).engine.name, status_of(model).device) == ("native", "CPU")


def test_a_gpu_that_computes_wrongly_is_refused_once(machine, compiled, mirror):
    made = machine(8000, preload=compiled("libwrong.so", "void ggml_compute_forward_rope() {}"))
    first = succeeding(*ASK)
    assert "Paris" in first.stdout
    line = first.stderr.splitlines()[-1]
    assert "runs on: CPU" in line
    assert "its results differ from the CPU's" in line
    mirror.seen.clear()
    made.starts.write_text("")
    assert succeeding(*ASK).stderr.splitlines() == [line]
    assert (made.starts.read_text(), mirror.seen) == ("", [])
    asked = corral_cli("engine", "install", "CUDA")
    assert (asked.returncode, "cu132: on 127.0.0.1" in asked.stderr) == (1, True)


def test_a_compiled_backend_takes_over_from_the_cpu(
    driver, start_gpu, monkeypatch, tmp_path, own_home
):
    path, gpu = tiny_model(tmp_path, "llama"), start_gpu()
    driver(f"8.9 16000 8000 {gpu.address}")
    only = [rpc.recipe([gpu])]
    monkeypatch.setattr(installer, "recipes_for", lambda backend, *_: only * (backend == "cuda"))
    engines = Engines(own_home, Config().settings)

    def compiling():
        commands = (
            (p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"])
        )
        return [process for process, command in commands if f"--build {own_home}" in command]

    with corral.load(path, slots=1) as model:
        assert "being built in the background" in status_of(model).slowdown
        expected = scored(model)[1]
        cmake = wait_until(compiling, 540)[0]
        assert (cmake.nice(), os.getsid(cmake.pid)) == (19, os.getsid(cmake.ppid()))
        assert os.sched_getscheduler(cmake.pid) == os.SCHED_IDLE
        wait_until(lambda: engines.gpu.record != installer.Outcomes(), 540)
        assert engines.gpu.record.failures == {}
        assert scored(model)[1] == expected
        assert (status_of(model).device, status_of(model).slowdown) == (gpu.address, None)
    assert [*engines.gpu.root.glob("builds/*")] == [engines.gpu.record.build.plugin.parent]

    # An integrated GPU must also beat the CPU.
    first, on_cpu, _ = engines.chain()
    monkeypatch.setattr(selftest, "usable_gpus", lambda found: [replace(found[-1], kind="igpu")])
    seconds = iter([1, 1, 4, 2])
    timed = selftest._turn_seconds

    async def clocked(worker):
        assert await timed(worker) > 0
        return next(seconds)

    monkeypatch.setattr(selftest, "_turn_seconds", clocked)
    with pytest.raises(EngineError, match="measured 50% of the CPU's speed"):
        selftest.check(first, on_cpu, own_home, must_be_faster=True)

    moved = shutil.move(own_home, tmp_path / "moved")
    assert Engines(moved, Config().settings).chain()[0].build.plugin.is_relative_to(moved)


def test_fit_and_a_load_agree_on_a_packaged_num_gpu(own_home, tmp_path):
    store = Store(own_home)
    base = store.get(str(tiny_model(tmp_path, "llama")))
    creation.create(store, "packaged", base, Package(settings={"gpu_layers": 99}))
    assert (corral.fit("packaged").fits, corral.fit("packaged").gpu_layers) == (True, 0)
    with corral.load("packaged") as model:
        assert model.info.device == "CPU"
    for use in (corral.fit, corral.load):
        with pytest.raises(corral.Unsupported, match="gpu_layers is 99"):
            use("packaged", gpu_layers=99)


def test_with_no_gpu_there_is_nothing_to_install():
    done = corral_cli("engine", "install")
    assert (done.returncode, "no GPU was found" in done.stderr) == (1, True)


def test_tuning_tries_the_kernels_again_beside_a_gpu_that_went_without(machine, own_home):
    machine(8000)
    succeeding("engine", "install")
    engines = Engines(own_home, Config().settings)
    engines.gpu.amend(lambda build: replace(build, takes_kernels=False), silent)
    assert (engines.chain()[0].name, engines.chain()[0].kernels) == ("gpu", None)
    succeeding("engine", "tune")
    assert (engines.chain()[0].name, len(engines.chain()[0].hooks)) == ("gpu", len(HOOKS))
    assert engines.chain()[0].kernels == engines.kernels.library
