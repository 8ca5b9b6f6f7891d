"""The vision towers that Ollama keeps inside a model's weights, and the projectors they become."""

from __future__ import annotations

import math

from corral.gguf.header import Header
from corral.store.ollama.layouts import tensors
from corral.store.ollama.layouts.plan import RewritePlan, Tower, key, size

_HALVES = (0.5, 0.5, 0.5)
_CLIP_COLOURS = {
    "vision.image_mean": (0.48145466, 0.4578275, 0.40821073),
    "vision.image_std": (0.26862954, 0.26130258, 0.27577711),
}
# The engine cannot do without any of these.
KEYS = {
    "has_vision_encoder": True,
    "vision.block_count": key("vision.block_count"),
    "vision.embedding_length": key("vision.embedding_length"),
    "vision.feed_forward_length": size(r"^v\.blk\.0\.(ffn_up|mlp\.(linear_)?fc1)\.weight", 1),
    "vision.projection_dim": key("embedding_length"),
    "vision.attention.head_count": key("vision.attention.head_count"),
    "vision.attention.layer_norm_epsilon": key(
        "vision.attention.layer_norm_epsilon", "vision.layer_norm_epsilon", default=1e-6
    ),
    "vision.image_size": key("vision.image_size"),
    "vision.patch_size": key("vision.patch_size"),
    "vision.image_mean": key("vision.image_mean", default=_HALVES),
    "vision.image_std": key("vision.image_std", default=_HALVES),
}
RENAMES = {
    r"\.(layer_norm1|norm1|attn_norm)\.": ".ln1.",
    r"\.(layer_norm2|norm2|ffn_norm)\.": ".ln2.",
    r"\.attn_output\.": ".attn_out.",
    r"(blk\.\d+)\.mlp\.(linear_)?fc1\.": r"\1.ffn_up.",
    r"(blk\.\d+)\.mlp\.(linear_)?fc2\.": r"\1.ffn_down.",
    r"^v\.patch_(embedding|embed|conv|embd_0)\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(encoder_norm|layernorm_pre)\.": "v.pre_ln.",
    r"^v\.(post_layernorm|layernorm_post|merger\.norm|merger\.ln_q)\.": "v.post_ln.",
}


def _fuse_attention(plan: RewritePlan) -> None:
    for name in plan.named(r"\.attn_q\."):
        parts = [plan.tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        plan.tensors[name.replace("attn_q", "attn_qkv")] = tensors.stacked(parts)


def _split_frames(plan: RewritePlan) -> None:
    """One convolution over two frames of a video becomes one for each frame."""
    whole = plan.tensors["v.patch_embd.weight"]
    width, height, frames, planes = whole.shape
    shape = (width, height, 3, planes // 3)
    if frames != 2 or planes % 3:
        raise ValueError("its patch embedding has an unknown shape")
    plan.tensors["v.patch_embd.weight"] = tensors.computed(whole, shape, lambda v: v[:, 0])
    plan.tensors["v.patch_embd.weight.1"] = tensors.computed(whole, shape, lambda v: v[:, 1])


def _place_deepstack(plan: RewritePlan) -> None:
    """Ollama counts these mergers from 0, and the engine names each by the layer that it reads."""
    layers = plan.source.get("vision.deepstack_visual_indexes", ())
    plan.rename(
        {
            rf"^v\.deepstack_merger\.{at}\.(linear_)?": f"v.deepstack.{layer:d}."
            for at, layer in enumerate(layers)
        }
    )
    blocks = len(plan.named(r"\.attn_qkv\.weight"))
    plan.set("vision.is_deepstack_layers", [block in layers for block in range(blocks)])


def _pair_for_rope(plan: RewritePlan) -> None:
    heads = plan.get("vision.attention.head_count")
    for name in plan.named(r"\.attn_[qk]\.weight"):
        plan.tensors[name] = tensors.paired_for_rope(plan.tensors[name], heads)


def _add_row_break(plan: RewritePlan) -> None:
    """The projector puts the embedding of this token between an image's rows."""
    (embeddings,) = (t for t in plan.source.tensors if t.name == "token_embd.weight")
    token = plan.source.metadata["tokenizer.ggml.tokens"].index("[IMG_BREAK]")
    plan.tensors["v.token_embd.img_break"] = tensors.one_row(tensors.copied(embeddings), token)


def _side_of_positions(header: Header) -> int:
    positions = size(r"^v\.pos_embed\.weight", 1)(header) or 0
    return math.isqrt(positions) * int(header.get("vision.patch_size"))


GEMMA3 = Tower(kind="gemma3", keys={"use_gelu": True}, renames={r"^mm\.mm_": "mm."})

GEMMA4 = Tower(
    kind="gemma4v",
    keys={
        # Images keep their own size, and the engine scales their values itself.
        "vision.image_size": 224,
        "vision.image_mean": (0.0, 0.0, 0.0),
        "vision.image_std": (1.0, 1.0, 1.0),
        "vision.projector.scale_factor": key("vision.projector.scale_factor", default=3),
    },
)

QWEN25 = Tower(
    kind="qwen2.5vl_merger",
    keys={
        **_CLIP_COLOURS,
        "use_silu": True,
        "vision.image_size": 560,
        "vision.spatial_merge_size": key("vision.spatial_merge_size", default=2),
        "vision.n_wa_pattern": lambda h: key("vision.fullatt_block_indexes", default=[7])(h)[0] + 1,
    },
    renames={r"^v\.merger\.mlp\.": "mm."},
)

QWEN3 = Tower(
    kind="qwen3vl_merger",
    keys={
        "use_gelu": True,
        "vision.image_size": _side_of_positions,
        "vision.spatial_merge_size": key("vision.spatial_merge_size", default=2),
    },
    renames={r"^v\.merger\.linear_fc1\.": "mm.0.", r"^v\.merger\.linear_fc2\.": "mm.2."},
    edits=(_fuse_attention, _split_frames, _place_deepstack),
)

PIXTRAL = Tower(
    kind="pixtral",
    keys={
        **_CLIP_COLOURS,
        "use_silu": True,
        "vision.attention.layer_norm_epsilon": 1e-5,
        "vision.spatial_merge_size": key("spatial_merge_size", default=2),
    },
    renames={r"^mm\.linear_": "mm.", r"^mm\.norm\.": "mm.input_norm.", r"\.merging_layer": ""},
    edits=(_pair_for_rope, _add_row_break),
)

LLAMA4 = Tower(
    kind="llama4",
    keys={
        "use_gelu": True,
        "vision.projector.scale_factor": lambda h: round(
            1 / h.get("vision.pixel_shuffle_ratio", 0.5)
        ),
    },
    renames={
        r"^v\.vision_adapter\.mlp\.fc": "mm.model.mlp.",
        r"^mm\.linear_1\.": "mm.model.fc.",
        r"^v\.class_embedding$": "v.class_embd",
        r"^v\.positional_embedding_vlm$": "v.position_embd.weight",
    },
)
