import json
import os
import shutil
import signal as signals
import subprocess
import sys
from pathlib import Path

import pytest

import corral
from corral.core.errors import DownloadFailed, EngineError
from corral.core.progress import silent
from corral.engine.builds import source
from corral.engine.kernels import build
from corral.engine.kernels.build import Kernels
from corral.engine.process import usage
from corral.engine.process.process import Process
from tests.helpers import FRANCE, SMOL, corral_cli, worker_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a compiler"
)
ASK = ("run", SMOL, FRANCE, "--temperature", 0, "--max-tokens", 8)


def compile_library(target, code, *flags):
    target.unlink(missing_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", target, *flags]
    subprocess.run(command, input=code.encode(), check=True)


def assert_one_warning_then_silence(cause, env=None):
    first, second = corral_cli(*ASK, env=env), corral_cli(*ASK, env=env)
    assert "Paris" in first.stdout
    assert "Paris" in second.stdout
    (warning,) = first.stderr.splitlines()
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


def test_no_compiler(own_home):
    shutil.rmtree(own_home / "engines")
    assert_one_warning_then_silence("no C and C++ compiler", {"CXX": "no-such-compiler"})
    tuned = corral_cli("engine", "tune", env={"CXX": "no-such-compiler"})
    assert tuned.returncode == 1
    assert "compiler" in tuned.stderr


def test_no_network(own_home):
    shutil.rmtree(own_home / "engines")
    assert_one_warning_then_silence("could not be fetched", {"PIP_INDEX_URL": "http://127.0.0.1:1"})


def test_a_crash_on_load(own_home):
    crash = "__attribute__((constructor)) void crash(void) { __builtin_trap(); }"
    compile_library(Kernels(own_home).library, crash)
    assert_one_warning_then_silence("killed by SIG")


def test_kernels_that_compute_nothing_fail_the_self_test(home, tmp_path, monkeypatch):
    def broken_build(tree, build, progress):
        build.mkdir()
        real = Kernels(home).library
        idle = "int ggml_graph_compute_with_ctx(void) { return 0; }"
        flags = ("-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}")
        compile_library(build / "libggml-cpu.so", idle, *flags)
        return build

    monkeypatch.setattr(source, "fetch_source", lambda into, progress: into)
    monkeypatch.setattr(build, "compile_target", broken_build)
    built = Kernels(tmp_path)
    with pytest.raises(EngineError, match="products are off"):
        built.build(silent)
    assert built.library is None
    assert "self-test failed" in built.failure


def test_a_source_with_the_wrong_digest_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_download", lambda archive, progress: archive.write(b"<html>"))
    with pytest.raises(DownloadFailed, match="digest"):
        source.fetch_source(tmp_path, silent)
    assert not list(tmp_path.iterdir())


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
