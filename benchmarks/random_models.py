"""Models with the shapes and types of real ones, and random weights. They are for timing only."""

import functools
import math
import re
from typing import NamedTuple

import gguf
import numpy as np

import corral
from benchmarks.tools import CACHE, SMOL, native
from corral.engine.kernels.ggml import Ggml
from corral.gguf.header import read_header
from tests.support.gguf_files import add_value, finish

_WIDTH = 2048


class Mix(NamedTuple):
    """The types in a file. Every other layer's `ffn_down` is `finer`, and one matrix is `odd`."""

    attention: str
    feed_forward: str
    finer: str
    output: str
    odd: str


MIXES = {
    "Q4_K_M": Mix("Q4_K", "Q4_K", "Q6_K", "Q6_K", "Q4_K"),
    # Unsloth's UD-Q4_K_M.
    "UD": Mix("Q5_K", "IQ4_XS", "Q4_K", "Q6_K", "IQ4_NL"),
    "Q3_K_M": Mix("Q3_K", "Q3_K", "Q4_K", "Q6_K", "Q3_K"),
    "IQ3": Mix("IQ3_S", "IQ3_XXS", "IQ3_S", "Q5_K", "IQ3_XXS"),
    "IQ2": Mix("IQ2_S", "IQ2_XS", "IQ2_S", "Q5_K", "Q2_K"),
}


def llama_1b():
    """Llama 3.2 1B's layers."""
    return _cached("llama-1b", "llama", "Q4_K_M", _llama, layers=16, inner=8192, kv_heads=8)


def qwen_moe():
    """Four of Qwen3-30B-A3B's layers."""
    return _cached("moe", "qwen3moe", "Q4_K_M", _qwen_moe, layers=4, inner=768, experts=128)


def hybrid_2b(mix):
    """Qwen3.5-2B."""
    return _cached("hybrid-2b", "qwen35", mix, _hybrid, layers=24, inner=6144, heads=8)


def hybrid_35b(mix):
    """Eight of Qwen3.6-35B-A3B's 40 layers."""
    shape = {"layers": 8, "inner": 512, "heads": 16, "experts": 256}
    return _cached("hybrid-35b", "qwen35moe", mix, _hybrid, **shape)


def _cached(name, architecture, mix, fill, **shape):
    path = CACHE / f"random-{name}-{mix}.gguf"
    if not path.exists():
        model = _Model(path.with_suffix(".partial"), architecture, MIXES[mix], shape)
        fill(model, **shape)
        finish(model.writer).replace(path)
    return path


@functools.cache
def _pool(kind):
    """Quantising billions of values takes minutes, so each matrix draws on a few real blocks."""
    noise = np.random.default_rng(0).standard_normal((8191, 256)) * 0.02
    with Ggml(native("libggml-cpu.so")) as ggml:
        return ggml.bytes_of(ggml.tensor(kind, noise)).reshape(len(noise), -1).copy()


class _Model:
    def __init__(self, path, architecture, mix, shape):
        self.writer, self.mix = gguf.GGUFWriter(path, architecture), mix
        self._rng = np.random.default_rng(0)
        self.settings("", block_count=shape["layers"], feed_forward_length=shape["inner"])
        self.settings("", context_length=32768, embedding_length=_WIDTH)
        self.settings("attention.", layer_norm_rms_epsilon=1e-6)
        if "experts" in shape:
            inner = shape["inner"]
            self.settings(
                "expert_", count=shape["experts"], used_count=8, feed_forward_length=inner
            )

    def settings(self, prefix, **values):
        for key, value in values.items():
            add_value(self.writer, f"{self.writer.arch}.{prefix}{key}", value)

    def vocabulary(self, size=0):
        """SmolLM2's, padded to `size`. Only whole words can be sampled, so replies never end."""
        smol = dict(read_header(corral.pull(SMOL).path).metadata)
        names, kinds = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
        padding = [f"[PAD{number}]" for number in range(size - len(smol[names]))]
        smol[names] = tokens = [*smol[names], *padding]
        smol[kinds] = [*smol[kinds], *[int(gguf.TokenType.UNUSED)] * len(padding)]
        for key, value in smol.items():
            if key.startswith("tokenizer."):
                add_value(self.writer, key, value)
        self.matrix("token_embd", self.mix.attention, len(tokens), _WIDTH)
        output = self.matrix("output", self.mix.output, len(tokens), _WIDTH)
        output[[not re.fullmatch("Ġ[a-z]{3,}", token) for token in tokens]] = 0
        self.floats("output_norm.weight", _WIDTH, mean=8)

    def matrix(self, name, kind, *shape):
        blocks = self._rng.choice(_pool(kind), math.prod(shape) // 256).reshape(*shape[:-1], -1)
        self.writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
        return blocks

    def floats(self, name, *shape, mean=0.0, spread=0.0):
        self.writer.add_tensor(name, self._rng.standard_normal(shape, np.float32) * spread + mean)

    def norms(self, layer, **sizes):
        for name, size in sizes.items():
            self.floats(f"blk.{layer}.{name}_norm.weight", size, mean=1)

    def attention(self, layer, queries, keys, *, is_gated=False):
        at, kind = f"blk.{layer}.attn_", self.mix.attention
        self.matrix(f"{at}q", kind, queries * (1 + is_gated), _WIDTH)
        self.matrix(f"{at}k", kind, keys, _WIDTH)
        self.matrix(f"{at}v", self.mix.finer if layer % 2 else kind, keys, _WIDTH)
        self.matrix(f"{at}output", kind, _WIDTH, queries)

    def feed_forward(self, layer, inner, suffix="", *experts):
        at, mix = f"blk.{layer}.ffn_", self.mix
        gate, down = mix.feed_forward if layer else mix.odd, mix.feed_forward
        self.matrix(f"{at}gate{suffix}", gate, *experts, inner, _WIDTH)
        self.matrix(f"{at}up{suffix}", mix.feed_forward, *experts, inner, _WIDTH)
        self.matrix(f"{at}down{suffix}", mix.finer if layer % 2 else down, *experts, _WIDTH, inner)
        if experts:
            self.floats(f"{at}gate_inp.weight", *experts, _WIDTH, spread=0.02)

    def delta_net(self, layer, keys, heads, length):
        at, kind, values = f"blk.{layer}.", self.mix.attention, heads * length
        inputs = {"attn_qkv": 2 * keys + values, "attn_gate": values}
        for name, rows in (inputs | {"ssm_beta": heads, "ssm_alpha": heads}).items():
            self.matrix(at + name, kind, rows, _WIDTH)
        self.matrix(f"{at}ssm_out", kind, _WIDTH, values)
        self.floats(f"{at}ssm_conv1d.weight", inputs["attn_qkv"], 4, spread=0.4)
        self.floats(f"{at}ssm_dt.bias", heads)
        self.floats(f"{at}ssm_a", heads, mean=-0.1)
        self.norms(layer, ssm=length)


def _llama(model, layers, inner, kv_heads):
    model.settings("attention.", head_count=32, head_count_kv=kv_heads)
    model.vocabulary()
    for layer in range(layers):
        model.norms(layer, attn=_WIDTH, ffn=_WIDTH)
        model.attention(layer, _WIDTH, kv_heads * 64)
        model.feed_forward(layer, inner)


def _qwen_moe(model, layers, inner, experts):
    model.settings("attention.", head_count=32, head_count_kv=4, key_length=128, value_length=128)
    model.vocabulary()
    for layer in range(layers):
        model.norms(layer, attn=_WIDTH, ffn=_WIDTH, attn_q=128, attn_k=128)
        model.attention(layer, 32 * 128, 4 * 128)
        model.feed_forward(layer, inner, "_exps", experts)


def _hybrid(model, layers, inner, heads, experts=0):
    head, state, key_heads, value_heads = 256, 128, 16, 2 * heads
    model.settings("", full_attention_interval=4)
    model.settings("attention.", head_count=heads, head_count_kv=2)
    model.settings("attention.", key_length=head, value_length=head)
    model.settings("rope.", dimension_count=64, dimension_sections=[11, 11, 10, 0], freq_base=1e7)
    model.settings("ssm.", conv_kernel=4, state_size=state, inner_size=value_heads * state)
    model.settings("ssm.", group_count=key_heads, time_step_rank=value_heads)
    if experts:
        model.settings("expert_", shared_feed_forward_length=inner)
    model.vocabulary(248320)
    for layer in range(layers):
        model.norms(layer, attn=_WIDTH, post_attention=_WIDTH)
        if layer % 4 == 3:
            model.norms(layer, attn_q=head, attn_k=head)
            model.attention(layer, heads * head, 2 * head, is_gated=True)
        else:
            model.delta_net(layer, key_heads * state, value_heads, state)
        model.feed_forward(layer, inner, "_shexp" if experts else "")
        if experts:
            model.feed_forward(layer, inner, "_exps", experts)
            model.floats(f"blk.{layer}.ffn_gate_inp_shexp.weight", _WIDTH, spread=0.02)
