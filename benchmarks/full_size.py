"""Models of real models' sizes with random weights, made in seconds and with no network.

Every token that they can write is a word, so a reply is text, never repeats, and runs to its cap.
"""

import functools
import itertools
import random
import string
from dataclasses import dataclass

import gguf
import numpy as np

from corral.engine.builds.trial_models import random_blocks
from corral.library.bench import prose
from tests.support.gguf_files import add_value, finish
from tests.support.tiny import CHATML

_CONTROL = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
_UNWRITTEN = [*_CONTROL, *(f"<0x{byte:02X}>" for byte in range(256))]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    experts: int = 0
    head: int = 128


SHAPES = {
    "8b": Shape(32, 4096, 32, 8, 14336, 128256),
    "30b-a3b": Shape(48, 2048, 32, 4, 768, 151936, experts=128),
    "tiny": Shape(2, 256, 2, 1, 512, 2048),
    "tiny-moe": Shape(2, 256, 2, 1, 256, 2048, experts=16),
}


def full_size(folder, name):
    """In the types that Q4_K_M gives each tensor."""
    path = folder / f"random-{name}-Q4_K_M.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write(path.with_suffix(".partial"), SHAPES[name]).replace(path)
    return path


def _words(count):
    """Those of the workloads' prompts, and made-up ones. The tokenizer needs each one's starts."""
    known = prose(5000, random.Random(0)).replace(".", "").split()
    starts = sorted({word[:end] for word in known for end in range(1, len(word) + 1)})
    spellings = (itertools.product(string.ascii_lowercase, repeat=n) for n in range(1, 5))
    made = map("".join, itertools.chain.from_iterable(spellings))
    return [f"▁{word}" for word in dict.fromkeys([*starts, *made])][:count]


def _write(path, shape):
    architecture = "qwen3moe" if shape.experts else "llama"
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    keys = {
        "block_count": shape.layers,
        "context_length": 131072,
        "embedding_length": shape.width,
        "feed_forward_length": shape.inner,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head,
        "attention.value_length": shape.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5e5,
    }
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": 8}
        keys |= {"expert_feed_forward_length": shape.inner}
    for key, value in keys.items():
        add_value(writer, f"{architecture}.{key}", value)
    words, kinds = _words(shape.vocabulary - len(_UNWRITTEN)), gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_UNWRITTEN, *words])
    writer.add_token_scores([0.0] * shape.vocabulary)
    types = [kinds.CONTROL] * len(_CONTROL) + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(words)
    writer.add_token_types(types)
    writer.add_chat_template(CHATML)

    # Layers share their numbers here, so that this takes one layer's memory.
    @functools.cache
    def blocks(role, kind, *size):
        spread = {"output": 3, "token_embd": size[-1] ** 0.5}.get(role, 0.3) / size[-1] ** 0.5
        return random_blocks(rng, kind, list(size), spread)

    def matrix(name, kind, *size):
        values = blocks(name.rpartition(".")[2], kind, *size)
        if name == "output":
            values[: len(_UNWRITTEN)] = 0
        writer.add_tensor(f"{name}.weight", values, raw_dtype=gguf.GGMLQuantizationType[kind])

    width, queries, keys = shape.width, shape.heads * shape.head, shape.kv_heads * shape.head
    each, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    norms = {"output": width}
    matrix("token_embd", "Q4_K", shape.vocabulary, width)
    matrix("output", "Q6_K", shape.vocabulary, width)
    for layer in range(shape.layers):
        block, finer = f"blk.{layer}", "Q6_K" if layer % 2 else "Q4_K"
        matrix(f"{block}.attn_q", "Q4_K", queries, width)
        matrix(f"{block}.attn_k", "Q4_K", keys, width)
        matrix(f"{block}.attn_v", finer, keys, width)
        matrix(f"{block}.attn_output", "Q4_K", width, queries)
        matrix(f"{block}.ffn_gate{suffix}", "Q4_K", *each, shape.inner, width)
        matrix(f"{block}.ffn_up{suffix}", "Q4_K", *each, shape.inner, width)
        matrix(f"{block}.ffn_down{suffix}", finer, *each, width, shape.inner)
        norms |= {f"{block}.attn": width, f"{block}.ffn": width}
        if shape.experts:
            norms |= {f"{block}.attn_q": shape.head, f"{block}.attn_k": shape.head}
            router = rng.standard_normal((shape.experts, width), np.float32) * 0.02
            writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
    for name, size in norms.items():
        writer.add_tensor(f"{name}_norm.weight", np.ones(size, np.float32))
    return finish(writer)
