"""Rotary position embeddings, and the ways of stretching them that the engine has."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, model_validator

from corral.store.convert.checkpoint import Scale, Size
from corral.store.convert.plan import Metadata, TensorPlan, prefixed
from corral.store.convert.weights import Floats, Weights


class Rope(BaseModel, extra="forbid"):
    # "dynamic" starts to scale only beyond max_position_embeddings, where Corral stops.
    rope_type: Literal["default", "dynamic", "linear", "llama3", "yarn"] = "default"
    rope_theta: Scale | None = None
    factor: Scale = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Scale = 1.0
    high_freq_factor: Scale = 4.0
    beta_fast: Literal[32] = 32
    beta_slow: Literal[1] = 1
    partial_rotary_factor: Literal[1] = 1
    finetuned: bool = False

    @model_validator(mode="before")
    @classmethod
    def _accept_the_older_key(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "type" in fields:
            fields = dict(fields)
            fields.setdefault("rope_type", fields.pop("type"))
        return fields


def settled(scaling: Rope | None, parameters: Rope | None, base: float) -> Rope:
    """One description, with its base, out of config.json's older keys and its newer one."""
    parameters = parameters or Rope()
    rope = scaling or parameters
    return rope.model_copy(update={"rope_theta": rope.rope_theta or parameters.rope_theta or base})


def plan_rope(rope: Rope, head_size: int, context: int) -> tuple[Metadata, list[TensorPlan]]:
    base, trained = rope.rope_theta, rope.original_max_position_embeddings or context
    assert base
    settings: Metadata = {"dimension_count": head_size, "freq_base": base}
    tensors = []
    if rope.rope_type in ("linear", "yarn"):
        settings |= {"scaling.type": rope.rope_type, "scaling.factor": rope.factor}
    if rope.rope_type == "yarn":
        settings["scaling.original_context_length"] = trained
    if rope.rope_type == "llama3":
        pairs = head_size // 2

        def produce(_: Weights) -> Iterator[Floats]:
            # A pair that turned few times in the trained context is slowed by the whole factor,
            # one that turned many times not at all, and those between are blended.
            turns = trained * base ** -(np.arange(pairs) / pairs) / math.tau
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
            yield (1 / (kept + (1 - kept) / rope.factor)).astype(np.float32)

        tensors.append(TensorPlan("rope_freqs.weight", (pairs,), {}, produce))
    return prefixed("rope", settings), tensors
