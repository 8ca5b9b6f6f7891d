"""How tokens are chosen, and when a reply ends."""

from __future__ import annotations

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from corral.core import limits


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_not_bool)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_LENGTH)]

# Where llama.cpp, and Ollama after it, spell a field another way.
_LLAMA_NAMES = {
    "repetition_penalty": "repeat_penalty",
    "penalty_window": "repeat_last_n",
    "max_tokens": "n_predict",
}
# What they mean by -1.
UNBOUNDED = {"max_tokens": None, "seed": None, "top_k": 0, "penalty_window": limits.PENALTY_WINDOW}


def llama_name(field: str) -> str:
    return _LLAMA_NAMES.get(field, field)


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
    logit_bias: dict[int, Annotated[Number, Field(ge=-100, le=100)]] | None = Field(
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

    def over(self, defaults: Sampling) -> Self:
        """These values, with the gaps filled from `defaults`."""
        gaps = {
            name: value
            for name in Sampling.model_fields
            if getattr(self, name) is None and (value := getattr(defaults, name)) is not None
        }
        return self.model_copy(update=gaps) if gaps else self
