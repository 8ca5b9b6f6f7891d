"""The table of Ollama's layouts. The first row that fits a file applies.

The facts are those of Ollama's own loaders: `model/models` up to 0.24, and `llama/compat` since.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Sequence
from functools import partial

from corral.gguf.header import Header
from corral.store.ollama.layouts import tensors, towers
from corral.store.ollama.layouts.plan import Layout, RewritePlan, has_tensor, key, size

_PRE, _TOKENS, _TYPES = (f"tokenizer.ggml.{name}" for name in ("pre", "tokens", "token_type"))
_CHARSMAP = "tokenizer.ggml.precompiled_charsmap"
_CONTROL, _USER_DEFINED, _BYTE = 3, 4, 6
_LLAMA3_END_OF_TURN = 128009
# The layers of Gemma 3 1B, and of the larger sizes.
_GEMMA3_SMALL, _GEMMA3_LARGE = 26, (34, 48, 62)
_GEMMA_TOKENS = {
    r"<0x[0-9A-F]{2}>": _BYTE,
    r"<(start|end)_of_(turn|image)>": _CONTROL,
    # The engine's parser must see these in a reply, and a control token is not printed.
    r'<\|?(tool_call|tool_response|channel|")\|?>': _USER_DEFINED,
}


def lacks_pre_tokenizer(header: Header) -> bool:
    is_bpe = header.metadata.get("tokenizer.ggml.model") == "gpt2"
    return is_bpe and header.metadata.get(_PRE) in (None, "", "default")


def _pre(name: str) -> dict[str, Callable[[Header], object]]:
    """Ollama's engine has each family's way to split text built in, and ignores this key."""
    return {_PRE: lambda header: name if lacks_pre_tokenizer(header) else header.metadata.get(_PRE)}


def _has_key(*names: str) -> Callable[[Header], bool]:
    return lambda header: any(header.get(name) is not None for name in names)


def _sections(header: Header, default: Sequence[int] = ()) -> list[int]:
    names = ("mrope_sections", "rope.mrope_section", "rope.dimension_sections")
    first, second, third, *_ = key(*names, default=default)(header)
    return [first, second, third, 0]


def _fit_gemma_vocabulary(plan: RewritePlan) -> None:
    """Ollama lists tokens for images that have no embedding, and leaves some types unmarked."""
    tables = plan.named(r"^(per_layer_)?token_embd\.weight|^output\.weight")
    count = min(plan.tensors[name].count for name in tables)
    for name in tables:
        plan.tensors[name] = tensors.first_rows(plan.tensors[name], count)
    for name in (_TOKENS, _TYPES, "tokenizer.ggml.scores"):
        if len(values := plan.get(name) or ()) > count:
            plan.set(name, values[:count])
    types = list(plan.get(_TYPES))
    for at, token in enumerate(plan.get(_TOKENS)):
        if token.startswith("<"):
            matching = (kind for text, kind in _GEMMA_TOKENS.items() if re.fullmatch(text, token))
            types[at] = next(matching, types[at])
    plan.set(_TYPES, types)
    plan.set("tokenizer.ggml.add_space_prefix", False)


def _correct_gemma3(plan: RewritePlan) -> None:
    """Files were published with wrong values here, which Ollama corrects by their size."""
    layers = plan.get("block_count")
    if layers == _GEMMA3_SMALL:
        plan.set("final_logit_softcapping", None)
    if layers in _GEMMA3_LARGE and plan.get("rope.scaling.type") != "yarn":
        plan.set("rope.scaling.type", "linear")
        plan.set("rope.scaling.factor", 8.0)


def _split_experts(plan: RewritePlan) -> None:
    """The first gpt-oss files keep each expert's gate and up projections interleaved."""

    def half(values: tensors.Floats, first: int) -> tensors.Floats:
        return values[:, first::2]

    for name in plan.named(r"\.ffn_gate_up_exps\."):
        both = plan.tensors.pop(name)
        for first, part in enumerate(("gate", "up")):
            plan.tensors[name.replace("gate_up", part)] = (
                tensors.computed(both, (both.shape[0] // 2, both.count), partial(half, first=first))
                if name.endswith(".bias")
                else tensors.every_other(both, first)
            )


def _unlist_heads(plan: RewritePlan) -> None:
    """Ollama marks a recurrent layer with no KV heads, and the engine goes by an interval."""
    if isinstance(heads := plan.get("attention.head_count_kv"), Sequence):
        plan.set("attention.head_count_kv", max(heads))
        if not all(heads):
            plan.set("full_attention_interval", [bool(count) for count in heads].index(True) + 1)


def _require_reordered_heads(plan: RewritePlan) -> None:
    if plan.get("ssm.v_head_reordered") is False:
        raise ValueError("its value heads are in an order that llama.cpp does not take")


def _name_glm_ends(plan: RewritePlan) -> None:
    ends = plan.get("tokenizer.ggml.eos_token_ids") or ()
    for name, token in zip(("eot", "eom"), ends[1:], strict=False):
        plan.set(f"tokenizer.ggml.{name}_token_id", token)


def _is_old_llama3(header: Header) -> bool:
    if not lacks_pre_tokenizer(header):
        return False
    tokens = header.metadata.get(_TOKENS, ())
    return len(tokens) > _LLAMA3_END_OF_TURN and tokens[_LLAMA3_END_OF_TURN] == "<|eot_id|>"


def _has_charsmap_as_text(header: Header) -> bool:
    return isinstance(next(iter(header.metadata.get(_CHARSMAP, ())), None), str)


_GEMMA_DEFAULTS = {
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": key("rope.global.freq_base", default=1e6),
    "rope.freq_base_swa": key("rope.local.freq_base", "rope.freq_base_local", default=1e4),
}
_GEMMA3_DEFAULTS = {**_GEMMA_DEFAULTS, "attention.key_length": 256, "attention.value_length": 256}
_YARN = {
    "rope.scaling.yarn_beta_fast": key("rope.scaling.beta_fast"),
    "rope.scaling.yarn_beta_slow": key("rope.scaling.beta_slow"),
}
_TIME_STEP = {r"\.ssm_dt$": ".ssm_dt.bias"}

LAYOUTS = (
    Layout(
        architectures=("gemma3",),
        sign=has_tensor(r"^dense\.0\."),
        becomes="gemma-embedding",
        defaults={
            **_GEMMA3_DEFAULTS,
            "dense_2_feat_in": size(r"^dense\.0\.", 0),
            "dense_2_feat_out": size(r"^dense\.0\.", 1),
            "dense_3_feat_in": size(r"^dense\.1\.", 0),
            "dense_3_feat_out": size(r"^dense\.1\.", 1),
        },
        overrides={"attention.causal": None},
        renames={
            r"^dense\.0\.": "dense_2.",
            r"^dense\.1\.": "dense_3.",
            r"^norm\.": "output_norm.",
        },
        edits=(_fit_gemma_vocabulary,),
    ),
    Layout(
        architectures=("gemma3",),
        sign=lambda header: (
            header.get("attention.layer_norm_rms_epsilon") is None
            or _has_key("rope.global.freq_base", "rope.local.freq_base")(header)
        ),
        defaults=_GEMMA3_DEFAULTS | _YARN,
        overrides={"rope.global.freq_base": None, "rope.local.freq_base": None},
        edits=(_fit_gemma_vocabulary, _correct_gemma3),
        tower=towers.GEMMA3,
    ),
    Layout(
        architectures=("gemma3n",),
        sign=lambda header: (
            _has_key("rope.freq_base_local")(header)
            or size(r"^token_embd\.", 1)(header) != size(r"^per_layer_token_embd\.", 1)(header)
        ),
        defaults=_GEMMA_DEFAULTS,
        overrides={"tokenizer.ggml.model": "llama", "rope.freq_base_local": None},
        edits=(_fit_gemma_vocabulary,),
    ),
    Layout(
        architectures=("gemma4",),
        sign=lambda header: header.metadata.get("tokenizer.ggml.model") == "llama",
        defaults={
            **_GEMMA_DEFAULTS,
            "embedding_length_per_layer_input": 0,
            "expert_feed_forward_length": size(r"\.ffn_down_exps\.weight", 0),
        },
        overrides={"tokenizer.ggml.model": "gemma4"},
        renames={
            r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
            r"\.layer_scalar$": ".layer_output_scale.weight",
            r"\.attn_post_norm\.": ".post_attention_norm.",
            r"\.ffn_pre_norm\.": ".ffn_norm.",
            r"\.ffn_(pre|post)_norm": r".\1_ffw_norm",
        },
        edits=(_fit_gemma_vocabulary,),
        tower=towers.GEMMA4,
    ),
    Layout(
        architectures=("gptoss",),
        becomes="gpt-oss",
        defaults={
            "expert_feed_forward_length": size(r"\.ffn_down_exps\.weight", 0),
            "rope.scaling.type": "yarn",
        },
        overrides={
            _PRE: "gpt-4o",
            # Ollama's number for MXFP4 is one that llama.cpp has withdrawn.
            "general.file_type": lambda h: (
                38 if (kind := h.metadata.get("general.file_type")) == 4 else kind
            ),
        },
        renames={
            r"\.attn_out\.": ".attn_output.",
            r"\.attn_sinks$": ".attn_sinks.weight",
            r"\.ffn_norm\.": ".post_attention_norm.",
        },
        edits=(_split_experts,),
    ),
    Layout(
        architectures=("qwen35", "qwen35moe"),
        sign=lambda header: (
            has_tensor(r"\.ssm_dt$")(header) or len(header.get("rope.dimension_sections", ())) == 3
        ),
        overrides={**_pre("qwen35"), "rope.dimension_sections": _sections},
        renames=_TIME_STEP,
        edits=(_require_reordered_heads, _unlist_heads),
        tower=towers.QWEN3,
    ),
    Layout(
        architectures=("qwen3next",),
        sign=has_tensor(r"\.ssm_dt$"),
        overrides=_pre("qwen2"),
        renames=_TIME_STEP,
        edits=(_unlist_heads,),
    ),
    Layout(
        architectures=("qwen25vl",),
        becomes="qwen2vl",
        overrides={
            **_pre("qwen2"),
            "rope.dimension_sections": partial(_sections, default=(16, 24, 24)),
        },
        tower=towers.QWEN25,
    ),
    Layout(
        architectures=("qwen3vl", "qwen3vlmoe"),
        sign=lambda header: header.get("rope.dimension_sections") is None,
        defaults={
            "n_deepstack_layers": lambda h: len(h.get("vision.deepstack_visual_indexes", ()))
        },
        overrides={
            **_pre("qwen2"),
            "rope.dimension_sections": partial(_sections, default=(24, 20, 20)),
        },
        tower=towers.QWEN3,
    ),
    Layout(
        architectures=("mistral3",),
        sign=_has_key("rope.scaling.beta_fast", "rope.scaling_beta"),
        defaults={
            **_YARN,
            "rope.scaling.yarn_log_multiplier": key("rope.scaling.mscale_all_dim"),
            "attention.temperature_scale": key("rope.scaling_beta"),
        },
        overrides={**_pre("tekken"), "rope.scaling.beta_fast": None, "rope.scaling_beta": None},
        tower=towers.PIXTRAL,
    ),
    Layout(
        architectures=("llama4",),
        sign=lacks_pre_tokenizer,
        overrides=_pre("llama4"),
        tower=towers.LLAMA4,
    ),
    Layout(
        architectures=("olmo3",),
        becomes="olmo2",
        # The engine works out YaRN's factor itself, and would multiply it by this one.
        overrides={**_pre("dbrx"), "rope.scaling.attn_factor": None},
    ),
    Layout(
        architectures=("lfm2", "lfm2moe"),
        sign=has_tensor(r"^output_norm\."),
        overrides={
            _PRE: "lfm2",
            "feed_forward_length": lambda h: (
                size(r"\.ffn_gate\.weight", 1)(h) or h.get("feed_forward_length")
            ),
        },
        renames={r"^output_norm\.": "token_embd_norm.", r"\.exp_probs_b$": ".exp_probs_b.bias"},
    ),
    Layout(
        architectures=("glm4moelite",),
        becomes="deepseek2",
        defaults={"expert_group_count": 1, "expert_group_used_count": 1},
        # The engine describes latent attention as one wide head, and the real ones apart.
        overrides={
            _PRE: "glm4",
            "attention.head_count_kv": 1,
            "attention.key_length": lambda h: (
                h.get("attention.kv_lora_rank") + h.get("rope.dimension_count")
            ),
            "attention.value_length": key("attention.kv_lora_rank"),
            "attention.key_length_mla": key("attention.key_length"),
            "attention.value_length_mla": key("attention.value_length"),
        },
        renames={r"\.attn_out\.": ".attn_output.", r"\.exp_probs_b$": ".exp_probs_b.bias"},
        edits=(_name_glm_ends,),
    ),
    Layout(
        architectures=("nemotron_h_moe",),
        sign=has_tensor(r"\.ffn_latent_in\."),
        defaults={"moe_latent_size": size(r"\.ffn_latent_in\.", 1)},
        renames={
            r"\.ffn_latent_in\.": ".ffn_latent_down.",
            r"\.ffn_latent_out\.": ".ffn_latent_up.",
        },
    ),
    Layout(
        architectures=("laguna",),
        sign=has_tensor(r"\.attn_g\."),
        defaults={
            "rope.dimension_count_swa": key("rope.swa.dimension_count"),
            "rope.freq_base_swa": key("rope.swa.freq_base"),
        },
        renames={r"\.attn_g\.": ".attn_gate."},
    ),
    Layout(
        architectures=("bert",),
        sign=_has_charsmap_as_text,
        overrides={_CHARSMAP: lambda h: base64.b64decode("".join(h.metadata[_CHARSMAP]))},
    ),
    Layout(architectures=("llama",), sign=_is_old_llama3, overrides=_pre("llama-bpe")),
    # LLaVA's first projectors.
    Layout(
        architectures=("clip",),
        sign=lambda header: (
            header.get("has_vision_encoder")
            and not _has_key("projector_type", "vision.projector_type")(header)
        ),
        defaults={"projector_type": "mlp"},
    ),
)
