"""What a model can do, as its header tells."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any, Literal, TypeAlias

from corral.core.errors import InvalidModel
from corral.gguf.header import Header

Mode: TypeAlias = Literal["generate", "embed", "rerank"]

_RANK_POOLING = 4
# For the tokens before, after and in a gap: their keys, and the spellings that older files have.
_INFILL = (
    (("fim_pre", "prefix"), r"<\|?fim[_-]prefix\|?>|<｜fim▁begin｜>|▁?<PRE>"),
    (("fim_suf", "suffix"), r"<\|?fim[_-]suffix\|?>|<｜fim▁hole｜>|▁?<SUF>"),
    (("fim_mid", "middle"), r"<\|?fim[_-]middle\|?>|<｜fim▁end｜>|▁?<MID>"),
)
_SAMPLING = {
    "temp": "temperature",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "penalty_window",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}


def mode_of(header: Header) -> Mode:
    pooling = header.get("pooling_type", 0)
    has_head = any(tensor.name in ("cls.weight", "cls.output.weight") for tensor in header.tensors)
    if pooling == _RANK_POOLING or (has_head and not pooling):
        return "rerank"
    return "embed" if pooling or header.get("attention.causal") is False else "generate"


def sampling_defaults(header: Header) -> dict[str, float]:
    """Those that the engine takes from the file, by the names of Corral's settings."""
    found = ((name, header.metadata.get(f"general.sampling.{k}")) for k, name in _SAMPLING.items())
    # They are stored as float32.
    return {name: round(value, 6) for name, value in found if isinstance(value, int | float)}


def infill_tokens(metadata: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The prefix, suffix and middle tokens, if the model can fill a gap."""
    texts = metadata.get("tokenizer.ggml.tokens", ())
    found: list[int] = []
    for keys, spelling in _INFILL:
        listed = (metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys)
        pattern = re.compile(spelling)
        spelled = (at for at, text in enumerate(texts) if pattern.fullmatch(text))
        token = next((t for t in chain(listed, spelled) if t is not None), None)
        if token is None:
            return None
        found.append(token)
    return tuple(found)


def count_of(header: Header, key: str) -> int:
    """A size that the model cannot do without. The engine aborts on a missing or zero one."""
    value = header.get(key)
    if not isinstance(value, int) or value <= 0:
        found = "is missing" if value is None else f"is {value!r}"
        raise InvalidModel(
            f"The model's header is damaged, or it is not a model that runs alone: "
            f"{header.architecture or 'its'}.{key} {found}."
        )
    return value
