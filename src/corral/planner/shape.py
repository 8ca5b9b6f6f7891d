"""Reads from a model's headers the few numbers that decide its memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from corral.gguf.draft_heads import as_head
from corral.gguf.header import Header
from corral.gguf.traits import count_of, mode_of
from corral.planner.caches import Cache, Memories, Memory
from corral.planner.keys import listed, number

# Unless told not to, llama.cpp keeps the CPU's matrices of these types in a layout of its own.
_REPACKED = frozenset({"Q4_0", "Q4_K", "Q2_K", "IQ4_NL", "MXFP4"})
# Outside the layers, these go where the output goes. The last four are parts of draft heads.
_OUTPUT_GROUPS = ("output", "cls", "fc", "nextn", "markov", "selector")


class Heads(NamedTuple):
    queries: int
    cached: int
    length: int


@dataclass(frozen=True, slots=True)
class Layer:
    weights_bytes: int
    experts_bytes: int = 0
    """The part of `weights_bytes` that can stay on the CPU alone."""
    caches: tuple[Cache, ...] = ()
    state_bytes: int = 0
    """What a recurrent layer keeps for each slot."""
    drafts: bool = False
    """Whether it belongs to a draft head."""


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
    hidden_values: int
    """What a draft head reads of its model for each token."""
    rolls_back: bool

    @property
    def weights_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + sum(x.weights_bytes for x in self.layers)

    def repacks(self, mapped_types: frozenset[str]) -> bool:
        """Repacking is for all of a model or for none of it, so the larger share decides."""
        mapped = sum(share for kind, share in self.repackable.items() if kind in mapped_types)
        return not mapped_types or sum(self.repackable.values()) > 2 * mapped

    @property
    def rewinds(self) -> bool:
        own = [layer for layer in self.layers if not layer.drafts]
        return not any(x.state_bytes or any(cache.window for cache in x.caches) for x in own)


def shape_of(
    shards: Sequence[Header], adapters: Sequence[Header] = (), *, mtp: bool = False
) -> Shape:
    """An adapter's tensors count with the layers that they change.

    The engine loads a model's multi-token prediction layers only to draft with them, as `mtp` says.
    """
    header = shards[0]
    memories, width = Memories(header), count_of(header, "embedding_length")
    sizes, experts, repackable, vocabulary = _weigh((*shards, *adapters))
    causal = header.get("attention.causal") is not False
    is_head = as_head(header) is not None and len(shards) == 1
    trunk, extra = memories.trunk(), memories.mtp()

    def layer(at: int, memory: Memory) -> Layer:
        is_extra = at >= len(trunk)
        # A file of MTP layers alone still counts its model's layers before them.
        is_loaded = (is_extra or not extra) if is_head else (mtp or not is_extra)
        if not is_loaded:
            return Layer(0)
        weights = sizes[str(at)], experts[str(at)]
        return Layer(*weights, memory.caches, memory.state_bytes, is_head or is_extra)

    layers = tuple(layer(at, memory) for at, memory in enumerate([*trunk, *extra]))
    output = sum(size for group, size in sizes.items() if group.startswith(_OUTPUT_GROUPS))
    outside = sum(size for group, size in sizes.items() if not group.isdecimal())
    heads = max(memories.heads)
    lengths = [n for memory in (*trunk, *extra) for cache in memory.caches for n in cache.lengths]
    widest = max(memories.each("feed_forward_length"))
    if used := max(memories.each("expert_used_count")):
        expert = max(width, *memories.each("expert_feed_forward_length", widest))
        widest = max(widest, used * expert)
    hidden = number(header, "target_hidden_size") or number(header, "embedding_length_out", width)
    return Shape(
        layers=layers,
        input_bytes=outside - output,
        output_bytes=output,
        tied_bytes=sizes["token_embd"] if causal and not sizes["output"] else 0,
        repackable={kind: size / max(sizes.total(), 1) for kind, size in repackable.items()},
        generates=mode_of(header) == "generate",
        causal=causal,
        trained_context=count_of(header, "context_length"),
        vocabulary=vocabulary,
        heads=heads,
        head_lengths=tuple(sorted(set(lengths))),
        widest_heads=(
            Heads(heads, math.gcd(heads, max(memories.kv_heads)), max(lengths)) if lengths else None
        ),
        activations=3 * max(widest, 2 * number(header, "ssm.inner_size")) + 5 * width,
        hidden_values=hidden * max(len(listed(header, "target_layers")), 1),
        rolls_back=memories.architecture.rolls_back,
    )


def _weigh(files: Sequence[Header]) -> tuple[Counter[str], Counter[str], Counter[str], int]:
    """Bytes by layer or other group, of experts by layer, and by repackable type; and tokens."""
    sizes: Counter[str] = Counter()
    experts: Counter[str] = Counter()
    repackable: Counter[str] = Counter()
    vocabulary = 0
    for tensor in (tensor for file in files for tensor in file.tensors):
        group, _, rest = tensor.name.partition(".")
        if group == "blk":
            group = rest.partition(".")[0]
            experts[group] += tensor.size_bytes * ("_exps." in rest)
            if tensor.type in _REPACKED:
                repackable[tensor.type] += tensor.size_bytes
        elif tensor.name == "token_embd.weight" and tensor.shape:
            vocabulary = tensor.shape[-1]
        sizes[group] += tensor.size_bytes
    return sizes, experts, repackable, vocabulary
