import contextlib
import ctypes
from pathlib import Path

import filelock
import platformdirs
import pytest

from corral.core.util.progress import silent
from corral.engine.kernels.build import Kernels, compile_target
from corral.store.downloads import engine_source as source
from tests.engine.gpu import rpc
from tests.engine.gpu.mirror import Mirror
from tests.support.helpers import compile_library, free_port


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """Makes a shared library of some C."""

    def make(name, code):
        path = tmp_path_factory.mktemp("lib") / name
        compile_library(path, code, "-w", f"-Wl,-soname,{name}")
        return path

    return make


@pytest.fixture(scope="session")
def nvml(compiled):
    path = compiled("libnvidia-ml.so.1", (Path(__file__).parent / "nvml.c").read_text())
    ctypes.CDLL(path)
    return path


@pytest.fixture
def driver(nvml, monkeypatch):
    """Gives this process and its children NVIDIA's driver, with these GPUs."""

    def install(*cards, cuda=13020):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml.parent))
        monkeypatch.setenv("TEST_NVML", "\n".join(cards))
        monkeypatch.setenv("TEST_CUDA", str(cuda))

    return install


@pytest.fixture
def mirror(monkeypatch):
    with Mirror().serving() as running:
        monkeypatch.setenv("CORRAL_GPU_MIRROR", f"{running.url}/whl")
        monkeypatch.setenv("PIP_INDEX_URL", f"{running.url}/simple")
        yield running


@pytest.fixture(scope="session")
def rpc_library(engine_source):
    """Built once per machine."""
    folder = platformdirs.user_cache_path("corral-tests") / f"rpc-{source.VERSION}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "bin/libggml-rpc.so").exists():
            compile_target(engine_source, folder, silent, "ggml-rpc", *rpc.FLAGS)
    return folder / "bin/libggml-rpc.so"


@pytest.fixture
def start_gpu(home, rpc_library):
    """Starts one of ggml's RPC servers."""
    with contextlib.ExitStack() as stack:

        def start(port=None, preload=None):
            kernels = Kernels(home).library.parent
            server = rpc.serving(port or free_port(), kernels, rpc_library, preload)
            return stack.enter_context(server)

        yield start
