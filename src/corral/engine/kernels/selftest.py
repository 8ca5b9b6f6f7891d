"""Checks freshly built kernels. Runs in a process of its own, since a bad build may crash.

`ggml LIBRARY` checks llama.cpp's products, `list LIBRARY` names Corral's own kernels, and
`kernel LIBRARY NAME` checks one of those against llama.cpp's.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corral.engine.kernels.ggml import Ggml, Tensor

# For each type of weight, the error that its rounding explains.
_ROUNDING = {"F32": 0.001, "F16": 0.01, "Q8_0": 0.03, "Q4_0": 0.2, "Q4_K": 0.2, "Q6_K": 0.06}
# Two correct kernels differ this much, at most, by rounding their inputs differently.
_DIFFERENCE = 0.02
_THREADS = 2
_random = np.random.default_rng(0).standard_normal


def kernel_names(ggml: Ggml) -> list[str]:
    name_of = ggml.library.corral_kernel_name
    name_of.restype = ctypes.c_char_p
    return [name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count()))]


def _check_ggml(ggml: Ggml) -> None:
    weights = _random((16, 256))
    # One column takes the kernels of decoding. Eleven take those of prefill, with a partial tile.
    for columns in (_random((1, 256)), _random((11, 256))):
        for kind, tolerance in _ROUNDING.items():
            product = ggml.product(ggml.tensor(kind, weights), ggml.tensor("F32", columns))
            found = ggml.compute(product, _THREADS)
            _compare(f"{kind} products", found, columns @ weights.T, tolerance)


def _check_kernel(ggml: Ggml, name: str) -> None:
    operation, kind = name.split()
    for node in (_products if operation == "product" else _attentions)(ggml, kind):
        results = []
        for enabled in (True, False):
            ggml.enable(name, enabled)
            results.append(ggml.compute(node, _THREADS))
        _compare("Its results", results[0], results[1], _DIFFERENCE)


def _products(ggml: Ggml, kind: str) -> Iterator[Tensor]:
    weights = ggml.tensor(kind, _random((2, 37, 512)))
    for tokens in (1, 33, 34, 35):
        columns = _random((2, tokens, 512))
        yield ggml.product(weights, ggml.tensor("F32", columns))
        experts = ggml.tensor("I32", _random((tokens, 2)).argsort())
        yield ggml.product(weights, ggml.tensor("F32", columns.swapaxes(0, 1)), experts)


def _attentions(ggml: Ggml, kind: str) -> Iterator[Tensor]:
    keys, values = (ggml.tensor(kind, _random((1, 150, 2, 64))) for _ in range(2))
    sinks = ggml.tensor("F32", _random(6))
    for tokens, heads in ((1, 2), (1, 4), (2, 6), (45, 6)):
        seen = np.tri(tokens, 150, 140 - tokens, dtype=bool)
        mask = ggml.tensor("F16", np.where(seen, 0, -np.inf))
        queries = ggml.tensor("F32", _random((1, tokens, heads, 64)))
        yield ggml.attention(queries, keys, values, mask)
        yield ggml.attention(queries, keys, values, mask, sinks if heads == 6 else None, cap=2)


def _compare(what: str, found: NDArray[Any], expected: NDArray[Any], tolerance: float) -> None:
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    if not error < tolerance:
        sys.exit(f"{what} are off by {error:.1%}")


def main(command: str, library: str, name: str = "") -> None:
    with Ggml(Path(library), 64 << 20) as ggml:
        if command == "ggml":
            _check_ggml(ggml)
        elif command == "list":
            print(*kernel_names(ggml), sep="\n")
        else:
            _check_kernel(ggml, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
