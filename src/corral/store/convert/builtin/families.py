"""The decoder families: where each keeps its tensors, and how they differ from the engine's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from corral.store.convert.builtin import configs
from corral.store.convert.builtin.decoder import Family, Module, Transform
from corral.store.convert.weights import Floats, Weights

_LAYERS_OF_GEMMA_27B = 62


def _interleave(weights: Weights, name: str, config: configs.DecoderConfig) -> Iterator[Floats]:
    """Transformers rotates row i of a head with row i + half; the engine's Llama, neighbours."""
    for block in weights.blocks(name, row_multiple=config.head_size):
        halves = block.reshape(-1, 2, config.head_size // 2, *block.shape[1:])
        yield halves.swapaxes(1, 2).reshape(block.shape)


def _add_one(weights: Weights, name: str, _: configs.DecoderConfig) -> Iterator[Floats]:
    """Gemma stores a norm's weights as their distance from one."""
    yield weights.whole(name) + 1


def _scale_queries(weights: Weights, name: str, config: configs.Gemma3Config) -> Iterator[Floats]:
    """The engine guesses attention's scale from the count of layers. The norm makes up the rest."""
    guess = config.head_size
    if config.num_hidden_layers == _LAYERS_OF_GEMMA_27B:
        guess = config.hidden_size // config.num_attention_heads
    yield (weights.whole(name) + 1) * math.sqrt(guess / config.query_pre_attn_scalar)


def _transpose(weights: Weights, name: str, _: configs.DecoderConfig) -> Iterable[Floats]:
    """GPT-2 stores a linear layer with its inputs first."""
    return weights.transposed(name) if len(weights.shapes[name]) == 2 else weights.blocks(name)


_INTERLEAVED = Transform(_interleave)
_PLUS_ONE = Transform(_add_one)
_TRANSPOSED = Transform(_transpose, lambda shape: shape[::-1])

_WIDTH, _HEAD = ("hidden_size",), ("head_size",)
_TABLE = ("vocab_size", "hidden_size")
_QUERIES, _KEYS = ("queries", "hidden_size"), ("keys", "hidden_size")
_MERGE = ("hidden_size", "queries")
_UP, _DOWN = ("inner_size", "hidden_size"), ("hidden_size", "inner_size")

LLAMA = Family(
    architecture="llama",
    config=configs.LlamaConfig,
    inputs={"token_embd": Module("model.embed_tokens", _TABLE, precision="high")},
    layers="model.layers",
    layer={
        "attn_norm": Module("input_layernorm", _WIDTH),
        "attn_q": Module("self_attn.q_proj", _QUERIES, "attention_bias", _INTERLEAVED),
        "attn_k": Module("self_attn.k_proj", _KEYS, "attention_bias", _INTERLEAVED),
        "attn_v": Module("self_attn.v_proj", _KEYS, "attention_bias"),
        "attn_output": Module("self_attn.o_proj", _MERGE, "attention_bias"),
        "ffn_norm": Module("post_attention_layernorm", _WIDTH),
        "ffn_gate": Module("mlp.gate_proj", _UP, "mlp_bias"),
        "ffn_up": Module("mlp.up_proj", _UP, "mlp_bias"),
        "ffn_down": Module("mlp.down_proj", _DOWN, "mlp_bias"),
    },
    output_norm=Module("model.norm", _WIDTH),
    unused=r"\.rotary_emb\.inv_freq$",
    # A model saved without its output layer has no prefix.
    renames={r"^(?=(embed_tokens|layers|norm)\.)": "model."},
    rope_types=("default", "dynamic", "linear", "llama3", "yarn"),
)

MISTRAL = replace(LLAMA, config=configs.MistralConfig)

# Llama's layer, with no biases and its rows in their own order.
_PLAIN = {name: Module(module.source, module.shape) for name, module in LLAMA.layer.items()}

QWEN2 = replace(
    LLAMA,
    architecture="qwen2",
    config=configs.Qwen2Config,
    layer=_PLAIN
    | {name: _PLAIN[name]._replace(bias=True) for name in ("attn_q", "attn_k", "attn_v")},
    rope_types=("default", "dynamic", "linear", "yarn"),
    free_head_size=False,
)

QWEN3 = replace(
    QWEN2,
    architecture="qwen3",
    config=configs.Qwen3Config,
    layer={
        **_PLAIN,
        "attn_q_norm": Module("self_attn.q_norm", _HEAD),
        "attn_k_norm": Module("self_attn.k_norm", _HEAD),
    },
    free_head_size=True,
)

GEMMA3 = replace(
    LLAMA,
    architecture="gemma3",
    config=configs.Gemma3Config,
    layer={
        **_PLAIN,
        "attn_norm": Module("input_layernorm", _WIDTH, transform=_PLUS_ONE),
        "attn_q_norm": Module("self_attn.q_norm", _HEAD, transform=Transform(_scale_queries)),
        "attn_k_norm": Module("self_attn.k_norm", _HEAD, transform=_PLUS_ONE),
        "post_attention_norm": Module("post_attention_layernorm", _WIDTH, transform=_PLUS_ONE),
        "ffn_norm": Module("pre_feedforward_layernorm", _WIDTH, transform=_PLUS_ONE),
        "post_ffw_norm": Module("post_feedforward_layernorm", _WIDTH, transform=_PLUS_ONE),
    },
    output_norm=Module("model.norm", _WIDTH, transform=_PLUS_ONE),
    unused=r"^(model\.)?(vision_tower|multi_modal_projector)\.",
    renames={r"^language_model\.": "", r"^model\.language_model\.": "model.", **LLAMA.renames},
    rope_types=("default", "dynamic", "linear"),
)

GPT2 = Family(
    architecture="gpt2",
    config=configs.Gpt2Config,
    inputs={
        "token_embd": Module("wte", _TABLE, precision="high"),
        "position_embd": Module("wpe", ("context", "hidden_size"), precision="full"),
    },
    layers="h",
    layer={
        "attn_norm": Module("ln_1", _WIDTH, True),
        "attn_qkv": Module("attn.c_attn", ("queries_keys_values", *_WIDTH), True, _TRANSPOSED),
        "attn_output": Module("attn.c_proj", _MERGE, True, _TRANSPOSED),
        "ffn_norm": Module("ln_2", _WIDTH, True),
        "ffn_up": Module("mlp.c_fc", _UP, True, _TRANSPOSED),
        "ffn_down": Module("mlp.c_proj", _DOWN, True, _TRANSPOSED),
    },
    output_norm=Module("ln_f", _WIDTH, True),
    unused=r"\.attn\.(masked_)?bias$",
    renames={r"^transformer\.": ""},
    free_head_size=False,
)

# By the class that config.json names.
BY_CLASS = {
    "LlamaForCausalLM": LLAMA,
    "MistralForCausalLM": MISTRAL,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen3ForCausalLM": QWEN3,
    "Qwen3ForSequenceClassification": QWEN3,
    "Qwen3Model": QWEN3,
    "Gemma3ForCausalLM": GEMMA3,
    "Gemma3ForConditionalGeneration": GEMMA3,
    "GPT2LMHeadModel": GPT2,
}
