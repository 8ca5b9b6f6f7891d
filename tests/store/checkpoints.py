"""Tiny Llama checkpoints with seeded weights, one for each form that real repositories take."""

import json
import string

import numpy as np
from safetensors.numpy import save_file

# Every token is printable, so that any reply is text. "Ġ" is a space in byte-level BPE.
TOKENS = ["<s>", "</s>", *string.ascii_letters, *string.digits, "Ġ", "th", "the"]
PROMPT = "the quick brown fox jumps over the lazy dog 0123456789 " * 3

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 64}
_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FORMS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "wide heads": {"head_dim": 32},
    "llama3 rope": {"rope_scaling": {"rope_type": "llama3", **_STRETCH, **_BANDS}},
    "yarn rope": {"rope_scaling": {"rope_type": "yarn", **_STRETCH}},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "rope parameters": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral"},
}


def added(index, content, **flags):
    off = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": True, **off, **flags}


def byte_level(use_regex=True):
    options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}
    return {"type": "ByteLevel", **options}


def opens_with(token, index):
    single = [
        {"SpecialToken": {"id": token, "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    special = {token: {"id": token, "ids": [index], "tokens": [token]}}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}


TOKENIZER = {
    "version": "1.0",
    "added_tokens": [added(0, "<s>"), added(1, "</s>")],
    "pre_tokenizer": byte_level(),
    "decoder": byte_level(),
    "model": {
        "type": "BPE",
        "vocab": {token: index for index, token in enumerate(TOKENS)},
        "merges": [["t", "h"], ["th", "e"]],
    },
}


def make_weights(config, seed=0):
    random = np.random.RandomState(seed)  # Unlike `default_rng`, its numbers never change.
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    shapes["model.norm.weight"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        for name, shape in {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }.items():
            shapes[f"model.layers.{index}.{name}.weight"] = shape
            if len(shape) == 2 and config.get("attention_bias"):
                shapes[f"model.layers.{index}.{name}.bias"] = shape[:1]
    # Sixty-fourths are exact in every float format, so storage alone changes nothing.
    return {
        name: (random.randint(-20, 21, shape) / 64 + ("norm" in name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_checkpoint(folder, config=None, tokenizer=None, files=None, seed=0):
    """`config` and `tokenizer` override the defaults' keys. `files` are text, or else JSON."""
    config = CONFIG | (config or {})
    folder.mkdir(parents=True, exist_ok=True)
    save_file(make_weights(config, seed), folder / "model.safetensors", {"format": "pt"})
    everything = {"config.json": config, "tokenizer.json": TOKENIZER | (tokenizer or {})}
    for name, content in (everything | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (folder / name).write_text(text, encoding="utf-8")
    return folder
