"""Random-weight models with the keys and tensors that Ollama's converters give each family.

Replies are lower-case letters. No norm is all ones, so that two swapped names change the reply.
"""

from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from corral.gguf.header import read_header
from tests.support.gguf_files import add_value, finish

WIDTH, HEAD, HEADS, INNER, EXPERTS, EYE = 64, 32, 2, 96, 4, 32
# Longer than any prompt, since Ollama's window takes in one token more than the engine's.
WINDOW = 512
_TOKENS, _TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_MARKERS = ["<pad>", "<eos>", "<bos>", "<|im_start|>", "<|im_end|>"]
_PRE = {"gemma4": "gemma4", "glm4moelite": "glm4"}
_COUNT = 416
_NORMAL, _CONTROL, _BYTE = 1, 3, 6
_NO_SUFFIX = ("ssm_a", "ssm_dt", "attn_sinks", "class_embedding", "embedding_vlm")


@dataclass
class Family:
    architecture: str
    keys: dict
    tensors: dict
    """Shapes, rows first. A name gets `.weight` unless it has an ending of its own."""
    tokenizer: str = "gpt2"
    image_tokens: dict = field(default_factory=dict)
    """By the ids that they have in the real model, which Ollama has built in."""
    image_size: tuple = ()
    """One that neither engine resizes."""
    constants: dict = field(default_factory=dict)
    """Tensors that are filled with one value, to hide a way in which the two engines differ."""


def _common(layers, **more):
    keys = {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": INNER,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 50000.0,
    }
    return {k: v for k, v in (keys | more).items() if v is not None}


def _blocks(count, block, start=""):
    each = block if callable(block) else lambda _: block
    return {f"{start}blk.{at}.{k}": v for at in range(count) for k, v in each(at).items()}


def _norms(*names, size=WIDTH):
    return {name: [size] for name in names}


def _biased(shapes):
    return shapes | {f"{name}.bias": shape[:1] for name, shape in shapes.items()}


def _attention(head=HEAD, gates=1, output="attn_output"):
    shapes = {"attn_q": [gates * HEADS * head, WIDTH], output: [WIDTH, HEADS * head]}
    return shapes | {"attn_k": [head, WIDTH], "attn_v": [head, WIDTH], "attn_norm": [WIDTH]}


def _qk_norms(head=HEAD):
    return _norms("attn_q_norm", "attn_k_norm", size=head)


def _tower(layers=2, **more):
    keys = {"block_count": layers, "embedding_length": EYE, "attention.head_count": 2}
    keys |= {"patch_size": 2, "num_channels": 3} | more
    return {f"vision.{key}": value for key, value in keys.items()}


def _eye_attention(output):
    return {name: [EYE, EYE] for name in ("attn_q", "attn_k", "attn_v", output)}


_DENSE = {"ffn_gate": [INNER, WIDTH], "ffn_up": [INNER, WIDTH], "ffn_down": [WIDTH, INNER]}
_SPARSE = {f"{k}_exps": [EXPERTS, *v] for k, v in _DENSE.items()}
_SPARSE |= {"ffn_gate_inp": [EXPERTS, WIDTH]}
_SHARED = {f"{name}_shexp": shape for name, shape in _DENSE.items()}
_MOE = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": INNER}
_EYE_GATED = {"ffn_gate": [48, EYE], "ffn_up": [48, EYE], "ffn_down": [EYE, 48]}
_LLAMA = _attention() | _DENSE | _norms("ffn_norm")
_GEMMA = _LLAMA | _qk_norms() | _norms("post_attention_norm", "post_ffw_norm")
_QWEN_IMAGE = {151652: "<|vision_start|>", 151653: "<|vision_end|>", 151655: "<|image_pad|>"}


def _gemma3(layers):
    keys = _common(layers, **{"attention.layer_norm_rms_epsilon": None, "rope.freq_base": None})
    keys |= {"attention.sliding_window": WINDOW, "mm_tokens_per_image": 4}
    if layers > 1:
        return Family("gemma3", keys, _blocks(layers, _GEMMA), "llama")
    # Ollama lets an image's tokens see the text after them, which no single layer can pass on.
    keys |= {"attention.sliding_window": 0, "rope.freq_base": 1e4}
    keys |= _tower(image_size=16, feed_forward_length=48, **{"attention.layer_norm_epsilon": 1e-6})
    block = _eye_attention("attn_output") | {"mlp.fc1": [48, EYE], "mlp.fc2": [EYE, 48]}
    block |= _norms("layer_norm1", "layer_norm2", size=EYE)
    tensors = _blocks(1, _GEMMA) | _blocks(2, _biased(block), "v.")
    tensors |= _biased({"v.patch_embedding": [EYE, 3, 2, 2], "v.post_layernorm": [EYE]})
    tensors |= {"v.position_embedding": [64, EYE], "mm.mm_soft_emb_norm": [EYE]}
    tensors |= {"mm.mm_input_projection": [EYE, WIDTH]}
    tokens = {108: "\n\n", 255999: "<start_of_image>", 256000: "<end_of_image>"}
    return Family("gemma3", keys, tensors, "llama", tokens, (16, 16))


def _gemma3_1b():
    keys = _common(26, **{"rope.freq_base": None, "attention.sliding_window": WINDOW})
    keys |= {"rope.global.freq_base": 1e6, "rope.local.freq_base": 5000.0}
    return Family("gemma3", keys | {"final_logit_softcapping": 3.0}, _blocks(26, _GEMMA), "llama")


def _embeddinggemma():
    keys = _common(6, pooling_type=1, **{"attention.sliding_window": WINDOW})
    tensors = _blocks(6, _GEMMA) | {"dense.0": [INNER, WIDTH], "dense.1": [WIDTH, INNER]}
    return Family("gemma3", keys, tensors, "llama")


def _gemma3n():
    layers, each = 25, 256  # The engine has these sizes built in.
    keys = _common(layers, **{"rope.freq_base_local": 5000.0, "attention.sliding_window": WINDOW})
    keys |= {
        "attention.sliding_window_pattern": [at % 5 != 4 for at in range(layers)],
        "attention.shared_kv_layers": layers - 20,
        # Only Ollama reads this, and its standard deviation lacks Bessel's correction.
        "activation_sparsity_scale": [1.6448536 * (INNER / (INNER - 1)) ** 0.5] * 10
        + [float("-inf")] * (layers - 10),
        "embedding_length_per_layer_input": each,
        "altup.num_inputs": 4,
        "altup.active_idx": 0,
    }
    block = _GEMMA | _norms("post_norm", "altup_router_norm", "laurel_post_norm")
    block |= {"inp_gate": [each, WIDTH], "proj": [WIDTH, each], "altup_correct_scale": [WIDTH]}
    block |= {"altup_predict_coef": [16, 4], "altup_correct_coef": [4, 4]}
    block |= {"altup_router": [4, WIDTH], "laurel_l": [64, WIDTH], "laurel_r": [WIDTH, 64]}
    tensors = _blocks(layers, block) | _per_layer(layers, each, short_by=4)
    tensors |= {"altup_proj": [3, WIDTH, WIDTH], "altup_unembd_proj": [3, WIDTH, WIDTH]}
    # Ollama 0.24 does not apply this scale.
    return Family("gemma3n", keys, tensors, "llama", constants={"correct_scale.weight": 1})


def _per_layer(layers, each, short_by=0):
    tensors = {"per_layer_model_proj": [layers * each, WIDTH], "per_layer_proj_norm": [each]}
    return tensors | {"per_layer_token_embd": [-short_by, layers * each]}


def _gemma4(sparse=False):
    slides = [True, False] if sparse else [True, True, False, True, False]
    keys = _common(len(slides), **{"attention.key_length": 64, "attention.value_length": 64})
    keys |= {
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 0 if sparse else 2,
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
        "rope.dimension_count": 64,
        "rope.dimension_count_swa": HEAD,
        "rope.freq_base_swa": 5000.0,
        "final_logit_softcapping": 30.0,
        "embedding_length_per_layer_input": 0 if sparse else 16,
    }
    if sparse:
        keys |= _MOE
        extra = _SPARSE | _norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        extra |= {"ffn_gate_inp.scale": [WIDTH], "ffn_gate_inp.per_expert_scale": [EXPERTS]}
    else:
        extra = {"inp_gate": [16, WIDTH], "proj": [WIDTH, 16], "post_norm": [WIDTH]}

    def block(at):
        head = HEAD if slides[at] else 64
        return _GEMMA | _attention(head) | _qk_norms(head) | extra | {"layer_output_scale": [1]}

    tensors = _blocks(len(slides), block) | {"rope_freqs": [32]}
    if not sparse:
        return Family("gemma4", keys, tensors | _per_layer(5, 16), "gemma4")
    keys |= _tower(feed_forward_length=48, **{"projector.scale_factor": 3})
    eye = _eye_attention("attn_out") | _EYE_GATED | _qk_norms(EYE // 2)
    eye |= _norms("ln1", "ln2", "attn_post_norm", "ffn_post_norm", size=EYE)
    tensors |= _blocks(2, eye, "v.") | {"mm.input_projection": [WIDTH, EYE]}
    tensors |= {"v.patch_embd": [EYE, 3, 2, 2], "v.position_embd": [2, 256, EYE]}
    tensors |= {"a.pre_encode.out": [EYE, EYE], "mm.a.input_projection": [WIDTH, EYE]}
    # The engines mask an image's tokens differently, so only the last layer attends.
    tokens, constants = {400: "<|image>", 401: "<image|>"}, {"blk.0.attn_output.weight": 0}
    return Family("gemma4", keys, tensors, "gemma4", tokens, (120, 84), constants)


def _gptoss(first_edition=False):
    keys = _common(4, **_MOE, **{"attention.sliding_window": WINDOW, "rope.scaling.factor": 32.0})
    keys |= {"rope.scaling.original_context_length": 128}
    del keys["expert_feed_forward_length"]
    attention, experts = _attention(output="attn_out"), dict(_SPARSE)
    block = {"attn_norm": attention.pop("attn_norm"), "ffn_norm": [WIDTH], "attn_sinks": [HEADS]}
    if first_edition:
        attention = {"attn_qkv": [(HEADS + 2) * HEAD, WIDTH], "attn_out": [WIDTH, HEADS * HEAD]}
        del experts["ffn_gate_exps"], experts["ffn_up_exps"]
        experts["ffn_gate_up_exps"] = [EXPERTS, 2 * INNER, WIDTH]
    block |= _biased(attention) | experts | {f"{k}.bias": v[:-1] for k, v in experts.items()}
    return Family("gptoss", keys, _blocks(4, block))


def _qwen3_tower(deepstack=()):
    keys = _tower(patch_size=64, spatial_merge_size=2, num_positional_embeddings=64)
    keys |= {"vision.shortest_edge": 64, "vision.deepstack_visual_indexes": list(deepstack)}
    block = _eye_attention("attn_out") | _norms("norm1", "norm2", size=EYE)
    block |= {"mlp.linear_fc1": [48, EYE], "mlp.linear_fc2": [EYE, 48]}
    tensors = _blocks(2, block, "v.")
    mergers = {f"deepstack_merger.{at}": 4 * EYE for at in range(len(deepstack))} | {"merger": EYE}
    for name, size in mergers.items():
        tensors |= {f"v.{name}.norm": [size], f"v.{name}.linear_fc1": [4 * EYE, 4 * EYE]}
        tensors |= {f"v.{name}.linear_fc2": [WIDTH, 4 * EYE]}
    patches = {"v.patch_embed": [3 * EYE, 2, 64, 64], "v.patch_embed.bias": [EYE]}
    return keys, _biased(tensors) | patches | {"v.pos_embed": [64, EYE]}


def _delta_net(architecture):
    state, groups, heads = 16, 2, 4
    both, values = (2 * groups + heads) * state, heads * state
    keys = _common(6, **{"attention.head_count_kv": [0, 0, 1] * 2, "rope.dimension_count": 16})
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": values, "ssm.state_size": state}
    keys |= {"ssm.group_count": groups, "ssm.time_step_rank": heads}
    recurrent = {"attn_qkv": [both, WIDTH], "attn_gate": [values, WIDTH], "ssm_conv1d": [both, 4]}
    recurrent |= {"ssm_dt": [heads], "ssm_a": [heads], "ssm_norm": [state]}
    recurrent |= {"ssm_out": [WIDTH, values], "attn_norm": [WIDTH]}
    if architecture == "qwen3next":
        recurrent["ssm_ba"] = [2 * heads, WIDTH]
    else:
        recurrent |= {"ssm_beta": [heads, WIDTH], "ssm_alpha": [heads, WIDTH]}
        keys |= {"ssm.v_head_reordered": True, "rope.mrope_interleaved": True}
        keys |= dict.fromkeys(("mrope_sections", "rope.dimension_sections"), (3, 3, 2))
    rest = _DENSE | _norms("post_attention_norm")
    if architecture != "qwen35":
        keys |= _MOE | {"expert_shared_feed_forward_length": INNER}
        rest = _SPARSE | _SHARED | _norms("post_attention_norm", "ffn_gate_inp_shexp")
    full = _attention(gates=2) | _qk_norms()
    tensors = _blocks(6, lambda at: (full if at % 3 == 2 else recurrent) | rest)
    if architecture != "qwen35":
        return Family(architecture, keys, tensors)
    eye_keys, eye = _qwen3_tower()
    keys |= eye_keys | {"vision_start_token_id": 400, "vision_end_token_id": 401}
    tensors |= eye | {"mtp.fc": [WIDTH, 2 * WIDTH]}
    tokens = dict(enumerate(_QWEN_IMAGE.values(), 400))
    return Family(architecture, keys | {"image_token_id": 402}, tensors, "gpt2", tokens, (512, 384))


def _qwen3vl():
    keys, tensors = _qwen3_tower(deepstack=[1])
    keys |= _common(3, mrope_sections=[6, 5, 5])
    tensors |= _blocks(3, _LLAMA | _qk_norms())
    return Family("qwen3vl", keys, tensors, "gpt2", _QWEN_IMAGE, (512, 384))


def _qwen25vl():
    keys = _common(3, **{"rope.mrope_section": [4, 6, 6], "rope.dimension_count": HEAD})
    keys |= _tower(8, patch_size=14, spatial_merge_size=2, fullatt_block_indexes=[7])
    keys |= {"rope.scaling.type": "mrope", "vision.max_pixels": 168 * 168}
    eye = _biased(_eye_attention("attn_out") | _EYE_GATED) | _norms("ln1", "ln2", size=EYE)
    biases = {"attn_q.bias": [HEADS * HEAD], "attn_k.bias": [HEAD], "attn_v.bias": [HEAD]}
    tensors = _blocks(3, _LLAMA | biases) | _blocks(8, eye, "v.") | {"v.merger.ln_q": [EYE]}
    tensors |= _biased({"v.merger.mlp.0": [4 * EYE, 4 * EYE], "v.merger.mlp.2": [WIDTH, 4 * EYE]})
    tensors |= {f"v.patch_embd_{frame}": [EYE, 3, 14, 14] for frame in (0, 1)}
    return Family("qwen25vl", keys, tensors, "gpt2", _QWEN_IMAGE, (168, 168))


def _mistral3(yarn=False):
    keys = _common(3, **{"rope.dimension_count": HEAD})
    if yarn:
        scaling = {"type": "yarn", "factor": 16.0, "original_context_length": 16}
        scaling |= {"beta_fast": 2.0, "beta_slow": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
        keys |= {f"rope.scaling.{k}": v for k, v in scaling.items()} | {"rope.scaling_beta": 0.5}
        return Family("mistral3", keys, _blocks(3, _LLAMA))
    keys |= _tower(image_size=64, feed_forward_length=48, **{"attention.key_length": EYE // 2})
    eye = _eye_attention("attn_output") | _EYE_GATED | _norms("attn_norm", "ffn_norm", size=EYE)
    tensors = _blocks(3, _LLAMA) | _blocks(2, eye, "v.") | {"v.patch_conv": [EYE, 3, 2, 2]}
    tensors |= _norms("v.encoder_norm", "mm.norm", size=EYE) | {"mm.linear_1": [WIDTH, EYE]}
    tensors |= {"mm.linear_2": [WIDTH, WIDTH], "mm.patch_merger.merging_layer": [EYE, 4 * EYE]}
    tokens = {10: "[IMG]", 12: "[IMG_BREAK]", 13: "[IMG_END]"}
    return Family("mistral3", keys | {"spatial_merge_size": 2}, tensors, "gpt2", tokens, (16, 16))


def _llama4():
    keys = _common(4, **_MOE, interleave_moe_layer_step=2, **{"rope.dimension_count": HEAD})
    keys |= {"attention.head_dim": HEAD, "expert_used_count": 1}
    # An image is one token, since the two engines put those of a tile in different orders.
    keys |= _tower(image_size=4, layer_norm_epsilon=1e-5, pixel_shuffle_ratio=0.5)
    keys |= {"vision.rope.freq_base": 10000.0, "vision.max_upscaling_size": 4}
    sparse = _attention() | _SPARSE | _SHARED | _norms("ffn_norm")
    eye = _eye_attention("attn_output") | {"mlp.fc1": [48, EYE], "mlp.fc2": [EYE, 48]}
    eye |= _norms("attn_norm", "ffn_norm", size=EYE)
    tensors = _blocks(4, lambda at: sparse if at % 2 else _LLAMA) | _blocks(2, _biased(eye), "v.")
    tensors |= _biased(_norms("v.layernorm_pre", "v.layernorm_post", size=EYE))
    tensors |= {"v.patch_embedding": [EYE, 12], "v.class_embedding": [EYE]}
    tensors |= {"v.positional_embedding_vlm": [5, EYE], "mm.linear_1": [WIDTH, 48]}
    tensors |= {"v.vision_adapter.mlp.fc1": [48, 4 * EYE], "v.vision_adapter.mlp.fc2": [48, 48]}
    tokens = {200080: "<|image_start|>", 200081: "<|image_end|>", 200090: "<|image|>"}
    # Ollama 0.24 normalises the queries of the layers that have no RoPE too.
    constants = {"blk.3.attn_q.weight": 0}
    return Family(
        "llama4", keys, tensors, "gpt2", tokens | {200092: "<|patch|>"}, (4, 4), constants
    )


def _olmo3():
    keys = _common(4, **{"attention.sliding_window": WINDOW, "rope.scaling.type": "yarn"})
    keys |= {"attention.sliding_window_pattern": [True, True, True, False]}
    keys |= {"rope.scaling.factor": 8.0, "rope.scaling.attn_factor": 1.2079}
    keys |= {"rope.scaling.original_context_length": 512}
    block = _attention() | _DENSE | _norms("post_attention_norm", "post_ffw_norm", "attn_q_norm")
    del block["attn_norm"]
    return Family("olmo3", keys, _blocks(4, block | {"attn_k_norm": [HEAD]}))


def _lfm2():
    keys = _common(4, feed_forward_length=3 * INNER // 2, **{"shortconv.l_cache": 3})
    keys |= {"attention.head_count_kv": [0, 1, 0, 1]}
    short = {"shortconv.conv": [WIDTH, 3], "shortconv.in_proj": [3 * WIDTH, WIDTH]}
    short |= {"shortconv.out_proj": [WIDTH, WIDTH]} | _DENSE | _norms("attn_norm", "ffn_norm")
    return Family("lfm2", keys, _blocks(4, lambda at: _LLAMA | _qk_norms() if at % 2 else short))


def _glm4moelite():
    keys = _common(3, **_MOE, leading_dense_block_count=1, expert_shared_count=1)
    keys |= {"attention.head_count_kv": HEADS, "attention.key_length": 64}
    keys |= {"attention.value_length": 64, "rope.dimension_count": 32}
    keys |= {"attention.q_lora_rank": 32, "attention.kv_lora_rank": 64}
    keys |= {"attention.key_length_mla": 96, "attention.value_length_mla": 64}
    keys |= {"expert_weights_scale": 1.8, "expert_weights_norm": True, "expert_gating_func": 2}
    latent = {"attn_q_a": [32, WIDTH], "attn_q_a_norm": [32], "attn_q_b": [HEADS * 64, 32]}
    latent |= {"attn_kv_a_mqa": [96, WIDTH], "attn_kv_a_norm": [64], "attn_k_b": [HEADS, 64, 32]}
    latent |= {"attn_v_b": [HEADS, 64, 64], "attn_output": [WIDTH, HEADS * 64]}
    latent |= _norms("attn_norm", "ffn_norm")
    sparse = _SPARSE | _SHARED | {"exp_probs_b.bias": [EXPERTS]}
    return Family("glm4moelite", keys, _blocks(3, lambda at: latent | (sparse if at else _DENSE)))


FAMILIES = {
    "gemma3": _gemma3(1),
    "gemma3-4b": _gemma3(34),
    "gemma3-1b": _gemma3_1b(),
    "embeddinggemma": _embeddinggemma(),
    "gemma3n": _gemma3n(),
    "gemma4": _gemma4(sparse=True),
    "gemma4-e2b": _gemma4(),
    "gpt-oss": _gptoss(),
    "gpt-oss-first": _gptoss(first_edition=True),
    "qwen3.5": _delta_net("qwen35"),
    "qwen3.5-moe": _delta_net("qwen35moe"),
    "qwen3-next": _delta_net("qwen3next"),
    "qwen2.5vl": _qwen25vl(),
    "qwen3-vl": _qwen3vl(),
    "mistral-small3.1": _mistral3(),
    "devstral-2": _mistral3(yarn=True),
    "llama4": _llama4(),
    "olmo3": _olmo3(),
    "lfm2": _lfm2(),
    "glm-4.7-flash": _glm4moelite(),
}
PLAIN_LLAMA = Family("llama", _common(2, **{"rope.dimension_count": HEAD}), _blocks(2, _LLAMA))


def _vocabulary(family):
    if family.tokenizer == "gpt2":
        # Byte-level BPE spells the bytes that do not print as characters from 256 on.
        printing, spare = (
            [*range(33, 127), *range(161, 173), *range(174, 256)],
            iter(range(256, 512)),
        )
        pieces = [chr(byte if byte in printing else next(spare)) for byte in range(256)]
    else:
        pieces = [*map(chr, range(33, 127)), "▁", "\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens = [*_MARKERS, *pieces, "th", "the"]
    tokens += [text for at, text in family.image_tokens.items() if at >= _COUNT]
    tokens += [tokens[at] for at in family.image_tokens if at < len(tokens)]
    tokens += [f"<unused{at}>" for at in range(len(tokens), _COUNT)]
    for at, text in family.image_tokens.items():
        if at < _COUNT:
            tokens[at] = text
    is_spm = family.tokenizer == "llama"
    special = {*_MARKERS, *([] if is_spm else family.image_tokens.values())}
    types = [
        _CONTROL if token in special else _BYTE if is_spm and token[:3] == "<0x" else _NORMAL
        for token in tokens
    ]
    return {
        "tokenizer.ggml.model": "gpt2" if family.tokenizer == "gpt2" else "llama",
        "tokenizer.ggml.pre": _PRE.get(family.architecture, "default"),
        _TOKENS: tokens,
        _TYPES: types,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.merges": [] if is_spm else ["t h", "th e"],
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_bos_token": family.tokenizer != "gpt2"
        and "dense.0" not in family.tensors,
    }


def _values(name, shape, rng, family):
    values, architecture = rng.standard_normal(shape, np.float32), family.architecture
    for ending, value in family.constants.items():
        if name.endswith(ending):
            return np.full(shape, value, np.float32)
    if name == "mm.input_projection.weight":
        # It keeps norms, since Ollama 0.24 normalises after it and the engine before.
        return np.linalg.qr(values)[0] * (WIDTH / EYE) ** 0.5
    if name.endswith("ssm_a"):
        return -np.abs(values) / 20
    if name.endswith(".bias"):
        return values / 4
    if len(shape) == 1 and not name.endswith(("sinks", "_shexp.weight")):
        # Deep random models are chaotic, unless each layer adds little.
        is_added = "post_" in name and family.keys.get("block_count", 0) > 10
        return (1 + np.tanh(values) / 2) * (0.15 if is_added else 1)
    if architecture == "llama4" and shape[-2] == WIDTH:
        # Ollama 0.24 subtracts the mean in this family's norms, so here there is none to subtract.
        values -= values.mean(-2, keepdims=True)
    return values * (np.prod(shape[1:]) if "patch" in name else shape[-1]) ** -0.5


def _type_of(name, shape, architecture, is_packed):
    if architecture == "gptoss" and "_exps" in name:
        return Type.MXFP4 if name.endswith(".weight") else Type.BF16 if is_packed else Type.F32
    if architecture == "qwen3vl" and name.startswith("v.") and name.endswith("attn_v.weight"):
        return Type.Q8_0  # The published towers mix types.
    is_half = name.startswith(("v.", "mm.")) and len(shape) > 1
    return Type.F16 if is_half and not name.endswith(("vlm", "position_embd.weight")) else Type.F32


def write_model(path, family, metadata=None, *, real_ids=False):
    """`metadata` adds or replaces whole keys, and None leaves one out.

    With `real_ids`, the image tokens' embeddings are also where Ollama looks for them.
    """
    family = FAMILIES.get(family) if isinstance(family, str) else family
    keys = {f"{family.architecture}.{key}": value for key, value in family.keys.items()}
    keys |= _vocabulary(family) | (metadata or {})
    writer, rng = gguf.GGUFWriter(path, family.architecture), np.random.default_rng(1)
    for key, value in keys.items():
        if value not in (None, []):
            add_value(writer, key, value)
    _add_embeddings(writer, family, keys[_TOKENS], rng, real_ids)
    is_packed = "blk.0.ffn_gate_up_exps" in family.tensors
    for name, shape in (family.tensors | _norms("output_norm")).items():
        if not name.endswith((".bias", ".scale", "per_expert_scale", *_NO_SUFFIX)):
            name += ".weight"
        shape = [shape[0] + len(keys[_TOKENS]), shape[1]] if shape[0] <= 0 else shape
        kind = _type_of(name, shape, family.architecture, is_packed)
        values = _values(name, shape, rng, family).astype(np.float32)
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish(writer)
    return _with_type_4(path) if is_packed else path


def _add_embeddings(writer, family, tokens, rng, real_ids):
    # Ollama lists one more token for Gemma 3 than it has embeddings for.
    count = len(tokens) - (family.architecture == "gemma3")
    scale = WIDTH**-0.5 if family.architecture.startswith("gemma") else 1
    embeddings, output = rng.standard_normal((2, count, WIDTH), np.float32)
    if family.architecture == "llama4":
        # Ollama puts other tokens around an image than the engine does.
        around = [tokens.index(text) for text in family.image_tokens.values()]
        embeddings[around] = embeddings[tokens.index("x")]
        embeddings -= embeddings.mean(1, keepdims=True)
    embeddings = (embeddings * scale).astype(np.float16)
    if real_ids and (rows := max(family.image_tokens, default=0) + 1) > count:
        embeddings = np.pad(embeddings, [(0, rows - count), (0, 0)])
        for at, text in family.image_tokens.items():
            embeddings[at] = embeddings[tokens.index(text)]
    writer.add_tensor("token_embd.weight", embeddings)
    if "dense.0" not in family.tensors:
        output *= np.array([[len(t) == 1 and "a" <= t <= "z"] for t in tokens[:count]])
        writer.add_tensor("output.weight", (output * 3 * WIDTH**-0.5).astype(np.float16))


def _with_type_4(path):
    """Any bytes are valid MXFP4 in either packing, so only the tensors' type has to change."""
    content = bytearray(path.read_bytes())
    for tensor in read_header(path).tensors:
        if tensor.type == "MXFP4":
            end_of_name = content.index(tensor.name.encode()) + len(tensor.name)
            content[end_of_name + 4 + 8 * len(tensor.shape)] = 4
    path.write_bytes(content)
    return path


def write_llava_projector(path):
    """As LLaVA 1.5's was published: with no type, and with the two feed-forward names swapped."""
    writer, rng = gguf.GGUFWriter(path, "clip"), np.random.default_rng(2)
    keys = _tower(3, image_size=16, feed_forward_length=48, projection_dim=WIDTH)
    keys |= {"vision.attention.layer_norm_epsilon": 1e-5, "use_gelu": False}
    keys |= {"vision.image_mean": [0.5] * 3, "vision.image_std": [0.25] * 3}
    for key, value in (keys | {"has_vision_encoder": True, "has_llava_projector": True}).items():
        add_value(writer, f"clip.{key}", value)
    block = _eye_attention("attn_out") | _norms("ln1", "ln2", size=EYE)
    block |= {"ffn_down": [48, EYE], "ffn_up": [EYE, 48]}
    shapes = _blocks(3, block, "v.") | {"v.pre_ln": [EYE]}
    shapes = _biased(shapes | {"mm.0": [WIDTH, EYE], "mm.2": [WIDTH, WIDTH]})
    shapes |= {"v.patch_embd": [EYE, 3, 2, 2], "v.position_embd": [65, EYE], "v.class_embd": [EYE]}
    for name, shape in shapes.items():
        name += "" if name.endswith((".bias", "class_embd")) else ".weight"
        values = _values(name, shape, rng, Family("clip", {}, {}))
        writer.add_tensor(name, values.astype(np.float16) if "patch" in name else values)
    return finish(writer)
