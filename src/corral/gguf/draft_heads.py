"""Draft heads: small networks that guess a model's next tokens from its hidden states."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from corral.gguf.header import Header

HeadKind: TypeAlias = Literal["mtp", "eagle3", "dflash", "dspark"]

_ASSISTANT = "gemma4-assistant"
_KINDS: dict[str, HeadKind] = {_ASSISTANT: "mtp", "eagle3": "eagle3", "dflash": "dflash"}
# The architectures whose multi-token prediction (MTP) layers the engine can run.
RUNS_MTP = frozenset(
    {"bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "deepseek4", "glm-dsa", "glm4moe"}
    | {"glm5-next", "hy_v3", "mimo2", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next"}
    | {"qwen4exp", "step35"}
)
# Those that hand out their inner layers' states, which the other kinds of head read.
SHOWS_LAYERS = frozenset(
    {"bailingmoe3", "deepseek4", "gemma4", "gpt-oss", "hunyuan-dense", "hunyuan_vl", "k2-horizon"}
    | {"lfm2", "lfm2moe", "llama", "mimo2", "minimax-01", "minimax-m2", "muse-glimmer", "nanbeige"}
    | {"nemotron_h", "nemotron_h_moe", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next"}
    | {"qwen4exp"}
)


@dataclass(frozen=True, slots=True)
class DraftHead:
    kind: HeadKind
    header: Header | None = None
    """None for layers in the model's own file."""


def as_head(header: Header) -> DraftHead | None:
    """None for a file that is a whole model, even one with a head of its own."""
    names = {tensor.name for tensor in header.tensors}
    if kind := _KINDS.get(header.architecture):
        return DraftHead("dspark" if "markov_w1.weight" in names else kind, header)
    has_trunk = any(name.startswith("blk.0.") for name in names)
    return DraftHead("mtp", header) if _has_mtp([header]) and not has_trunk else None


def own_head(shards: Sequence[Header]) -> DraftHead | None:
    return DraftHead("mtp") if shards[0].architecture in RUNS_MTP and _has_mtp(shards) else None


def mismatch(head: DraftHead, model: Header, *, has_projector: bool) -> str | None:
    """Why the head cannot draft for the model. The engine would abort over most of these."""
    if not (header := head.header):
        return None
    if head.kind == "mtp":
        made_for = "gemma4" if header.architecture == _ASSISTANT else header.architecture
        if made_for != model.architecture:
            return f"it was made for {made_for}, not {model.architecture}"
        if header.architecture not in {_ASSISTANT, *RUNS_MTP}:
            return f"the engine runs no MTP layers of {made_for}"
    elif model.architecture not in SHOWS_LAYERS:
        return f"the engine runs no such head beside {model.architecture}"
    if has_projector and not _follows_images(head.kind, header, model):
        return "the engine cannot run it after an image"
    wanted = header.get("target_hidden_size") or _output_width(header)
    if wanted != _output_width(model):
        return f"it reads hidden states of width {wanted}, not {_output_width(model)}"
    layers, count = header.get("target_layers", ()), model.get("block_count")
    if not isinstance(layers, Sequence) or not all(_is_within(at, count) for at in layers):
        return "it reads layers that the model lacks"
    return None if same_vocabulary(header, model) else "it has another vocabulary"


def same_vocabulary(left: Header, right: Header) -> bool:
    """Sizes of one family pad their vocabularies differently, and may rename the first few."""
    ours, theirs = (header.metadata.get("tokenizer.ggml.tokens", ()) for header in (left, right))
    shared = min(len(ours), len(theirs))
    return abs(len(ours) - len(theirs)) <= 128 and ours[5:shared] == theirs[5:shared]


def _follows_images(kind: HeadKind, head: Header, model: Header) -> bool:
    """An image can leave a gap in a head's cache, which only positions with several axes allow."""
    if kind in ("mtp", "eagle3"):
        return kind == "mtp"
    key = "rope.dimension_sections"
    return head.get(key) is not None or model.get(key) is None


def _has_mtp(shards: Sequence[Header]) -> bool:
    """Some files announce the layers and leave their tensors out."""
    count, extra = shards[0].get("block_count"), shards[0].get("nextn_predict_layers")
    if not (extra and _is_within(extra, count)):
        return False
    projection = f"blk.{count - extra}.nextn.eh_proj.weight"
    return any(tensor.name == projection for shard in shards for tensor in shard.tensors)


def _is_within(number: object, most: object) -> bool:
    return isinstance(number, int) and isinstance(most, int) and 0 <= number <= most


def _output_width(header: Header) -> object:
    return header.get("embedding_length_out") or header.get("embedding_length")
