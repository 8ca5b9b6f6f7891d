"""Random-weight models of each kind of memory, which the engine loads and runs."""

import re

import gguf
import numpy as np

from tests.gguf_files import add_value, finish

ARCHITECTURES = {
    "llama": "llama",
    "gemma3": "gemma3",
    "moe": "llama",
    "hybrid": "lfm2",
    "mamba": "mamba",
}
KINDS = tuple(ARCHITECTURES)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MARKER = r"<\|\w+\|?>|<\w+\|>|</?(?:think|tool_call|tool_response)>"
_HEAD, _EXPERTS, _STATE, _RANK = 32, 4, 16, 8


def tiny_model(folder, kind, *, width=64, layers=6, template=CHATML):
    """Each byte and each marker of the template is a token.

    Replies are lower-case letters, and practically never end."""
    rng = np.random.default_rng(KINDS.index(kind))
    architecture = ARCHITECTURES[kind]
    writer = gguf.GGUFWriter(folder / f"tiny-{kind}.gguf", architecture)
    for key, value in _settings(kind, width, layers).items():
        add_value(writer, f"{architecture}.{key}", value)
    tokens = _add_vocabulary(writer, template)

    def add(name, *shape):
        values = rng.standard_normal(shape, np.float32)
        if name.endswith("norm.weight"):
            values = np.ones(shape, np.float32)
        elif name.endswith("ssm_a"):
            values = -np.abs(values) / 20
        elif name != "token_embd.weight":
            values *= shape[-1] ** -0.5
        if name == "output.weight":
            values *= 8 * np.array([[len(t) == 1 and "a" <= t <= "z"] for t in tokens])
        writer.add_tensor(name, values)

    add("token_embd.weight", len(tokens), width)
    add("token_embd_norm.weight" if kind == "hybrid" else "output_norm.weight", width)
    add("output.weight", len(tokens), width)
    for layer in range(layers):
        for name, shape in _block(kind, width, layer).items():
            add(f"blk.{layer}.{name}" + ".weight" * (name not in _BARE), *shape)
    return finish(writer)


_BARE = {"ssm_a", "ssm_d", "ssm_conv1d.bias", "ssm_dt.bias"}


def _settings(kind, width, layers):
    heads = width // _HEAD
    common = {
        "block_count": layers,
        "context_length": 16384,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "attention.head_count": heads,
        "attention.head_count_kv": heads // 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    own = {
        "gemma3": {"attention.sliding_window": 64},
        "moe": {"expert_count": _EXPERTS, "expert_used_count": 2},
        "hybrid": {
            "shortconv.l_cache": 3,
            "attention.head_count_kv": [heads // 2 * (layer % 2) for layer in range(layers)],
        },
        "mamba": {
            "feed_forward_length": 0,
            "attention.head_count": 0,
            "attention.head_count_kv": 0,
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 2 * width,
            "ssm.state_size": _STATE,
            "ssm.time_step_rank": _RANK,
        },
    }
    return common | own.get(kind, {})


def _block(kind, width, layer):
    """The shape of each tensor, rows first."""
    inner = 2 * width
    if kind == "mamba":
        return {
            "attn_norm": [width],
            "ssm_in": [2 * inner, width],
            "ssm_conv1d": [inner, 4],
            "ssm_conv1d.bias": [inner],
            "ssm_x": [_RANK + 2 * _STATE, inner],
            "ssm_dt": [inner, _RANK],
            "ssm_dt.bias": [inner],
            "ssm_a": [inner, _STATE],
            "ssm_d": [inner],
            "ssm_out": [width, inner],
        }
    shapes = {"ffn_gate": [inner, width], "ffn_up": [inner, width], "ffn_down": [width, inner]}
    if kind == "moe":
        shapes = {f"{name}_exps": [_EXPERTS, *shape] for name, shape in shapes.items()}
        shapes["ffn_gate_inp"] = [_EXPERTS, width]
    shapes |= {"attn_norm": [width], "ffn_norm": [width]}
    if kind == "hybrid" and layer % 2 == 0:
        return shapes | {
            "shortconv.conv": [width, 3],
            "shortconv.in_proj": [3 * width, width],
            "shortconv.out_proj": [width, width],
        }
    shapes |= {"attn_q": [width, width], "attn_output": [width, width]}
    shapes |= {"attn_k": [width // 2, width], "attn_v": [width // 2, width]}
    if kind in ("gemma3", "hybrid"):
        shapes |= {"attn_q_norm": [_HEAD], "attn_k_norm": [_HEAD]}
    if kind == "gemma3":
        shapes |= {"post_attention_norm": [width], "post_ffw_norm": [width]}
    return shapes


def _add_vocabulary(writer, template):
    # Byte-level BPE spells the bytes that do not print as characters from 256 on.
    printing = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spare = iter(range(256, 512))
    spelled = [chr(byte if byte in printing else next(spare)) for byte in range(256)]
    # The engine wants at least one merge.
    markers = sorted(set(re.findall(_MARKER, template)) - set(_SPECIAL))
    tokens = [*_SPECIAL, *spelled, spelled[0] * 2, *markers]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges([f"{spelled[0]} {spelled[0]}"])
    kinds = gguf.TokenType
    types = dict.fromkeys(markers, kinds.USER_DEFINED) | dict.fromkeys(_SPECIAL, kinds.CONTROL)
    writer.add_token_types([types.get(token, kinds.NORMAL) for token in tokens])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    return tokens
