"""Reads from a model's headers the few numbers that decide its memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corral.core.errors import InvalidModel
from corral.gguf.header import Header
from corral.gguf.traits import count_of, mode_of

_MAX_LAYERS = 1024
# Unless told not to, llama.cpp keeps the CPU's matrices of these types in a layout of its own.
_REPACKED = frozenset({"Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4"})
# Every nth layer sees the whole context and the others a window, unless the header has a pattern.
# The engine ignores the window of most other architectures, so theirs counts as whole.
_WINDOW_PERIODS = {
    "afmoe": 4,
    "cohere2": 4,
    "exaone-moe": 4,
    "exaone4": 4,
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "olmo2": 4,
    "plamo3": 8,
}


class Heads(NamedTuple):
    queries: int
    cached: int
    length: int


@dataclass(frozen=True, slots=True)
class Layer:
    weights_bytes: int
    experts_bytes: int = 0
    """The part of `weights_bytes` that can stay on the CPU alone."""
    cached_values: int = 0
    """Keys and values for each token."""
    window: int = 0
    state_bytes: int = 0
    """What a recurrent layer keeps for each slot."""


@dataclass(frozen=True, slots=True)
class Shape:
    layers: tuple[Layer, ...]
    input_bytes: int
    """Embedding tables, which always stay in RAM."""
    output_bytes: int
    tied_bytes: int
    """The table that also serves as the output matrix. A GPU needs its own copy."""
    repackable: Mapping[str, float]
    """Each type that the CPU can repack, with its share of the weights."""
    generates: bool
    causal: bool
    trained_context: int
    vocabulary: int
    heads: int
    head_lengths: tuple[int, ...]
    widest_heads: Heads | None
    """Those of the layer with the most. None for a model that caches no keys."""
    activations: int
    """Values alive at once for each token of a batch."""

    @property
    def weights_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + sum(x.weights_bytes for x in self.layers)

    def repacks(self, mapped_types: frozenset[str]) -> bool:
        """Repacking is for all of a model or for none of it."""
        return not mapped_types or not self.repackable.keys() <= mapped_types

    @property
    def rewinds(self) -> bool:
        return not any(layer.window or layer.state_bytes for layer in self.layers)


def shape_of(shards: Sequence[Header], adapters: Sequence[Header] = ()) -> Shape:
    """An adapter's tensors count with the layers that they change."""
    header = shards[0]
    count, width = count_of(header, "block_count"), count_of(header, "embedding_length")
    if count > _MAX_LAYERS:
        raise _damaged(header, "block_count")
    sizes: Counter[str] = Counter()
    experts: Counter[str] = Counter()
    repackable: Counter[str] = Counter()
    vocabulary = 0
    for tensor in (tensor for file in (*shards, *adapters) for tensor in file.tensors):
        group, _, rest = tensor.name.partition(".")
        if group == "blk":
            group = rest.partition(".")[0]
            experts[group] += tensor.size_bytes * ("_exps." in rest)
            if tensor.type in _REPACKED:
                repackable[tensor.type] += tensor.size_bytes
        elif tensor.name == "token_embd.weight" and tensor.shape:
            vocabulary = tensor.shape[-1]
        sizes[group] += tensor.size_bytes

    def each(key: str, default: int = 0) -> list[int]:
        return per_layer(header, key, count, default)

    heads, states = each("attention.head_count"), _states(header, count, width)
    if not any(heads) and not any(states):
        raise _damaged(header, "attention.head_count")
    causal = header.get("attention.causal") is not False
    windows = _windows(header, count)
    values, lengths = _cached_values(header, heads, windows, states, width)
    layers = tuple(
        Layer(sizes[str(i)], experts[str(i)], values[i] * causal, windows[i] * causal, states[i])
        for i in range(count)
    )
    total = sizes.total()
    shared = math.gcd(max(heads), max(each("attention.head_count_kv", max(heads))))
    output = sum(size for name, size in sizes.items() if name.startswith(("output", "cls")))
    widest = max(each("feed_forward_length"))
    if used := max(each("expert_used_count")):
        widest = max(widest, used * max(width, *each("expert_feed_forward_length", widest)))
    return Shape(
        layers=layers,
        input_bytes=total - output - sum(layer.weights_bytes for layer in layers),
        output_bytes=output,
        tied_bytes=sizes["token_embd"] if causal and not sizes["output"] else 0,
        repackable={kind: size / max(total, 1) for kind, size in repackable.items()},
        generates=mode_of(header) == "generate",
        causal=causal,
        trained_context=count_of(header, "context_length"),
        vocabulary=vocabulary,
        heads=max(heads),
        head_lengths=lengths,
        widest_heads=Heads(max(heads), shared, lengths[0]) if lengths else None,
        activations=3 * max(widest, 2 * number(header, "ssm.inner_size")) + 5 * width,
    )


def per_layer(header: Header, key: str, count: int, default: int = 0) -> list[int]:
    """A key holds one number for all layers, or one for each."""
    value = header.get(key, default)
    values = list(value[:count]) if isinstance(value, Sequence) else [value] * count
    if len(values) < count or not all(isinstance(x, int) and x >= 0 for x in values):
        raise _damaged(header, key)
    return values


def number(header: Header, key: str, default: int = 0) -> int:
    return per_layer(header, key, 1, default)[0]


def _cached_values(
    header: Header, heads: list[int], windows: list[int], states: list[int], width: int
) -> tuple[list[int], tuple[int, ...]]:
    """What each layer caches for a token, and the lengths of the heads."""
    count = len(heads)
    usual = width // max(*heads, 1)
    whole = [number(header, f"attention.{part}_length", usual) for part in ("key", "value")]
    windowed = [
        number(header, f"attention.{part}_length_swa", length)
        for part, length in zip(("key", "value"), whole, strict=True)
    ]
    # Latent attention reads its values out of the cached keys.
    if number(header, "attention.key_length_mla"):
        whole = whole[:1]
    kv_heads = heads
    if header.get("attention.head_count_kv") is not None:
        kv_heads = per_layer(header, "attention.head_count_kv", count)
    if not any(kv_heads) and not any(states):
        raise _damaged(header, "attention.head_count_kv")
    # The last layers may read an earlier one's cache.
    owners = count - number(header, "attention.shared_kv_layers")
    # Falcon-H1 alone has both kinds of memory in each layer.
    both = header.architecture == "falcon-h1"
    values = [
        kv_heads[i] * sum(windowed if windows[i] else whole)
        if i < owners and (both or not states[i])
        else 0
        for i in range(count)
    ]
    return values, (*whole, *windowed) if any(values) else ()


def _windows(header: Header, count: int) -> list[int]:
    window = number(header, "attention.sliding_window")
    key = "attention.sliding_window_pattern"
    if isinstance(header.get(key), Sequence):
        return [window * bool(slides) for slides in per_layer(header, key, count)]
    period = number(header, key, _WINDOW_PERIODS.get(header.architecture, 1))
    return [window * (not period or i % period < period - 1) for i in range(count)]


def _states(header: Header, count: int, width: int) -> list[int]:
    """Bytes of recurrent state in each layer, which the engine keeps as 32-bit floats."""
    inner, state = number(header, "ssm.inner_size"), number(header, "ssm.state_size")
    taps = max(number(header, "ssm.conv_kernel") - 1, 0)
    if head := number(header, "wkv.head_size"):
        return [4 * width * (head + number(header, "token_shift_count", 2))] * count
    if cached := number(header, "shortconv.l_cache"):
        values = width * (cached - 1)
    elif head := number(header, "kda.head_dim"):
        values = number(header, "attention.head_count") * head * (head + 3 * (taps or 3))
    else:
        values = taps * (inner + 2 * number(header, "ssm.group_count") * state) + state * inner
    if header.get("attention.recurrent_layers") is not None:
        recurrent = [bool(x) for x in per_layer(header, "attention.recurrent_layers", count)]
    elif interval := number(header, "full_attention_interval"):
        recurrent = [(i + 1) % interval > 0 for i in range(count)]
    else:
        everywhere = header.architecture == "falcon-h1"
        recurrent = [
            everywhere or not x for x in per_layer(header, "attention.head_count_kv", count)
        ]
    return [4 * values * each for each in recurrent]


def _damaged(header: Header, key: str) -> InvalidModel:
    found = f"{header.architecture}.{key} is {header.get(key, 'missing')!s:.60}"
    return InvalidModel(f"The model's header is damaged: {found}. Get another copy of the model.")
