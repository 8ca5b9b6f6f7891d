"""NVIDIA's packages as a toolkit. Its compiler is too large for CI, so a C module stands in."""

import shutil
import subprocess
import sys

import pytest

from corral.core.util.progress import silent
from corral.engine.gpu.assembly import _toolkit_flags
from corral.engine.kernels.build import compile_target

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a compiler"
)

# As ggml declares and links a backend that is loaded at run time.
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(backend C)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(backend MODULE backend.c)
target_link_libraries(backend PRIVATE -L${CUDAToolkit_ROOT}/lib/stubs cuda)
"""
CALL = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).ask())"


def test_a_backend_that_was_linked_with_no_driver_loads_the_real_one(tmp_path, compiled):
    nvcc = tmp_path / "compiler/nvidia/cu13/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.touch()
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "backend.c").write_text("int cuInit(int); int ask(void) { return cuInit(0); }")
    flags = _toolkit_flags(tmp_path / "compiler", tmp_path / "runtime")
    built = compile_target(tmp_path, tmp_path / "build", silent, "backend", *flags)
    driver = compiled("libcuda.so.1", "int cuInit(int flags) { return 42; }")
    command = [sys.executable, "-c", CALL, built / "libbackend.so"]
    ran = subprocess.run(command, env={"LD_LIBRARY_PATH": driver.parent}, capture_output=True)
    assert ran.stdout == b"42\n", ran.stderr
