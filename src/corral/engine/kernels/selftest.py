"""Checks that freshly built kernels multiply correctly. Runs as a script: a bad build may crash."""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

# ggml's number for each type of weight, and the error that its rounding explains.
_TYPES = {"F32": (0, 0.001), "F16": (1, 0.01), "Q8_0": (8, 0.03), "Q4_0": (2, 0.2)}
_TYPES |= {"Q4_K": (12, 0.2), "Q6_K": (14, 0.06)}
_WIDTH, _ROWS = 256, 16


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Ggml:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._context = self._call("init", _InitParams(32 << 20, None, False))

    def multiply(self, kind: int, weights: list[float], inputs: list[float]) -> list[float]:
        left, right = self._tensor(kind, weights), self._tensor(0, inputs)
        product = self._call("mul_mat", self._context, left, right)
        graph = self._call("new_graph", self._context)
        self._call("build_forward_expand", graph, product)
        self._call("graph_compute_with_ctx", self._context, graph, c_int(2))
        values = ctypes.cast(self._call("get_data", product), ctypes.POINTER(c_float))
        return [values[i] for i in range(_ROWS * len(inputs) // _WIDTH)]

    def multiply_repacked(self, suffix: str, rng: random.Random) -> list[float]:
        """Q4_K in the layout that only a loaded model has: 8 rows of one block, by 4 columns."""
        scales = struct.pack("16e", *(rng.random() for _ in range(16)))
        weights = scales + rng.randbytes(1152 - len(scales))
        values = (c_float * (4 * _WIDTH))(*(rng.uniform(-1, 1) for _ in range(4 * _WIDTH)))
        inputs, output = ctypes.create_string_buffer(1168), (c_float * 32)()
        self._call("quantize_mat_q8_K_4x8", values, inputs, c_int64(_WIDTH))
        self._call(
            f"gemm_q4_K_8x8_q8_K{suffix}", _WIDTH, output, c_size_t(8), weights, inputs, 4, 8
        )
        return list(output)

    def has(self, name: str) -> bool:
        return hasattr(self._library, f"ggml_{name}")

    def _tensor(self, kind: int, values: list[float]) -> c_void_p:
        width, rows = c_int64(_WIDTH), c_int64(len(values) // _WIDTH)
        tensor = self._call("new_tensor_2d", self._context, c_int(kind), width, rows)
        source, target = (c_float * len(values))(*values), self._call("get_data", tensor)
        self._call("quantize_chunk", c_int(kind), source, target, c_int64(0), rows, width, None)
        return tensor

    def _call(self, name: str, *arguments: Any) -> c_void_p:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))


def main(path: str) -> None:
    ggml, rng = _Ggml(path), random.Random(0)
    weights = [rng.uniform(-1, 1) for _ in range(_WIDTH * _ROWS)]
    # One input takes the kernels of decoding. Eleven take those of prefill, with a partial tile.
    for count in (1, 11):
        inputs = [rng.uniform(-1, 1) for _ in range(_WIDTH * count)]
        expected = [
            sum(weights[row * _WIDTH + i] * inputs[column * _WIDTH + i] for i in range(_WIDTH))
            for column in range(count)
            for row in range(_ROWS)
        ]
        for name, (kind, tolerance) in _TYPES.items():
            _compare(name, ggml.multiply(kind, weights, inputs), expected, tolerance)
    if ggml.has("gemm_q4_K_8x8_q8_K_generic"):
        fast, plain = (ggml.multiply_repacked(end, random.Random(0)) for end in ("", "_generic"))
        _compare("Repacked Q4_K", fast, plain, 0.001)


def _compare(name: str, found: list[float], expected: list[float], tolerance: float) -> None:
    pairs = zip(found, expected, strict=True)
    error = (sum((a - b) ** 2 for a, b in pairs) / sum(b * b for b in expected)) ** 0.5
    if not error < tolerance:
        sys.exit(f"{name} products are off by {error:.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
