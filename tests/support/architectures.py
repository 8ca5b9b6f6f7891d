"""The keys and tensors that llama.cpp asks of each architecture, at any small size."""

from dataclasses import dataclass
from typing import NamedTuple

HEAD, EXPERTS, WINDOW = 32, 4, 64
_STATE, _STATE_HEADS, _TAPS = 32, 4, 4
# Stands for the size of the vocabulary, which depends on the template.
VOCABULARY = "vocabulary"


class Layout(NamedTuple):
    architecture: str
    keys: dict
    shapes: dict
    """Of each tensor, rows first. A name lacks its usual `.weight`."""


@dataclass(frozen=True)
class Blocks:
    """The pieces that architectures are put together from."""

    width: int
    layers: int

    @property
    def heads(self):
        return self.width // HEAD

    @property
    def kv_heads(self):
        return self.heads // 2

    @property
    def inner(self):
        return 2 * self.width

    def layout(self, architecture, block, keys=None, top=None):
        """`block` gives a layer's tensors from its number. `top` replaces the final norm."""
        shapes = {"token_embd": [VOCABULARY, self.width], **(top or self.norms("output"))}
        shapes["output"] = [VOCABULARY, self.width]
        return Layout(architecture, self.keys() | (keys or {}), shapes | self.stack(block))

    def keys(self):
        return {
            "block_count": self.layers,
            "context_length": 16384,
            "embedding_length": self.width,
            "feed_forward_length": self.inner,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }

    def stack(self, block):
        layers = range(self.layers)
        return {f"blk.{at}.{name}": shape for at in layers for name, shape in block(at).items()}

    def norms(self, *names):
        return {f"{name}_norm": [self.width] for name in names}

    def attention(self, length=HEAD, *, gated=False, normed=False):
        queries, cached = self.heads * length, self.kv_heads * length
        return {
            "attn_q": [queries * (1 + gated), self.width],
            "attn_output": [self.width, queries],
            "attn_k": [cached, self.width],
            "attn_v": [cached, self.width],
        } | ({"attn_q_norm": [length], "attn_k_norm": [length]} if normed else {})

    def dense(self, suffix=""):
        up = [self.inner, self.width]
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": up[::-1]}

    def experts(self):
        stacked = {name: [EXPERTS, *shape] for name, shape in self.dense("_exps").items()}
        return stacked | {"ffn_gate_inp": [EXPERTS, self.width]}

    def expert_keys(self):
        return {
            "expert_count": EXPERTS,
            "expert_used_count": 2,
            "expert_feed_forward_length": self.inner,
        }

    def mamba2(self):
        convolved = self.inner + 2 * _STATE
        return {
            "ssm_in": [self.inner + convolved + _STATE_HEADS, self.width],
            "ssm_conv1d": [convolved, _TAPS],
            "ssm_conv1d.bias": [convolved],
            "ssm_dt.bias": [_STATE_HEADS],
            "ssm_a": [_STATE_HEADS, 1],
            "ssm_d": [_STATE_HEADS, 1],
            "ssm_norm": [1, self.inner],
            "ssm_out": [self.width, self.inner],
        }

    def state_keys(self):
        return {
            "ssm.conv_kernel": _TAPS,
            "ssm.inner_size": self.inner,
            "ssm.state_size": _STATE,
            "ssm.time_step_rank": _STATE_HEADS,
            "ssm.group_count": 1,
        }

    def attends_in(self, layers):
        """A hybrid marks its other layers by giving them no cached heads."""
        counts = [self.kv_heads * (at in layers) for at in range(self.layers)]
        return {"attention.head_count_kv": counts}


_NO_ATTENTION = {"feed_forward_length": 0, "attention.head_count": 0, "attention.head_count_kv": 0}


def llama(b):
    return b.layout("llama", lambda _: b.dense() | b.norms("attn", "ffn") | b.attention())


def mixtral(b):
    keys = {"expert_count": EXPERTS, "expert_used_count": 2}
    return b.layout("llama", lambda _: b.experts() | b.norms("attn", "ffn") | b.attention(), keys)


def llama4(b):
    """The engine sets its window itself. Every second layer is a mixture."""

    def block(at):
        feed_forward = b.experts() | b.dense("_shexp") if at % 2 else b.dense()
        return feed_forward | b.norms("attn", "ffn") | b.attention()

    return b.layout("llama4", block, b.expert_keys() | {"interleave_moe_layer_step": 2})


def smallthinker(b):
    """Any window in its header stands for one of 4,096 tokens."""
    keys = b.expert_keys() | {"attention.sliding_window": WINDOW, "expert_gating_func": 1}
    block = b.experts() | b.norms("attn", "ffn") | b.attention()
    return b.layout("smallthinker", lambda _: block, keys)


def qwen3moe(b):
    block = b.experts() | b.norms("attn", "ffn") | b.attention(normed=True)
    return b.layout("qwen3moe", lambda _: block, b.expert_keys())


def deepseek2(b):
    """Latent attention, and a dense layer before the mixtures."""
    latent, rotated, query_rank = 64, 32, 32
    keys = b.expert_keys() | {
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.0,
        "rope.dimension_count": rotated,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": HEAD + rotated,
        "attention.value_length_mla": HEAD,
    }
    attention = b.norms("attn", "ffn") | {
        "attn_q_a": [query_rank, b.width],
        "attn_q_a_norm": [query_rank],
        "attn_q_b": [b.heads * (HEAD + rotated), query_rank],
        "attn_kv_a_mqa": [latent + rotated, b.width],
        "attn_kv_a_norm": [latent],
        "attn_k_b": [b.heads, latent, HEAD],
        "attn_v_b": [b.heads, HEAD, latent],
        "attn_output": [b.width, b.heads * HEAD],
    }
    mixture = b.experts() | b.dense("_shexp")
    return b.layout("deepseek2", lambda at: attention | (mixture if at else b.dense()), keys)


def _gemma_block(b, length=HEAD):
    around = b.norms("post_attention", "post_ffw")
    return b.dense() | b.norms("attn", "ffn") | b.attention(length, normed=True) | around


def gemma3(b):
    return b.layout("gemma3", lambda _: _gemma_block(b), {"attention.sliding_window": WINDOW})


def gemma4(b):
    """Layers with no window have longer heads, and the last two read earlier layers' caches."""
    slides = [at not in (b.layers - 3, b.layers - 1) for at in range(b.layers)]
    keys = {
        "embedding_length_per_layer_input": 0,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 2,
        "attention.key_length": 2 * HEAD,
        "attention.value_length": 2 * HEAD,
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
        "rope.dimension_count_swa": HEAD,
    }
    top = b.norms("output") | {"rope_freqs": [HEAD]}
    return b.layout("gemma4", lambda at: _gemma_block(b, HEAD * (2 - slides[at])), keys, top)


def gpt_oss(b):
    block = b.experts() | b.norms("attn", "post_attention") | b.attention()
    block |= {f"{name}.bias": shape[:-1] for name, shape in b.experts().items()}
    block |= {"attn_output.bias": [b.width], "attn_sinks": [b.heads]}
    keys = b.expert_keys() | {"attention.sliding_window": WINDOW}
    return b.layout("gpt-oss", lambda _: block, keys)


def qwen35(b):
    """Two layers of gated delta net, then one of gated attention."""
    groups, values = 2, _STATE_HEADS * _STATE
    convolved = values + 2 * groups * _STATE
    keys = b.state_keys() | {
        "ssm.inner_size": values,
        "ssm.group_count": groups,
        "full_attention_interval": 3,
        "rope.dimension_count": 16,
        "rope.dimension_sections": [3, 3, 2, 0],
    }
    delta_net = {
        "attn_qkv": [convolved, b.width],
        "attn_gate": [values, b.width],
        "ssm_conv1d": [convolved, _TAPS],
        "ssm_dt.bias": [_STATE_HEADS],
        "ssm_a": [_STATE_HEADS],
        "ssm_alpha": [_STATE_HEADS, b.width],
        "ssm_beta": [_STATE_HEADS, b.width],
        "ssm_norm": [_STATE],
        "ssm_out": [b.width, values],
    }

    def block(at):
        mixer = delta_net if (at + 1) % 3 else b.attention(gated=True, normed=True)
        return mixer | b.dense() | b.norms("attn", "post_attention")

    return b.layout("qwen35", block, keys)


def lfm2(b):
    convolution = {
        "shortconv.conv": [b.width, 3],
        "shortconv.in_proj": [3 * b.width, b.width],
        "shortconv.out_proj": [b.width, b.width],
    }

    def block(at):
        mixer = b.attention(normed=True) if at % 2 else convolution
        return b.dense() | b.norms("attn", "ffn") | mixer

    keys = b.attends_in(range(1, b.layers, 2)) | {"shortconv.l_cache": 3}
    return b.layout("lfm2", block, keys, b.norms("token_embd"))


def granitehybrid(b):
    attending = range(2, b.layers, 3)

    def block(at):
        mixer = b.attention() if at in attending else b.mamba2()
        return mixer | b.dense() | b.norms("attn", "ffn")

    return b.layout("granitehybrid", block, b.state_keys() | b.attends_in(attending))


def nemotron_h(b):
    """Each layer is one thing: every second one is a feed-forward, with no memory at all."""
    attending = range(4, b.layers, 6)
    feed_forward = {name: shape for name, shape in b.dense().items() if name != "ffn_gate"}

    def block(at):
        mixer = b.attention() if at in attending else b.mamba2()
        return b.norms("attn") | (feed_forward if at % 2 else mixer)

    keys = b.state_keys() | b.attends_in(attending)
    keys["feed_forward_length"] = [b.inner * (at % 2) for at in range(b.layers)]
    return b.layout("nemotron_h", block, keys | {"attention.layer_norm_epsilon": 1e-5})


def mamba(b):
    state, rank = 16, 8
    keys = _NO_ATTENTION | {
        "ssm.conv_kernel": _TAPS,
        "ssm.inner_size": b.inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": rank,
    }
    block = b.norms("attn") | {
        "ssm_in": [2 * b.inner, b.width],
        "ssm_conv1d": [b.inner, _TAPS],
        "ssm_conv1d.bias": [b.inner],
        "ssm_x": [rank + 2 * state, b.inner],
        "ssm_dt": [b.inner, rank],
        "ssm_dt.bias": [b.inner],
        "ssm_a": [b.inner, state],
        "ssm_d": [b.inner],
        "ssm_out": [b.width, b.inner],
    }
    return b.layout("mamba", lambda _: block, keys)


def mamba2(b):
    block = b.norms("attn") | b.mamba2()
    return b.layout("mamba2", lambda _: block, _NO_ATTENTION | b.state_keys())


def gemma3_projector(model_width):
    width, side, patch = HEAD, 64, 8
    vision = {
        "image_size": side,
        "patch_size": patch,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "block_count": 1,
        "embedding_length": width,
        "feed_forward_length": 2 * width,
        "projection_dim": model_width,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
    }
    block = {f"attn_{part}": [width, width] for part in ("q", "k", "v", "out")}
    block |= {"ln1": [width], "ln2": [width]}
    block |= {"ffn_up": [2 * width, width], "ffn_down": [width, 2 * width]}
    shapes = {
        "v.patch_embd": [width, 3, patch, patch],
        "v.position_embd": [(side // patch) ** 2, width],
        **{f"v.blk.0.{name}": shape for name, shape in block.items()},
        "mm.soft_emb_norm": [width],
        "mm.input_projection": [width, model_width],
    }
    keys = {"has_vision_encoder": True, "projector_type": "gemma3"}
    return Layout("clip", keys | {f"vision.{key}": value for key, value in vision.items()}, shapes)
