"""Tiny checkpoints with seeded weights, one for each form that real repositories take."""

import json
import re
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

QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32}
GEMMA3 = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "tie_word_embeddings": True,
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 16,
}
GPT2 = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "tie_word_embeddings": True}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LINEAR = {"rope_type": "linear", "factor": 8.0}
FAMILIES = {
    "qwen2": QWEN2 | {"rope_theta": 1e6, "use_sliding_window": False, "sliding_window": 16},
    "qwen2, tied, yarn": QWEN2 | FORMS["tied"] | FORMS["yarn rope"],
    "qwen3": QWEN3,
    "qwen3, tied, yarn": QWEN3 | FORMS["tied"] | FORMS["yarn rope"],
    "gemma3": GEMMA3,
    "gemma3, own scales": GEMMA3
    | {"query_pre_attn_scalar": 100, "final_logit_softcapping": 4.0}
    | {"sliding_window_pattern": 2, "rope_local_base_freq": 100.0},
    "gemma3, listed layers": GEMMA3
    | {
        "layer_types": [_SLIDING, _SLIDING, _FULL] * 2 + [_SLIDING],
        "rope_parameters": {
            _FULL: _LINEAR | {"rope_theta": 5e4},
            _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    # The engine takes this many layers for the 27B model, and scales attention in its way.
    "gemma3, 62 layers": GEMMA3 | {"num_hidden_layers": 62},
    "gemma3, beside a vision tower": GEMMA3
    | {"architectures": ["Gemma3ForConditionalGeneration"], "rope_scaling": _LINEAR},
    "gpt2, untied": GPT2 | {"tie_word_embeddings": False},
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


PREPEND = {"type": "Prepend", "prepend": "▁"}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}


def byte_fallback(byte_level_definition):
    """A vocabulary like SentencePiece's, made of a real one's first merges."""
    pairs = [merge.replace("Ġ", "▁") for merge in byte_level_definition["model"]["merges"][:3000]]
    pieces = [pair.replace(" ", "") for pair in pairs if pair.replace("▁", "").isascii()]
    tokens = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    # Ids are in another order than the merges, so that they cannot stand in for ranks.
    tokens += sorted({"▁", *map(chr, range(33, 127)), *pieces})
    vocab = {token: index for index, token in enumerate(tokens)}
    # As SentencePiece does, join any two tokens that make up a third.
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [[left, right] for left, right in splits if left in vocab and right in vocab]
    return {
        "version": "1.0",
        "added_tokens": [added(0, "<s>"), added(1, "</s>")],
        "pre_tokenizer": None,
        "post_processor": opens_with("<s>", 0),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
    }


def _llama_shapes(config):
    hidden, inner, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    biased = [name for name in layer if "proj" in name and config.get("attention_bias")]
    if family == "qwen2":
        biased = [f"self_attn.{x}_proj" for x in "qkv"]
    if family in ("qwen3", "gemma3_text"):
        layer |= {f"self_attn.{x}_norm": (head,) for x in "qk"}
    if family == "gemma3_text":
        layer |= {f"{x}_feedforward_layernorm": (hidden,) for x in ("pre", "post")}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    if "id2label" in config:
        shapes["score.weight"] = (len(config["id2label"]), hidden)
    elif not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    shapes["model.norm.weight"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        shapes |= _modules(f"model.layers.{index}.", layer, biased)
    return shapes


def _gpt2_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {
        "transformer.wte.weight": (config["vocab_size"], hidden),
        "transformer.wpe.weight": (config["max_position_embeddings"], hidden),
        **_modules("transformer.", {"ln_f": (hidden,)}),
    }
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    layer = {
        "ln_1": (hidden,),
        "ln_2": (hidden,),
        "attn.c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "mlp.c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= _modules(f"transformer.h.{index}.", layer, outputs=-1)
    return shapes


def _encoder_shapes(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    square, is_bert = (hidden, hidden), config["model_type"] == "bert"
    base = "" if "id2label" not in config else "bert." if is_bert else "roberta."
    tables = {
        "word_embeddings": (config["vocab_size"], hidden),
        "position_embeddings": (config["max_position_embeddings"], hidden),
        "token_type_embeddings": (config["type_vocab_size"], hidden),
        "LayerNorm": (hidden,),
    }
    shapes = _modules(f"{base}embeddings.", tables, ["LayerNorm"])
    layer = {f"attention.self.{name}": square for name in ("query", "key", "value")} | {
        "attention.output.dense": square,
        "attention.output.LayerNorm": (hidden,),
        "intermediate.dense": (inner, hidden),
        "output.dense": (hidden, inner),
        "output.LayerNorm": (hidden,),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= _modules(f"{base}encoder.layer.{index}.", layer)
    if not base:
        return shapes | _modules("", {"pooler.dense": square})
    if is_bert:
        return shapes | _modules("", {"bert.pooler.dense": square, "classifier": (1, hidden)})
    return shapes | _modules("classifier.", {"dense": square, "out_proj": (1, hidden)})


def _modules(prefix, modules, biased=None, outputs=0):
    """Unless `biased` lists some, all have a bias, as long as their weight's axis `outputs`."""
    shapes = {}
    for name, shape in modules.items():
        shapes[f"{prefix}{name}.weight"] = shape
        if biased is None or name in biased:
            shapes[f"{prefix}{name}.bias"] = (shape[outputs],)
    return shapes


_SHAPES = {"gpt2": _gpt2_shapes, "bert": _encoder_shapes, "xlm-roberta": _encoder_shapes}


def make_weights(config, seed=0):
    random = np.random.RandomState(seed)  # Unlike `default_rng`, its numbers never change.
    shapes = _SHAPES.get(config["model_type"], _llama_shapes)(config)

    def mean(name):
        is_norm = re.search(r"(norm|Norm|ln_\w)\.weight", name)
        return bool(is_norm) and config["model_type"] != "gemma3_text"

    # Sixty-fourths are exact in every float format, so storage alone changes nothing.
    return {
        name: (random.randint(-20, 21, shape) / 64 + mean(name)).astype(np.float32)
        for name, shape in shapes.items()
    }


def _as_published(config, weights):
    """In the names and the nesting that such a model's own repository has."""
    (name,) = config["architectures"]
    if name == "GPT2LMHeadModel":
        own = {"hidden_size": "n_embd", "intermediate_size": "n_inner"}
        own |= {"num_hidden_layers": "n_layer", "num_attention_heads": "n_head"}
        own |= {"max_position_embeddings": "n_positions"}
        config = {own.get(key, key): x for key, x in config.items() if key != "num_key_value_heads"}
    elif name == "Gemma3ForConditionalGeneration":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        config = {
            "architectures": [name],
            "model_type": "gemma3",
            "text_config": {key: x for key, x in config.items() if key != "architectures"},
            "vision_config": vision | {"num_attention_heads": 1},
        }
        weights = {f"language_model.{key}": x for key, x in weights.items()}
        weights["vision_tower.vision_model.post_layernorm.weight"] = np.ones(8, np.float32)
        weights["multi_modal_projector.mm_soft_emb_norm.weight"] = np.ones(8, np.float32)
    elif name == "Qwen3Model":
        weights = {key.removeprefix("model."): x for key, x in weights.items()}
    return config, weights


def write_checkpoint(folder, config=None, tokenizer=None, files=None, seed=0):
    """`config` and `tokenizer` override the defaults' keys. `files` are text, or else JSON."""
    config = CONFIG | (config or {})
    config, weights = _as_published(config, make_weights(config, seed))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    everything = {"config.json": config, "tokenizer.json": TOKENIZER | (tokenizer or {})}
    for name, content in (everything | (files or {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        (folder / name).write_text(text, encoding="utf-8")
    return folder
