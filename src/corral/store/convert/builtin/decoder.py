"""Plans any decoder from its family's table. The tables are in families.py."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corral.store.convert.builtin.configs import DecoderConfig
from corral.store.convert.builtin.heads import plan_head
from corral.store.convert.builtin.rope import plan_rope
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.plan import (
    ConversionPlan,
    FilePlan,
    Metadata,
    Precision,
    TensorPlan,
    prefixed,
)
from corral.store.convert.weights import Floats, Shape, Weights


class Transform(NamedTuple):
    """How a checkpoint's tensor becomes the engine's."""

    read: Callable[[Weights, str, Any], Iterable[Floats]]
    """Takes the tensor's name and the family's config."""
    stored_shape: Callable[[Shape], Shape] = tuple


AS_STORED = Transform(lambda weights, name, _: weights.blocks(name))


class Module(NamedTuple):
    """A table, a linear layer or a norm."""

    source: str
    shape: tuple[str, ...]
    """The engine's, rows first, as the names of the config's attributes."""
    bias: bool | str = False
    """Whether it has one, or the name of the config's attribute that says so."""
    transform: Transform = AS_STORED
    precision: Precision = "any"


@dataclass(frozen=True, slots=True)
class Family:
    """Its modules go by the engine's names."""

    architecture: str
    config: type[DecoderConfig]
    inputs: Mapping[str, Module]
    layers: str
    """What the names of a layer's tensors start with, before its number."""
    layer: Mapping[str, Module]
    output_norm: Module
    unused: str
    """A pattern for the tensors that inference does not need."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns for other spellings of the names, and what replaces each."""
    rope_types: tuple[str, ...] = ()
    free_head_size: bool = True
    """Whether the engine lets the heads together be wider or narrower than the model."""

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


def plan_decoder(
    family: Family, checkpoint: Checkpoint, config: DecoderConfig | None = None
) -> ConversionPlan:
    """`config` is for a decoder that is one part of a larger model."""
    config = config or checkpoint.read("config.json", family.config)
    _check(family, config)
    settings: Metadata = {
        "vocab_size": config.vocab_size,
        "context_length": config.context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.inner_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.key_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        **config.settings(),
    }
    tensors = list(_plan_modules(family.inputs, config))
    for index in range(config.num_hidden_layers):
        tensors += _plan_modules(family.layer, config, f"blk.{index}.", f"{family.layers}.{index}.")
    tensors += _plan_modules({"output_norm": family.output_norm}, config)
    embeddings = f"{family.inputs['token_embd'].source}.weight"
    head = plan_head(checkpoint, config, family.architecture, embeddings)
    tensors += head.tensors
    if config.rope:
        rope_settings, rope_tensors = plan_rope(config.rope, config.head_size, config.context)
        settings |= rope_settings
        tensors += rope_tensors
    metadata = prefixed(family.architecture, settings) | head.metadata
    file = FilePlan("weights", family.architecture, metadata, tensors)
    return ConversionPlan(
        [file], re.compile("|".join((family.unused, *head.unused))), family.rename
    )


def _check(family: Family, config: DecoderConfig) -> None:
    if (
        config.num_attention_heads % config.key_heads
        or not config.head_size
        or (config.rope and config.head_size % 2)
        or (not family.free_head_size and config.queries != config.hidden_size)
    ):
        raise Unconvertible("the head counts and sizes in config.json do not fit together")
    if config.rope and config.rope.rope_type not in family.rope_types:
        raise Unconvertible(
            f"the engine has no {config.rope.rope_type} rotary scaling for {family.architecture}"
        )


def _plan_modules(
    modules: Mapping[str, Module], config: DecoderConfig, block: str = "", layer: str = ""
) -> Iterator[TensorPlan]:
    for name, module in modules.items():
        shape = tuple(getattr(config, size) for size in module.shape)
        shapes = {"weight": shape}
        if getattr(config, module.bias) if isinstance(module.bias, str) else module.bias:
            shapes["bias"] = shape[:1]
        for part, shape in shapes.items():
            source = f"{layer}{module.source}.{part}"
            yield _plan_tensor(f"{block}{name}.{part}", source, shape, module, config)


def _plan_tensor(
    name: str, source: str, shape: Shape, module: Module, config: DecoderConfig
) -> TensorPlan:
    read, stored_shape = module.transform
    return TensorPlan(
        name,
        shape,
        {source: stored_shape(shape)},
        lambda weights: read(weights, source, config),
        module.precision,
    )
