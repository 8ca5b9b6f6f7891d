"""What each piece of a model takes at one size, wherever it is placed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from corral.core.units import MIB
from corral.gguf.formats import TENSOR_TYPES
from corral.gguf.header import Header
from corral.planner import defaults
from corral.planner.plan import StateSize
from corral.planner.shape import Layer, Shape, number

_FLOAT = 4
# The engine rounds each cache up to a multiple of this many tokens.
CONTEXT_STEP = 256
# The process with no model, and what its tokenizer adds for each token of the vocabulary.
_PROCESS_BYTES = 36 * MIB
_TOKENIZER_BYTES = 320
_SAMPLER_BYTES = 12
# A GPU driver's own context and kernels.
DRIVER_BYTES = 400 * MIB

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

    @property
    def total(self) -> Bytes:
        return added(*self.layers, self.output, self.host, Bytes(compute=self.scratch_bytes))


def estimate(shape: Shape, size: Size) -> Estimate:
    cells = _padded(size.tokens)
    layers, checkpoint_bytes = [], 0
    for layer in shape.layers:
        token_bytes = _token_bytes(layer, size.kv_type)
        windows = _padded(layer.window * size.slots + size.batch)
        kept = min(cells, windows) if layer.window else cells
        kv_bytes = token_bytes * kept + layer.state_bytes * size.slots
        layers.append(Bytes(layer.weights_bytes, kv_bytes))
        checkpoint_bytes += token_bytes * min(cells, layer.window * size.slots)
        checkpoint_bytes += layer.state_bytes * size.slots

    # Flash attention needs only a 16-bit mask; without it every head's scores are held too.
    pairs = size.batch * cells if shape.heads else 0
    mask_bytes = pairs * (2 if size.flash_attention else _FLOAT)
    score_bytes = 0 if size.flash_attention else pairs * shape.heads * _FLOAT
    rows = sampled_rows(size.slots, size.speculates) if shape.generates else size.batch
    row_bytes = shape.vocabulary * _FLOAT
    per_token = _TOKENIZER_BYTES + _SAMPLER_BYTES * size.slots * shape.generates
    return Estimate(
        layers=layers,
        output=Bytes(shape.output_bytes, compute=min(rows, size.batch) * row_bytes * shape.causal),
        host=Bytes(
            shape.input_bytes,
            checkpoint_bytes * defaults.CHECKPOINTS,
            _PROCESS_BYTES + per_token * shape.vocabulary + rows * row_bytes,
        ),
        scratch_bytes=size.batch * shape.activations * _FLOAT + mask_bytes + score_bytes,
        staging_bytes=mask_bytes,
    )


def sampled_rows(slots: int, speculates: bool) -> int:
    """The tokens of one decode step, with every slot busy and drafting."""
    return slots * (1 + defaults.DRAFT_TOKENS * speculates)


def state_size(shape: Shape, kv_type: str) -> StateSize:
    copies = 1 + defaults.CHECKPOINTS
    windowed = sum(_token_bytes(layer, kv_type) for layer in shape.layers if layer.window)
    return StateSize(
        token_bytes=sum(_token_bytes(layer, kv_type) for layer in shape.layers) - windowed,
        window_token_bytes=copies * windowed,
        window=max(layer.window for layer in shape.layers),
        fixed_bytes=copies * sum(layer.state_bytes for layer in shape.layers),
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


def _token_bytes(layer: Layer, kv_type: str) -> int:
    kind = KV_TYPES[kv_type]
    return layer.cached_values * kind.block_bytes // kind.block_elements


def _padded(tokens: int) -> int:
    return tokens + -tokens % CONTEXT_STEP
