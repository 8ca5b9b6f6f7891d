"""How tokens are chosen, and when a reply ends."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from corral.core.checks import limits


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_not_bool)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]
Share = Annotated[Number, Field(ge=0, le=1)]
BiasedText = Annotated[str, Field(min_length=1, max_length=128)]
# The engine searches its whole vocabulary for each of them, and cuts a longer one.
Breakers = Annotated[tuple[Annotated[str, Field(max_length=40)], ...], Field(max_length=32)]
Sampler = Literal[
    "penalties",
    "dry",
    "top_n_sigma",
    "top_k",
    "typical_p",
    "top_p",
    "min_p",
    "xtc",
    "temperature",
    "infill",
]

# Where llama.cpp, and Ollama after it, spell a field another way.
_LLAMA_NAMES = {
    "repetition_penalty": "repeat_penalty",
    "penalty_window": "repeat_last_n",
    "max_tokens": "n_predict",
}
# What they mean by -1.
UNBOUNDED = {
    "max_tokens": None,
    "seed": None,
    "top_k": 0,
    "top_n_sigma": 0,
    "penalty_window": limits.PENALTY_WINDOW,
    "dry_penalty_last_n": limits.PENALTY_WINDOW,
}
_SAMPLERS = {name.replace("_", ""): name for name in get_args(Sampler)} | {
    "typp": "typical_p",
    "typ": "typical_p",
    "temp": "temperature",
    "nucleus": "top_p",
}


def llama_name(field: str) -> str:
    return _LLAMA_NAMES.get(field, field)


def sampler_named(name: str) -> str | None:
    """By Corral's name for it, or by any of llama.cpp's."""
    return _SAMPLERS.get(re.sub(r"[\s_-]", "", name.lower()))


class Sampling(BaseModel):
    """A field left at None takes the model's setting, or else the engine's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    temperature: Number | None = Field(default=None, ge=0, le=100)
    top_k: Integer | None = Field(default=None, ge=0, lt=2**31)
    top_p: Number | None = Field(default=None, ge=0, le=1)
    min_p: Number | None = Field(default=None, ge=0, le=1)
    typical_p: Number | None = Field(default=None, gt=0, le=1)
    repetition_penalty: Number | None = Field(default=None, ge=0.01, le=100)
    frequency_penalty: Number | None = Field(default=None, ge=-2, le=2)
    presence_penalty: Number | None = Field(default=None, ge=-2, le=2)
    penalty_window: Integer | None = Field(default=None, ge=0, le=limits.PENALTY_WINDOW)
    dry_multiplier: Number | None = Field(default=None, ge=0, le=100)
    dry_base: Number | None = Field(default=None, ge=1, le=100)
    dry_allowed_length: Integer | None = Field(default=None, ge=0, le=limits.PENALTY_WINDOW)
    dry_penalty_last_n: Integer | None = Field(default=None, ge=0, le=limits.PENALTY_WINDOW)
    dry_sequence_breakers: Breakers | None = None
    xtc_probability: Share | None = None
    xtc_threshold: Share | None = None
    top_n_sigma: Number | None = Field(default=None, ge=0, le=100)
    dynatemp_range: Number | None = Field(default=None, ge=0, le=100)
    dynatemp_exponent: Number | None = Field(default=None, ge=0, le=100)
    mirostat: Integer | None = Field(default=None, ge=0, le=2)
    mirostat_tau: Number | None = Field(default=None, ge=0, le=100)
    mirostat_eta: Number | None = Field(default=None, ge=0, le=100)
    samplers: tuple[Sampler, ...] | None = None
    logit_bias: dict[int | BiasedText, Annotated[Number, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=limits.LOGIT_BIASES
    )
    seed: Integer | None = Field(default=None, ge=0, lt=2**64)
    stop: tuple[Stop, ...] | None = Field(default=None, max_length=limits.STOP_STRINGS)
    max_tokens: Integer | None = Field(default=None, ge=1, lt=2**31)
    ignore_eos: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        """A variable holds them as JSON, and so do the requests of some apps."""
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError('should be a list such as ["\\n", ":"]') from None

    @field_validator("samplers", mode="before")
    @classmethod
    def _by_any_name(cls, value: Any) -> Any:
        names = re.findall(r"[\w-]+", value) if isinstance(value, str) else value
        if not (isinstance(names, list | tuple) and all(isinstance(n, str) for n in names)):
            return value
        samplers = [sampler_named(name) or name for name in names]
        if len(set(samplers)) < len(samplers):
            raise ValueError("should name each sampler once")
        return samplers

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _ids_as_numbers(cls, value: Any) -> Any:
        """JSON and TOML have only text as keys."""
        if not isinstance(value, Mapping):
            return value
        return {
            int(key) if isinstance(key, str) and re.fullmatch(r"-?[0-9]{1,18}", key) else key: bias
            for key, bias in value.items()
        }

    def over(self, defaults: Sampling) -> Self:
        """These values, with the gaps filled from `defaults`."""
        gaps = {
            name: value
            for name in Sampling.model_fields
            if getattr(self, name) is None and (value := getattr(defaults, name)) is not None
        }
        return self.model_copy(update=gaps) if gaps else self
