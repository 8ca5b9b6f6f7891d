"""How much a model may reason."""

from __future__ import annotations

from typing import Literal, TypeAlias, cast

from corral.core.errors import InvalidRequest

Effort: TypeAlias = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Reasoning: TypeAlias = bool | int | Effort
"""On, off, a budget in tokens, or an effort."""

# From least to most, each with its budget on a template that has no efforts of its own.
EFFORTS: dict[str, int | None] = {
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": None,
    "xhigh": None,
    "max": None,
}
_SWITCHES = {"on": True, "true": True, "off": False, "false": False, "none": False}
CHOICES = f"on, off, a number of tokens, or one of {', '.join(EFFORTS)}"


def parse_reasoning(value: object) -> Reasoning:
    """From a value or its text. Raises `ValueError`."""
    text = str(value).strip().lower()
    if text.isdecimal() and len(text) < 11 and int(text) < 2**31:
        return int(text)
    if text in _SWITCHES:
        return _SWITCHES[text]
    if text in EFFORTS:
        return cast(Effort, text)
    raise ValueError(f"should be {CHOICES}")


def read_reasoning(value: object) -> Reasoning:
    try:
        return parse_reasoning(value)
    except ValueError as error:
        raise InvalidRequest(f"reasoning {error}.", "reasoning") from None


def read_effort(effort: str, name: str) -> Reasoning:
    if effort != "none" and effort not in EFFORTS:
        raise InvalidRequest(f"{name} should be one of none, {', '.join(EFFORTS)}.", name)
    return parse_reasoning(effort)
