"""Idefics3 and SmolVLM: a Llama decoder, and a SigLIP image encoder as its projector."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, FiniteFloat

from corral.store.convert.builtin.configs import LlamaConfig
from corral.store.convert.builtin.decoder import plan_decoder
from corral.store.convert.builtin.families import LLAMA
from corral.store.convert.checkpoint import Checkpoint, LayerCount, Scale, Size
from corral.store.convert.plan import ConversionPlan, FilePlan, Metadata, copy, module, prefixed

_VISION = "model.vision_model"
_TEXT = replace(LLAMA, renames={r"^model\.text_model\.": "model."})


class _TextConfig(LlamaConfig):
    model_type: Literal["llama"] = "llama"


class _VisionConfig(BaseModel):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 16
    image_size: Size = 224
    patch_size: Size = 32
    layer_norm_eps: Scale = 1e-6
    num_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _Config(BaseModel):
    text_config: _TextConfig
    vision_config: _VisionConfig
    scale_factor: Size = 2
    tie_word_embeddings: bool = False


class _Edge(BaseModel):
    longest_edge: Size


class _Preprocessor(BaseModel):
    size: _Edge
    image_mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    image_std: tuple[Scale, Scale, Scale]
    do_image_splitting: Literal[True] = True
    do_normalize: Literal[True] = True


class _Processor(BaseModel):
    image_processor: _Preprocessor | None = None


def plan_idefics3(checkpoint: Checkpoint) -> ConversionPlan:
    config = checkpoint.read("config.json", _Config)
    config.text_config.tie_word_embeddings |= config.tie_word_embeddings
    processor = checkpoint.read("processor_config.json", _Processor, optional=True)
    images = processor.image_processor or checkpoint.read("preprocessor_config.json", _Preprocessor)
    text = plan_decoder(_TEXT, checkpoint, config.text_config)
    return replace(text, files=[*text.files, _plan_projector(config, images)])


def _plan_projector(config: _Config, images: _Preprocessor) -> FilePlan:
    vision, text_width = config.vision_config, config.text_config.hidden_size
    hidden, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
    settings: Metadata = {
        "image_size": vision.image_size,
        "preproc_image_size": images.size.longest_edge,
        "image_mean": list(images.image_mean),
        "image_std": list(images.image_std),
        "patch_size": patch,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "projection_dim": text_width,
        "block_count": vision.num_hidden_layers,
        "attention.head_count": vision.num_attention_heads,
        "attention.layer_norm_epsilon": vision.layer_norm_eps,
        "projector.scale_factor": config.scale_factor,
    }
    metadata: Metadata = {
        "general.type": "mmproj",
        "clip.projector_type": "idefics3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        **prefixed("clip.vision", settings),
    }
    embeddings, patches = f"{_VISION}.embeddings", (vision.image_size // patch) ** 2
    tensors = [
        *module("v.patch_embd", f"{embeddings}.patch_embedding", (hidden, 3, patch, patch), "full"),
        copy(
            "v.position_embd.weight",
            f"{embeddings}.position_embedding.weight",
            (patches, hidden),
            "full",
        ),
        *module("v.post_ln", f"{_VISION}.post_layernorm", (hidden,)),
        copy(
            "mm.model.fc.weight",
            "model.connector.modality_projection.proj.weight",
            (text_width, hidden * config.scale_factor**2),
        ),
    ]
    for index in range(vision.num_hidden_layers):
        layer = f"{_VISION}.encoder.layers.{index}"
        for name, source, shape in (
            ("ln1", "layer_norm1", (hidden,)),
            ("attn_q", "self_attn.q_proj", (hidden, hidden)),
            ("attn_k", "self_attn.k_proj", (hidden, hidden)),
            ("attn_v", "self_attn.v_proj", (hidden, hidden)),
            ("attn_out", "self_attn.out_proj", (hidden, hidden)),
            ("ln2", "layer_norm2", (hidden,)),
            ("ffn_up", "mlp.fc1", (inner, hidden)),
            ("ffn_down", "mlp.fc2", (hidden, inner)),
        ):
            tensors += module(f"v.blk.{index}.{name}", f"{layer}.{source}", shape)
    return FilePlan("projector", "clip", metadata, tensors)
