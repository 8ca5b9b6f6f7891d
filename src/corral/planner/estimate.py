"""What each piece of a model takes at one size, wherever it is placed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from corral.core.util.units import MIB
from corral.gguf.formats import TENSOR_TYPES
from corral.gguf.header import Header
from corral.planner import defaults
from corral.planner.caches import Cache
from corral.planner.keys import number
from corral.planner.plan import StateSize
from corral.planner.shape import Layer, Shape

_FLOAT = 4
# The engine rounds each cache up to a multiple of this many tokens.
CONTEXT_STEP = 256
# The process with no model, and what its tokenizer adds for each token of the vocabulary.
_PROCESS_BYTES = 36 * MIB
_TOKENIZER_BYTES = 320
_SAMPLER_BYTES = 12


KV_TYPES = {kind.name.lower(): kind for kind in TENSOR_TYPES.values()}


class Bytes(NamedTuple):
    weights: int = 0
    kv: int = 0
    compute: int = 0


def added(*costs: Bytes) -> Bytes:
    return Bytes(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True, slots=True)
class Size:
    tokens: int
    slots: int
    batch: int
    kv_type: str
    flash_attention: bool
    speculates: bool
    has_head: bool = False
    """Whether a draft head runs, from the model's file or from its own."""


@dataclass(frozen=True, slots=True)
class Estimate:
    layers: list[Bytes]
    output: Bytes
    host: Bytes
    """Always in RAM."""
    scratch_bytes: int
    """On each device that runs a layer."""
    staging_bytes: int
    """In RAM, for the inputs of a batch, even where no layer runs there."""
    head: Bytes
    """What a draft head takes beyond the model's `layers`, on each device that runs one."""

    @property
    def total(self) -> Bytes:
        return added(*self.layers, self.output, self.host, Bytes(compute=self.scratch_bytes))


def estimate(shape: Shape, size: Size, head: Shape | None = None, lazy: bool = False) -> Estimate:
    """`head` is that of a draft head in a file of its own. `lazy` says that the engine's buffers
    take RAM only as they are written."""
    rows = sampled_rows(size.slots, size.speculates) if shape.generates else size.batch
    if lazy and not shape.causal:
        # An encoder is given room for logits, and writes none.
        rows = 0
    row_bytes = shape.vocabulary * _FLOAT
    per_token = _TOKENIZER_BYTES + _SAMPLER_BYTES * size.slots * shape.generates
    host = Bytes(
        shape.input_bytes,
        _checkpoint_bytes(shape, size, head),
        _PROCESS_BYTES + per_token * shape.vocabulary + rows * row_bytes,
    )
    on_device, on_host = _head_bytes(shape, size, head) if size.has_head else (Bytes(), Bytes())
    return Estimate(
        layers=[Bytes(x.weights_bytes, cache_bytes(shape, x, size)) for x in shape.layers],
        output=Bytes(shape.output_bytes, compute=min(rows, size.batch) * row_bytes * shape.causal),
        host=added(host, on_host),
        scratch_bytes=_scratch_bytes(shape, size),
        staging_bytes=_mask_bytes(shape, size),
        head=on_device,
    )


def cache_bytes(shape: Shape, layer: Layer, size: Size) -> int:
    """What the engine allocates for a layer's memory."""
    states = size.slots * (1 + defaults.HEAD_TOKENS * (size.has_head and shape.rolls_back))
    total = layer.state_bytes * states
    for cache in layer.caches:
        copies, sharers = (size.slots, 1) if cache.per_slot else (1, size.slots)
        cells = _padded(-(-_padded(size.tokens) // cache.stride))
        if cache.window:
            cells = min(cells, _padded(cache.window * sharers + size.batch))
        values = cache.values + (0 if size.flash_attention else cache.padding)
        total += copies * cells * _stored_bytes(values, layer, size.kv_type)
    return total


def _checkpoint_bytes(shape: Shape, size: Size, head: Shape | None) -> int:
    if shape.rewinds:
        return 0
    cells, each = _padded(size.tokens), 0
    for layer, cache in _checkpointed(shape, head):
        kept = min(cells, cache.window * size.slots) if cache.window else cells
        each += kept * _token_bytes(layer, cache, size.kv_type)
    states = size.slots * sum(layer.state_bytes for layer in shape.layers)
    # A state is copied before a draft too, since the draft may be wrong.
    return (each + states) * defaults.CHECKPOINTS + states * size.speculates


def _checkpointed(shape: Shape, head: Shape | None) -> list[tuple[Layer, Cache]]:
    """A checkpoint holds the windows, and all of a draft head's cache."""
    layers = (*shape.layers, *(head.layers if head else ()))
    return [(x, cache) for x in layers for cache in x.caches if cache.window or x.drafts]


def _head_bytes(shape: Shape, size: Size, head: Shape | None) -> tuple[Bytes, Bytes]:
    """On a device, and in RAM. The head has a context of its own, with its own scratch."""
    runs = head or shape
    logits = size.slots * (1 + defaults.HEAD_TOKENS) * shape.vocabulary * _FLOAT
    # A batch of hidden states leaves the model, enters the head, and is kept for each slot.
    hidden = (2 + size.slots) * size.batch * runs.hidden_values * _FLOAT
    samplers = _SAMPLER_BYTES * size.slots * shape.vocabulary
    on_device = Bytes(compute=_scratch_bytes(runs, size) + logits)
    on_host = Bytes(compute=hidden + logits + samplers)
    if not head:
        return on_device, on_host
    table = head.input_bytes - head.tied_bytes
    caches = sum(cache_bytes(head, layer, size) for layer in head.layers)
    return (
        added(on_device, Bytes(head.weights_bytes - table, caches)),
        added(on_host, Bytes(table, compute=_TOKENIZER_BYTES * shape.vocabulary)),
    )


def _scratch_bytes(shape: Shape, size: Size) -> int:
    """Flash attention needs only a mask; without it every head's scores are held too."""
    scores = 0 if size.flash_attention else _attended_pairs(shape, size) * shape.heads
    return (size.batch * shape.activations + scores) * _FLOAT + _mask_bytes(shape, size)


def _mask_bytes(shape: Shape, size: Size) -> int:
    pairs = _attended_pairs(shape, size) if shape.heads else 0
    return pairs * (2 if size.flash_attention else _FLOAT)


def _attended_pairs(shape: Shape, size: Size) -> int:
    """Where no keys are cached, a batch attends only to itself."""
    return size.batch * (_padded(size.tokens) if shape.widest_heads else size.batch)


def sampled_rows(slots: int, speculates: bool) -> int:
    """The tokens of one step that need logits: with every slot drafting, or one scoring."""
    return slots + max(slots * defaults.DRAFT_TOKENS * speculates, defaults.SCORED_ROWS)


def state_size(shape: Shape, kv_type: str, head: Shape | None = None) -> StateSize:
    checkpoints = 0 if shape.rewinds else defaults.CHECKPOINTS
    own = [(x, cache) for x in shape.layers if not x.drafts for cache in x.caches]
    saved = own + _checkpointed(shape, head) * checkpoints
    return StateSize(
        token_bytes=sum(_token_bytes(x, cache, kv_type) for x, cache in saved if not cache.window),
        window_token_bytes=sum(_token_bytes(x, c, kv_type) for x, c in saved if c.window),
        window=max((cache.window for _, cache in own), default=0),
        fixed_bytes=(1 + checkpoints) * sum(layer.state_bytes for layer in shape.layers),
    )


def projector_bytes(header: Header, flash_attention: bool) -> Bytes:
    """Its weights, and the scratch to encode one tile of an image."""

    def vision(key: str) -> int:
        return number(header, f"vision.{key}")

    patches = (vision("image_size") // max(vision("patch_size"), 1)) ** 2
    activations = 3 * vision("feed_forward_length") + 5 * vision("embedding_length")
    scores = 0 if flash_attention else patches * vision("attention.head_count")
    weights = sum(tensor.size_bytes for tensor in header.tensors)
    return Bytes(weights, compute=patches * (activations + scores) * _FLOAT)


def _token_bytes(layer: Layer, cache: Cache, kv_type: str) -> int:
    return _stored_bytes(cache.values, layer, kv_type) // cache.stride


def _stored_bytes(values: int, layer: Layer, kv_type: str) -> int:
    kind = KV_TYPES[defaults.DRAFT_KV_TYPE if layer.drafts else kv_type]
    return values * kind.block_bytes // kind.block_elements


def _padded(tokens: int) -> int:
    return tokens + -tokens % CONTEXT_STEP
