"""Models that are made here, once, and cached."""

import math
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

import corral
from benchmarks.tools import CACHE, SMOL, native
from corral.engine.kernels.ggml import Ggml
from corral.gguf.header import read_header
from tests.gguf_files import add_value, finish

_LAYERS, _WIDTH, _INNER, _HEADS, _KV_HEADS = 16, 2048, 8192, 32, 8


def smol_1_7b() -> Path:
    """SmolLM2-1.7B-Instruct in Q4_K_M, as llama.cpp's own tool quantises it."""
    name = "HuggingFaceTB/SmolLM2-1.7B-Instruct:F16"
    return _quantised("SmolLM2-1.7B-Instruct", lambda _: corral.pull(name).path)


def random_1b() -> Path:
    """Llama 3.2 1B's layers in Q4_K_M, with random weights and SmolLM2's tokenizer and template."""
    return _quantised("random-1b", _write_f16)


def random_moe() -> Path:
    """Four of Qwen3-30B-A3B's layers, with random weights in the types that Q4_K_M gives them."""
    path = CACHE / "random-moe-Q4_K_M.gguf"
    if not path.exists():
        _write_moe(path.with_suffix(".partial")).replace(path)
    return path


def _quantised(name, make_f16):
    path = CACHE / f"{name}-Q4_K_M.gguf"
    if not path.exists():
        quantize = native("llama-quantize")
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            full, packed = make_f16(Path(work) / "f16.gguf"), Path(work) / "packed.gguf"
            subprocess.run([quantize, full, packed, "Q4_K_M"], check=True, capture_output=True)
            packed.replace(path)
    return path


def _start(path, architecture, settings):
    """A writer with those settings, and with SmolLM2's tokenizer and template."""
    smol = read_header(corral.pull(SMOL).path).metadata
    writer = gguf.GGUFWriter(path, architecture)
    settings = settings | {
        "context_length": 32768,
        "embedding_length": _WIDTH,
        "feed_forward_length": _INNER,
        "attention.head_count": _HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    own = {f"{architecture}.{key}": value for key, value in settings.items()}
    for key, value in (own | {k: v for k, v in smol.items() if "tokenizer." in k}).items():
        add_value(writer, key, value)
    return writer, len(smol["tokenizer.ggml.tokens"])


def _write_moe(path):
    layers, experts, inner, head, kv_heads = 4, 128, 768, 128, 4
    settings = {
        "block_count": layers,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
    }
    (writer, tokens), rng = _start(path, "qwen3moe", settings), np.random.default_rng(0)
    with Ggml(native("libggml-cpu.so")) as ggml:
        noise = rng.standard_normal((4096, 256)) * 0.02
        pools = {
            k: ggml.bytes_of(ggml.tensor(k, noise)).reshape(4096, -1).copy()
            for k in ("Q4_K", "Q6_K")
        }

    # Quantising billions of values takes minutes, so each matrix draws on a few real blocks.
    def matrix(name, kind, *shape):
        blocks = rng.choice(pools[kind], math.prod(shape) // 256).reshape(*shape[:-1], -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])

    matrix("token_embd", "Q6_K", tokens, _WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(_WIDTH, np.float32))
    for layer in range(layers):
        block, finer = f"blk.{layer}", "Q6_K" if layer % 2 else "Q4_K"
        matrix(f"{block}.attn_q", "Q4_K", _HEADS * head, _WIDTH)
        matrix(f"{block}.attn_k", "Q4_K", kv_heads * head, _WIDTH)
        matrix(f"{block}.attn_v", finer, kv_heads * head, _WIDTH)
        matrix(f"{block}.attn_output", "Q4_K", _WIDTH, _HEADS * head)
        matrix(f"{block}.ffn_gate_exps", "Q4_K", experts, inner, _WIDTH)
        matrix(f"{block}.ffn_up_exps", "Q4_K", experts, inner, _WIDTH)
        matrix(f"{block}.ffn_down_exps", finer, experts, _WIDTH, inner)
        router = rng.standard_normal((experts, _WIDTH), np.float32) * 0.02
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
        for name, size in (("attn", _WIDTH), ("ffn", _WIDTH), ("attn_q", head), ("attn_k", head)):
            writer.add_tensor(f"{block}.{name}_norm.weight", np.ones(size, np.float32))
    return finish(writer)


def _write_f16(path):
    settings = {"block_count": _LAYERS, "attention.head_count_kv": _KV_HEADS}
    writer, tokens = _start(path, "llama", settings)

    # Each matrix is a window onto one run of random numbers, which is quick and takes no memory.
    rng = np.random.default_rng(0)
    noise = (rng.standard_normal((tokens + 1) * _WIDTH, np.float32) * 0.02).astype(np.float16)

    def matrix(name, rows, columns):
        start = rng.integers(len(noise) - rows * columns)
        writer.add_tensor(name, noise[start : start + rows * columns].reshape(rows, columns))

    matrix("token_embd.weight", tokens, _WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(_WIDTH, np.float32))
    kv = _WIDTH // _HEADS * _KV_HEADS
    rows = {"attn_q": _WIDTH, "attn_k": kv, "attn_v": kv, "attn_output": _WIDTH}
    for layer in range(_LAYERS):
        for name, count in (rows | {"ffn_gate": _INNER, "ffn_up": _INNER}).items():
            matrix(f"blk.{layer}.{name}.weight", count, _WIDTH)
        matrix(f"blk.{layer}.ffn_down.weight", _WIDTH, _INNER)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(_WIDTH, np.float32))
    return finish(writer)
