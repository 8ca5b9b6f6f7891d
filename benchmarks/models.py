"""Models that are made here, once, and cached."""

import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

import corral
from benchmarks.tools import CACHE, SMOL, native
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


def _quantised(name, make_f16):
    path = CACHE / f"{name}-Q4_K_M.gguf"
    if not path.exists():
        quantize = native("llama-quantize")
        with tempfile.TemporaryDirectory(dir=CACHE) as work:
            full, packed = make_f16(Path(work) / "f16.gguf"), Path(work) / "packed.gguf"
            subprocess.run([quantize, full, packed, "Q4_K_M"], check=True, capture_output=True)
            packed.replace(path)
    return path


def _write_f16(path):
    smol = read_header(corral.pull(SMOL).path).metadata
    writer = gguf.GGUFWriter(path, "llama")
    settings = {
        "llama.block_count": _LAYERS,
        "llama.context_length": 32768,
        "llama.embedding_length": _WIDTH,
        "llama.feed_forward_length": _INNER,
        "llama.attention.head_count": _HEADS,
        "llama.attention.head_count_kv": _KV_HEADS,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    for key, value in (settings | {k: v for k, v in smol.items() if "tokenizer." in k}).items():
        add_value(writer, key, value)

    # Each matrix is a window onto one run of random numbers, which is quick and takes no memory.
    rng, tokens = np.random.default_rng(0), len(smol["tokenizer.ggml.tokens"])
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
