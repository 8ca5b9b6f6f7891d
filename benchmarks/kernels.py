"""Each kernel against llama.cpp's, and against this CPU's limits: python -m benchmarks.kernels

Every figure is the best of several tries on all cores. Weights and caches come from memory.
"""

import ctypes
import math
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.tools import built_kernels
from corral.engine.kernels import custom
from corral.engine.kernels.ggml import Ggml
from corral.engine.kernels.toolchain import c_compiler
from corral.planner.cores import usable_cores

THREADS, TRIES = usable_cores(), 7
WIDTH, CELLS, HEADS, KV_HEADS, HEAD = 2048, 4096, 32, 8, 128
TOKENS = (1, 2, 4, 8, 512)
# More than any cache holds.
STREAMED_BYTES = 256 << 20
normal = np.random.default_rng(0).standard_normal


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_limits():
    """Rates by the functions of limits.c: multiply-adds a second, or bytes for `stream`."""
    with tempfile.TemporaryDirectory() as work:
        code, built = Path(__file__).with_name("limits.c"), f"{work}/limits.so"
        flags = ["-O2", "-march=native", "-shared", "-fPIC", f"-I{custom.SOURCES}"]
        subprocess.run([*c_compiler(), *flags, code, "-o", built], check=True)
        library = ctypes.CDLL(built)
    memory = np.ones((THREADS, STREAMED_BYTES // 4), np.float32)
    calls = {name: [[ctypes.c_long(10**7)]] * THREADS for name in ("bytes", "shorts", "floats")}
    calls["stream"] = [[part.ctypes, ctypes.c_long(part.nbytes)] for part in memory]

    def rate(function, arguments):
        function.restype, start = ctypes.c_double, time.perf_counter()
        return sum(pool.map(lambda some: function(*some), arguments)) / (
            time.perf_counter() - start
        )

    with ThreadPoolExecutor(THREADS) as pool:
        return {
            name: max(rate(getattr(library, name), arguments) for _ in range(3 * TRIES))
            for name, arguments in calls.items()
        }


def copies(ggml, kind, shape):
    sample = ggml.bytes_of(ggml.tensor(kind, normal((64, shape[-1]))))
    size = len(sample) * math.prod(shape[:-1]) // 64
    tensors = [ggml.empty(kind, shape) for _ in range(STREAMED_BYTES // size)]
    for tensor in tensors:
        ggml.bytes_of(tensor).reshape(-1, len(sample))[:] = sample
    return tensors, size


def products(ggml, kind):
    """For each count of tokens: the nodes, and the multiply-adds and bytes of each."""
    matrices, size = copies(ggml, kind, (WIDTH, WIDTH))
    for tokens in TOKENS:
        columns = ggml.tensor("F32", normal((tokens, WIDTH)))
        nodes = [ggml.matmul(matrix, columns) for matrix in matrices[: 2 if tokens > 8 else None]]
        yield nodes, tokens * WIDTH**2, size


def attentions(ggml, kind):
    caches, size = copies(ggml, kind, (1, CELLS, KV_HEADS, HEAD))
    for tokens, layers in zip(TOKENS, (len(caches) // 2, 4, 2, 2, 1), strict=True):
        queries = ggml.tensor("F32", normal((1, tokens, HEADS, HEAD)))
        mask = ggml.tensor("F16", np.zeros((tokens, CELLS)))
        nodes = [ggml.attention(queries, *caches[2 * i : 2 * i + 2], mask) for i in range(layers)]
        yield nodes, 2 * tokens * CELLS * HEADS * HEAD, 2 * size


def row(library, name, limits):
    operation, kind = name.split()
    widened = kind == "Q8_0" and "vnni" not in Path("/proc/cpuinfo").read_text()
    peak = limits["shorts" if operation == "attention" or "F16" in kind or widened else "bytes"]
    cells = []
    with Ggml(library) as ggml:
        for nodes, work, size in (products if operation == "matmul" else attentions)(ggml, kind):
            graph, best = ggml.graph(*nodes), {}
            for enabled, tries in ((False, 3), (True, TRIES)):
                ggml.enable(name, enabled)
                times = (seconds(lambda g=graph: ggml.run(g, THREADS)) for _ in range(tries))
                best[enabled] = min(times) / len(nodes)
            share = max(work / peak, size / limits["stream"]) / best[True]
            gain = best[False] / best[True]
            cells.append(f"{work / best[True] / 1e9:.0f}, {share:.0%}, {gain:.1f}×")
    return f"| {name} | {' | '.join(cells)} |"


def main():
    kernels, limits = built_kernels(), measure_limits()
    names = sys.argv[1:] or [x for x in kernels.own if x.startswith(("matmul", "attention"))]
    peaks = ", ".join(f"{limits[name] / 1e9:.0f}" for name in ("bytes", "shorts", "floats"))
    lines = [
        f"Memory gives {limits['stream'] / 1e9:.0f} GB/s. In bytes, 16-bit integers and floats, "
        f"the cores do {peaks} billion multiply-adds a second.",
        "",
        f"| Tokens | {' | '.join(map(str, TOKENS))} |",
        "|---|" + "--:|" * len(TOKENS),
        *(row(kernels.library, name, limits) for name in names),
    ]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
