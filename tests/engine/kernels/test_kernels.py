import json
import os
import shutil
import signal as signals
import sys
import time
from pathlib import Path

import pytest

import corral
from corral.core.configuration.settings import LoadSettings, Settings
from corral.core.errors import EngineError
from corral.core.util.progress import silent
from corral.core.util.units import MIB
from corral.engine.builds import background
from corral.engine.builds.engines import Engines
from corral.engine.builds.forecast import describe_cpu
from corral.engine.builds.probe import probe_wheel
from corral.engine.hooks.build import HOOKS
from corral.engine.kernels import build, custom, flash
from corral.engine.kernels.build import Kernels
from corral.engine.kernels.toolchain import Toolchain
from corral.engine.kernels.tools import run_module
from corral.engine.process import usage
from corral.engine.process.process import Process
from corral.gguf.header import read_header
from corral.planner.fit import Parts
from corral.store.downloads import engine_source as source
from corral.store.local.files import used_bytes
from tests.support.helpers import (
    FRANCE,
    MINILM,
    SMOL,
    ask_engine,
    compile_library,
    corral_cli,
    failing,
    wait_until,
    worker_of,
)

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a compiler"
)
has_own_kernels = pytest.mark.skipif(
    sys.platform != "linux" or "avx2" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX2"
)
ASK = ("run", SMOL, FRANCE, "--temperature", 0, "--max-tokens", 8)


def assert_one_warning_then_silence(cause, env=None):
    first, second = corral_cli(*ASK, env=env), corral_cli(*ASK, env=env)
    assert "Paris" in first.stdout
    assert "Paris" in second.stdout
    (warning,) = first.stderr.replace("Testing the engine's hooks\n", "").splitlines()
    assert "stock kernels" in warning
    assert cause in warning
    assert second.stderr == ""
    assert cause in corral_cli("engine").stdout


def test_native_kernels_bring_the_cpus_own_features(home):
    report = json.loads(corral_cli("engine", "--json").stdout)
    assert report["engine"] == "native"
    assert ("AVX512" in report["features"]) == ("avx512f" in Path("/proc/cpuinfo").read_text())
    stock = json.loads(corral_cli("engine", "--json", env={"CORRAL_NATIVE": "off"}).stdout)
    assert stock["engine"] == "stock"
    assert "AVX512" not in stock["features"]


def test_the_setting_turns_the_build_off(own_home):
    shutil.rmtree(own_home / "engines")
    assert corral_cli(*ASK, env={"CORRAL_NATIVE": "0"}).stderr == ""
    assert Kernels(own_home).untried


def test_no_network(own_home, monkeypatch):
    shutil.rmtree(own_home / "engines")
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:1")
    assert "being built in the background" in corral_cli(*ASK).stderr
    kernels = Kernels(own_home)
    wait_until(lambda: kernels.failure and not background.progress_of(kernels.folder))
    assert_one_warning_then_silence("connection to 127.0.0.1 failed")
    assert "connection to 127.0.0.1 failed" in failing("engine", "tune")


@pytest.mark.timeout(1800)
def test_a_machine_with_no_compiler_answers_at_once_and_then_moves_to_our_kernels(
    own_home, tmp_path, monkeypatch
):
    """It fetches Zig, and takes some minutes."""
    shutil.rmtree(own_home / "engines")
    (empty := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(empty))
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    engines, greedy = Engines(own_home, Settings()), {"temperature": 0, "max_tokens": 7}
    with corral.load(SMOL, threads=2) as model:
        first = model.chat(FRANCE, **greedy).text
        assert (worker_of(model).engine.name, engines.kernels.library) == ("stock", None)
        wait_until(lambda: background.progress_of(engines.kernels.folder))
        while background.progress_of(engines.kernels.folder):
            time.sleep(1)
        assert engines.kernels.failure is None
        assert model.chat(FRANCE, **greedy).text == first
        engine = worker_of(model).engine
        # The engine throws and catches here, beside Zig's own C++ library.
        with pytest.raises(corral.InvalidRequest):
            ask_engine(model, "/completion", {"prompt": "a", "grammar": "root ::= ("})
        assert model.chat(FRANCE, **greedy).text == first
    assert (engine.name, set(engine.own_kernels)) == ("native", set(custom.expected()))
    assert {library.stem for library in engine.hooks} == set(HOOKS)
    assert "OPENMP" in probe_wheel(engine.kernels).features
    assert used_bytes(own_home / "engines") < 50 * MIB


def test_a_crash_on_load(own_home):
    crash = "__attribute__((constructor)) void crash(void) { __builtin_trap(); }"
    compile_library(Kernels(own_home).library, crash)
    assert_one_warning_then_silence("killed by SIG")


def test_kernels_that_compute_nothing_fail_the_self_test(home, tmp_path, monkeypatch):
    def broken_build(tree, build, progress, tools):
        build.mkdir()
        real = Kernels(home).library
        idle = "int ggml_backend_graph_compute(void) { return 0; }"
        flags = ("-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}")
        compile_library(build / "libggml-cpu.so", idle, *flags)
        return build

    monkeypatch.setattr(source, "fetch_source", lambda into, progress: into)
    monkeypatch.setattr(build, "compile_target", broken_build)
    built = Kernels(tmp_path)
    with pytest.raises(EngineError, match="matmuls are off"):
        built.build(Toolchain(built.folder, Settings(), silent), silent)
    assert built.library is None
    assert "self-test failed" in built.failure


@pytest.mark.parametrize(("signal", "times"), [("SIGSEGV", 1), ("SIGTERM", 2)])
def test_a_stray_signal_in_a_load_does_not_condemn_the_kernels(
    own_home, monkeypatch, signal, times
):
    load, left = Process._load, iter(range(times))

    async def signalled(self, engine, launch):
        if next(left, None) is not None:
            os.kill(self.pid, getattr(signals, signal))
        await load(self, engine, launch)

    monkeypatch.setattr(Process, "_load", signalled)
    with corral.load(SMOL) as model:
        assert worker_of(model).engine.name == ("native" if times == 1 else "stock")
    assert Kernels(own_home).library


def test_the_kv_cache_takes_memory_only_as_it_fills(home):
    with corral.load(SMOL, ctx=8192, slots=8) as model:
        worker = worker_of(model)
        model.chat(FRANCE, max_tokens=2)
        assert usage.private_bytes(worker.process.family) < worker.plan.devices[0].kv_bytes / 4


def rebuilt(home, engine_source, folder, monkeypatch, changes):
    """Builds changed copies of Corral's sources, on top of llama.cpp's finished kernels."""
    working = Kernels(home).library

    def finished_build(tree, build, progress, tools):
        build.mkdir()
        for file in working.parent.glob("libggml*"):
            (build / file.name).symlink_to(file)
        return build

    sources = shutil.copytree(custom.SOURCES, folder / "sources")
    for name, old, new in changes:
        text = (sources / name).read_text()
        assert old in text
        (sources / name).write_text(text.replace(old, new))
    monkeypatch.setattr(custom, "SOURCES", sources)
    monkeypatch.setattr(source, "fetch_source", lambda into, progress: engine_source)
    monkeypatch.setattr(build, "compile_target", finished_build)
    built = Kernels(folder)
    built.build(Toolchain(built.folder, Settings(), silent), silent)
    assert built.folder.name != working.parents[1].name
    return built


@has_own_kernels
def test_a_kernel_that_is_wrong_or_crashes_is_left_out_alone(
    home, engine_source, tmp_path, monkeypatch, caplog
):
    names = Kernels(home).own
    changes = [
        (
            "attention.c",
            "// A sink is",
            "if (a->keys->type == GGML_TYPE_Q8_0) __builtin_trap(); //",
        ),
        ("matmul_blocks.c", "BYTES, 16, 31", "BYTES, 15, 31"),
    ]
    built = rebuilt(home, engine_source, tmp_path, monkeypatch, changes)
    broken = {"attention Q8_0", "matmul Q5_0"} & set(names)
    assert set(names) - set(built.own) == broken
    assert built.library.name == custom.LIBRARY
    assert len(caplog.records) == len(broken)
    assert "`attention Q8_0` is left to llama.cpp" in caplog.text
    assert "killed by SIG" in caplog.text


@has_own_kernels
def test_llama_cpps_kernels_outlive_a_library_that_does_not_compile(
    home, engine_source, tmp_path, monkeypatch, caplog
):
    changes = [("library.h", "#pragma once", "#error")]
    built = rebuilt(home, engine_source, tmp_path, monkeypatch, changes)
    assert (built.library.name, built.own) == ("libggml-cpu.so", ())
    assert "did not compile" in caplog.text


@has_own_kernels
def test_every_kernel_passes_its_self_test_and_is_reported(home):
    listed = run_module("selftest", "it failed", "list", Kernels(home).library)
    assert list(Kernels(home).own) == listed == list(custom.expected())
    report = json.loads(corral_cli("engine", "--json").stdout)
    assert report["own_kernels"]["attention"] == ["F16", "Q8_0"]


def test_no_library_is_taken_from_the_current_folder(home, tmp_path, monkeypatch):
    for name in ("libgomp.so.1", "libomp.so.5", "libstdc++.so.6"):
        (tmp_path / name).write_text("Not a library, so a try to load it fails.")
    monkeypatch.chdir(tmp_path)
    assert probe_wheel(Kernels(home).library).cpu_only


@has_own_kernels
@pytest.mark.parametrize("model", [SMOL, MINILM])
def test_fit_before_the_first_build_is_the_plan_after_it(own_home, monkeypatch, model):
    corral.pull(model, progress=False)
    monkeypatch.setenv("CORRAL_MEMORY_LIMIT", "4GiB")
    monkeypatch.setattr("corral.engine.builds.forecast.attention_seconds", lambda *_: [2, 1])
    after = corral.fit(model)
    shutil.rmtree(own_home / "engines")
    assert corral.fit(model).ram_bytes == after.ram_bytes
    assert Kernels(own_home).untried
    monkeypatch.setenv("CORRAL_NATIVE", "0")
    assert corral.fit(model).ram_bytes > after.ram_bytes


@has_own_kernels
def test_flash_attention_is_timed_once_and_only_where_our_kernel_is_not(own_home, monkeypatch):
    shutil.rmtree(own_home / "engines" / "attention", ignore_errors=True)
    engines, parts = Engines(own_home, Settings()), Parts((read_header(corral.pull(SMOL).path),))
    native, stock = engines.chain()

    def speedup(engine, **settings):
        return describe_cpu(engines, engine, parts, LoadSettings(**settings)).flash_speedup

    assert speedup(native) is None
    assert speedup(stock, flash_attention=True) is None
    measured = speedup(stock)
    assert measured > 0
    monkeypatch.setattr(flash, "run_module", None)
    assert speedup(stock) == measured


@pytest.mark.parametrize(
    ("seconds", "flash_attention"), [([2, 1], False), ([1, 2], True), (None, True)]
)
def test_a_load_follows_the_timing(own_home, monkeypatch, seconds, flash_attention):
    def timing(*_):
        if not seconds:
            raise EngineError("it crashed")
        return seconds

    shutil.rmtree(own_home / "engines" / "attention", ignore_errors=True)
    monkeypatch.setenv("CORRAL_NATIVE", "0")
    monkeypatch.setattr(flash, "run_module", timing)
    with corral.load(SMOL, ctx=1024) as model:
        assert worker_of(model).plan.flash_attention == flash_attention
        assert "Paris" in model.chat(FRANCE, temperature=0, max_tokens=8).text
