"""The Llama decoder, which Mistral and the text half of Idefics3 share."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, model_validator

from corral.store.convert.checkpoint import (
    Checkpoint,
    LayerCount,
    Scale,
    Size,
    Unconvertible,
    VocabularySize,
)
from corral.store.convert.generation import TokenIds, generation_metadata
from corral.store.convert.plan import FilePlan, Metadata, Plan, TensorPlan, copy, module, prefixed
from corral.store.convert.weights import Floats, Weights

UNUSED = re.compile(r"\.rotary_emb\.inv_freq$")


class Rope(BaseModel, extra="forbid"):
    # "dynamic" starts to scale only beyond max_position_embeddings, where Corral stops.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn"] = "default"
    rope_theta: Scale | None = None
    factor: Scale = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Scale = 1.0
    high_freq_factor: Scale = 4.0
    beta_fast: Literal[32] = 32
    beta_slow: Literal[1] = 1
    partial_rotary_factor: Literal[1] = 1
    finetuned: bool = False

    @model_validator(mode="before")
    @classmethod
    def _accept_the_older_key(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "type" in fields:
            fields = dict(fields)
            fields.setdefault("rope_type", fields.pop("type"))
        return fields


class LlamaConfig(TokenIds):
    """The defaults are those of transformers, which leaves them out of a nested config."""

    vocab_size: VocabularySize = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Scale = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    partial_rotary_factor: Literal[1] = 1
    rope_theta: Scale = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _MistralConfig(LlamaConfig):
    sliding_window: Size | None = 4096


def plan_llama(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.read("config.json", LlamaConfig)
    return Plan([plan_decoder(checkpoint, config, "model")], UNUSED)


def plan_mistral(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.read("config.json", _MistralConfig)
    if config.sliding_window:
        # The engine's Llama attends to everything, which is the same only within one window.
        config.max_position_embeddings = min(config.max_position_embeddings, config.sliding_window)
    return Plan([plan_decoder(checkpoint, config, "model")], UNUSED)


def plan_decoder(checkpoint: Checkpoint, config: LlamaConfig, prefix: str) -> FilePlan:
    if (
        config.num_attention_heads % config.key_heads
        or config.head_size % 2
        or not config.head_size
    ):
        raise Unconvertible("the head counts and sizes in config.json do not fit together")
    rope_settings, rope_tensors = _plan_rope(config)
    settings: Metadata = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.key_heads,
        "attention.key_length": config.head_size,
        "attention.value_length": config.head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        **rope_settings,
    }
    table = (config.vocab_size, config.hidden_size)
    tensors = [copy("token_embd.weight", f"{prefix}.embed_tokens.weight", table, "high")]
    for index in range(config.num_hidden_layers):
        tensors += _plan_layer(config, f"blk.{index}", f"{prefix}.layers.{index}")
    tensors += [
        copy("output_norm.weight", f"{prefix}.norm.weight", (config.hidden_size,)),
        # Without this tensor the engine uses the embeddings.
        copy("output.weight", "lm_head.weight", table, "high", optional=config.tie_word_embeddings),
        *rope_tensors,
    ]
    generation = generation_metadata(checkpoint, config, config.vocab_size)
    return FilePlan("weights", "llama", prefixed("llama", settings) | generation, tensors)


def _plan_layer(config: LlamaConfig, block: str, layer: str) -> Iterator[TensorPlan]:
    hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_size
    queries, keys = config.num_attention_heads * head, config.key_heads * head
    for name, source, shape, bias in (
        ("attn_norm", "input_layernorm", (hidden,), False),
        ("attn_q", "self_attn.q_proj", (queries, hidden), config.attention_bias),
        ("attn_k", "self_attn.k_proj", (keys, hidden), config.attention_bias),
        ("attn_v", "self_attn.v_proj", (keys, hidden), config.attention_bias),
        ("attn_output", "self_attn.o_proj", (hidden, queries), config.attention_bias),
        ("ffn_norm", "post_attention_layernorm", (hidden,), False),
        ("ffn_gate", "mlp.gate_proj", (inner, hidden), config.mlp_bias),
        ("ffn_up", "mlp.up_proj", (inner, hidden), config.mlp_bias),
        ("ffn_down", "mlp.down_proj", (hidden, inner), config.mlp_bias),
    ):
        for tensor in module(f"{block}.{name}", f"{layer}.{source}", shape, bias=bias):
            yield _interleaved(tensor, head) if name in ("attn_q", "attn_k") else tensor


def _interleaved(tensor: TensorPlan, head_size: int) -> TensorPlan:
    """Transformers rotates row i of a head with row i + half; the engine rotates neighbours."""
    (source,) = tensor.inputs

    def produce(weights: Weights) -> Iterator[Floats]:
        for block in weights.blocks(source, row_multiple=head_size):
            halves = block.reshape(-1, 2, head_size // 2, *block.shape[1:])
            yield halves.swapaxes(1, 2).reshape(block.shape)

    return replace(tensor, produce=produce)


def _plan_rope(config: LlamaConfig) -> tuple[Metadata, list[TensorPlan]]:
    parameters = config.rope_parameters or Rope()
    rope = config.rope_scaling or parameters
    base = rope.rope_theta or parameters.rope_theta or config.rope_theta
    trained = rope.original_max_position_embeddings or config.max_position_embeddings
    settings: Metadata = {"dimension_count": config.head_size, "freq_base": base}
    tensors = []
    if rope.rope_type in ("linear", "yarn"):
        settings |= {"scaling.type": rope.rope_type, "scaling.factor": rope.factor}
    if rope.rope_type == "yarn":
        settings["scaling.original_context_length"] = trained
    if rope.rope_type == "llama3":
        pairs = config.head_size // 2

        def produce(_: Weights) -> Iterator[Floats]:
            # A pair that turned few times in the trained context is slowed by the whole factor,
            # one that turned many times not at all, and those between are blended.
            turns = trained * base ** -(np.arange(pairs) / pairs) / math.tau
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
            yield (1 / (kept + (1 - kept) / rope.factor)).astype(np.float32)

        tensors.append(TensorPlan("rope_freqs.weight", (pairs,), {}, produce))
    return prefixed("rope", settings), tensors
