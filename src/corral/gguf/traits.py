"""What a model can do, as its header tells."""

from __future__ import annotations

from typing import Literal, TypeAlias

from corral.core.errors import InvalidModel
from corral.gguf.header import Header

Mode: TypeAlias = Literal["generate", "embed", "rerank"]

_RANK_POOLING = 4


def mode_of(header: Header) -> Mode:
    pooling = header.get("pooling_type", 0)
    has_head = any(tensor.name in ("cls.weight", "cls.output.weight") for tensor in header.tensors)
    if pooling == _RANK_POOLING or (has_head and not pooling):
        return "rerank"
    return "embed" if pooling or header.get("attention.causal") is False else "generate"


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
