"""Times a library's attention both ways, as `flash.py` asks, in a process of its own."""

from __future__ import annotations

import math
import sys
import time
from ctypes import c_float
from pathlib import Path

import numpy as np

from corral.engine.kernels.ggml import Ggml, Tensor
from corral.planner import defaults

# A turn reads this many tokens and writes that many, in a chat that fills the usual context.
_READ, _WRITTEN, _CELLS = 512, 256, defaults.CONTEXT
# The smallest batch that llama.cpp treats as it does a whole prompt.
_BATCH = 64
_TRIES = 3


def _nodes(ggml: Ggml, tokens: int, heads: int, kv_heads: int, length: int) -> list[Tensor]:
    """Attention as llama.cpp builds it: in one step, and in three."""

    def filled(kind: str, *shape: int) -> Tensor:
        tensor = ggml.empty(kind, shape)
        ggml.bytes_of(tensor).view({"F16": np.float16, "F32": np.float32}[kind])[:] = 0
        return tensor

    queries = filled("F32", 1, tokens, heads, length)
    keys, values = (filled("F16", 1, _CELLS, kv_heads, length) for _ in range(2))
    flash = ggml.attention(queries, keys, values, filled("F16", tokens, _CELLS))
    scores = ggml.matmul(ggml.by_head(keys), ggml.by_head(queries))
    softmax = ggml.make(
        "soft_max_ext", scores, filled("F32", tokens, _CELLS), c_float(1), c_float()
    )
    transposed = filled("F16", 1, kv_heads, length, _CELLS)
    return [flash, ggml.matmul(transposed, Tensor(softmax, scores.shape))]


def main(library: Path, heads: int, kv_heads: int, length: int, threads: int) -> None:
    turn = np.zeros(2)
    with Ggml(library) as ggml:
        for tokens, times in ((1, _WRITTEN), (_BATCH, _READ / _BATCH)):
            graphs = [ggml.graph(node) for node in _nodes(ggml, tokens, heads, kv_heads, length)]
            best = [math.inf, math.inf]
            for way in (0, 1) * _TRIES:
                start = time.perf_counter()
                ggml.run(graphs[way], threads)
                best[way] = min(best[way], time.perf_counter() - start)
            turn += np.multiply(best, times)
    print(*turn, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
