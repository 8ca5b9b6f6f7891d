"""The two parts of a recurrent layer, with their caches, in the nodes that llama.cpp gives them.

A cache has a row for each sequence, in as many groups as it keeps states. A batch reads the `rows`
that it names, and writes to those from `first` on in each group, the latest state to the first.
"""

from __future__ import annotations

import math
from ctypes import c_int64
from dataclasses import dataclass

from corral.engine.kernels.ggml import Ggml, Tensor


@dataclass(frozen=True, slots=True)
class Cache:
    states: Tensor
    """[group, row, value]"""
    rows: Tensor
    first: int


@dataclass(frozen=True, slots=True)
class Layer:
    output: Tensor
    before: list[Tensor]
    """The nodes that come first in the graph: the gathering of states, and their copies back."""


def convolution(ggml: Ggml, batch: Tensor, weights: Tensor, cache: Cache) -> Layer:
    """`batch` is [sequence, token, channel], and `weights` [channel, tap]."""
    (sequences, tokens, channels), taps = batch.shape, weights.shape[1]
    (groups, rows, size), length = cache.states.shape, taps - 1 + tokens
    history = _gathered(ggml, cache, (sequences, channels, taps - 1))
    joined = Tensor(ggml.make("concat", history, ggml.make("transpose", batch), 0), ())
    copies = []
    for group in range(groups):
        position = max(tokens - group, 0)
        window = ggml.view(joined, history.shape, position, (channels * length, length))
        target = ggml.view(cache.states, (sequences, size), (group * rows + cache.first) * size)
        copies.append(Tensor(ggml.make("cpy", window, target), ()))
    return Layer(Tensor(ggml.make("ssm_conv", joined, weights), batch.shape), [history, *copies])


def delta_net(ggml: Ggml, inputs: list[Tensor], cache: Cache) -> Layer:
    """`inputs` are the queries, keys, values, gates and rates: [sequence, token, head, value]."""
    sequences, tokens, heads, length = shape = inputs[2].shape
    groups, rows, size = cache.states.shape
    states = _gathered(ggml, cache, (sequences, heads, length, length))
    result = Tensor(ggml.make("gated_delta_net", *inputs, states, c_int64(groups)), ())
    written = (min(tokens, groups), sequences, size)
    target = ggml.view(cache.states, written, cache.first * size, (rows * size, size))
    copy = ggml.make("cpy", ggml.view(result, written, math.prod(shape)), target)
    return Layer(ggml.view(result, shape), [states, Tensor(copy, ())])


def _gathered(ggml: Ggml, cache: Cache, shape: tuple[int, ...]) -> Tensor:
    groups, rows, size = cache.states.shape
    gathered = ggml.make("get_rows", ggml.view(cache.states, (groups * rows, size)), cache.rows)
    return ggml.view(Tensor(gathered, ()), shape)
