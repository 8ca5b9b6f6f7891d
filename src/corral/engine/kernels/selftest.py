"""Checks freshly built kernels. Runs in a process of its own, since a bad build may crash.

`ggml LIBRARY` checks llama.cpp's matmuls, `list LIBRARY` names Corral's own kernels, and
`kernel LIBRARY NAME` checks one of those against llama.cpp's.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corral.engine.kernels import recurrent
from corral.engine.kernels.ggml import Ggml, Tensor

# For each type of weight, the error that its rounding explains.
_ROUNDING = {"F32": 0.001, "F16": 0.01, "Q8_0": 0.03, "Q4_0": 0.2, "Q4_K": 0.2, "Q6_K": 0.06}
# Two correct kernels differ this much, at most, by rounding their inputs differently.
_DIFFERENCE = 0.02
_THREADS = 2
_random = np.random.default_rng(0).standard_normal


class Case(NamedTuple):
    result: Tensor
    before: Sequence[Tensor] = ()
    cache: Tensor | None = None


def kernel_names(ggml: Ggml) -> list[str]:
    name_of = ggml.library.corral_kernel_name
    name_of.restype = ctypes.c_char_p
    return [name.decode() for name in itertools.takewhile(bool, map(name_of, itertools.count()))]


def _check_ggml(ggml: Ggml) -> None:
    weights = _random((16, 256))
    # One column takes the kernels of decoding. Eleven take those of prefill, with a partial tile.
    for columns in (_random((1, 256)), _random((11, 256))):
        for kind, tolerance in _ROUNDING.items():
            matmul = ggml.matmul(ggml.tensor(kind, weights), ggml.tensor("F32", columns))
            found = ggml.compute(matmul, _THREADS)
            _compare(f"{kind} matmuls", found, columns @ weights.T, tolerance)


def _check_kernel(ggml: Ggml, name: str) -> None:
    operation, kind = name.split()
    for result, before, cache in _CASES[operation](ggml, kind):
        start, results = ggml.floats_of(cache or result).copy(), []
        for enabled in (True, False):
            ggml.enable(name, enabled)
            ggml.floats_of(cache or result)[:] = start
            found = ggml.compute(result, _THREADS, *before)
            results.append(np.append(found, ggml.floats_of(cache) if cache else ()))
        _compare("Its results", results[0], results[1], _DIFFERENCE)


def _weights(ggml: Ggml, kind: str, shape: tuple[int, ...]) -> Tensor:
    if not kind.startswith(("IQ2", "IQ3")):
        return ggml.tensor(kind, _random(shape))
    # Their quantisers take seconds to start. A block is a scale, and then any bytes at all.
    weights = ggml.empty(kind, shape)
    blocks = ggml.bytes_of(weights).reshape(math.prod(shape) // 256, -1)
    blocks[:] = np.random.default_rng(0).integers(256, size=blocks.shape)
    blocks[:, :2] = (0.01 + _random((len(blocks), 1)) / 500).astype(np.float16).view(np.uint8)
    return weights


def _matmuls(ggml: Ggml, kind: str) -> Iterator[Case]:
    weights = _weights(ggml, kind, (2, 19, 512))
    for tokens in (1, 2, 3, 4, 33, 34, 35):
        columns = _random((2, tokens, 512))
        yield Case(ggml.matmul(weights, ggml.tensor("F32", columns)))
        experts = ggml.tensor("I32", _random((tokens, 2)).argsort())
        yield Case(ggml.matmul(weights, ggml.tensor("F32", columns.swapaxes(0, 1)), experts))


def _caches(ggml: Ggml, size: int) -> Iterator[tuple[int, recurrent.Cache]]:
    """For batches of two sequences, which stay where they are or change places."""
    for tokens, groups, rows in ((1, 1, [1, 2]), (2, 3, [4, 2]), (9, 1, [2, 1])):
        states = ggml.tensor("F32", _random((groups, 3, size)))
        yield tokens, recurrent.Cache(states, ggml.tensor("I32", np.array(rows)), 1)


def _convolutions(ggml: Ggml, kind: str) -> Iterator[Case]:
    weights = ggml.tensor(kind, _random((288, 4)))
    for tokens, cache in _caches(ggml, 288 * 3):
        batch = ggml.tensor(kind, _random((2, tokens, 288)))
        layer = recurrent.convolution(ggml, batch, weights, cache)
        yield Case(layer.output, layer.before, cache.states)


def _delta_nets(ggml: Ggml, kind: str) -> Iterator[Case]:
    for tokens, cache in _caches(ggml, 2 * 48 * 48):
        queries, keys, values = _random((3, 2, tokens, 2, 48)) / 7
        gates, rates = abs(_random((2, 2, tokens, 2, 1))) / 4
        inputs = [ggml.tensor(kind, x) for x in (queries, keys, values, -gates, rates)]
        layer = recurrent.delta_net(ggml, inputs, cache)
        yield Case(layer.output, layer.before, cache.states)


def _attentions(ggml: Ggml, kind: str) -> Iterator[Case]:
    keys, values = (ggml.tensor(kind, _random((1, 150, 2, 64))) for _ in range(2))
    sinks = ggml.tensor("F32", _random(6))
    for tokens, heads in ((1, 2), (1, 4), (2, 6), (45, 6)):
        seen = np.tri(tokens, 150, 140 - tokens, dtype=bool)
        mask = ggml.tensor("F16", np.where(seen, 0, -np.inf))
        queries = ggml.tensor("F32", _random((1, tokens, heads, 64)))
        yield Case(ggml.attention(queries, keys, values, mask))
        yield Case(
            ggml.attention(queries, keys, values, mask, sinks if heads == 6 else None, cap=2)
        )


_CASES = {
    "matmul": _matmuls,
    "attention": _attentions,
    "convolution": _convolutions,
    "delta_net": _delta_nets,
}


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
