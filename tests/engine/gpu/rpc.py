"""ggml's RPC backend, which the engine takes for a GPU. Run as a script, this is its server.

A server has no authentication and takes one client at a time, so each is a test's own, on loopback.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from dataclasses import dataclass

# The library is only the messenger, so it need not be optimised.
FLAGS = ["-DGGML_RPC=ON", "-DGGML_RPC_RDMA=OFF", "-DCMAKE_BUILD_TYPE=None"]


@dataclass
class Server:
    address: str
    process: subprocess.Popen


def recipe(servers):
    from corral.engine.gpu.recipes import Recipe

    calls = [["ggml_backend_rpc_add_server", server.address] for server in servers]
    return Recipe("rpc", "rpc", target="ggml-rpc", flags=FLAGS, registrations=calls)


@contextlib.contextmanager
def serving(port, kernels, library, preload=None):
    """It computes with `kernels`, a folder of llama.cpp's for the CPU."""
    address = f"127.0.0.1:{port}"
    libraries = [*filter(None, [preload]), kernels / "libggml-cpu.so", library]
    command = [sys.executable, "-P", __file__, address, *libraries]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | {"GGML_NO_BACKTRACE": "1"}, **quiet) as process:
        try:
            _wait_for(process, port)
            yield Server(address, process)
        finally:
            process.kill()


def _wait_for(process, port):
    import psutil

    from tests.support.helpers import wait_until

    own = psutil.Process(process.pid)
    wait_until(lambda: any(link.laddr.port == port for link in own.net_connections()))


def _serve(address, *paths):
    *_, cpu, rpc = (ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL) for path in paths)
    cpu.ggml_backend_cpu_reg.restype = cpu.ggml_backend_reg_dev_get.restype = ctypes.c_void_p
    backend, one = ctypes.c_void_p(cpu.ggml_backend_cpu_reg()), ctypes.c_size_t(1)
    device = ctypes.c_void_p(cpu.ggml_backend_reg_dev_get(backend, ctypes.c_size_t(0)))
    rpc.ggml_backend_rpc_start_server(address.encode(), None, one, one, ctypes.byref(device))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
