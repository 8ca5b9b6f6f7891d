"""What a conversion will write, worked out from the small files before any weights are fetched."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from corral.store.convert.weights import Floats, Shape, Weights
from corral.store.local.manifest import Role

# An integer is stored as uint32, a float as float32, and a list of integers as int32.
Value: TypeAlias = bool | int | float | str | bytes | list[str] | list[int] | list[float]
Metadata: TypeAlias = dict[str, Value]

# "full" stays float32, because the engine adds it to activations or a score hangs on it.
# "high" is for the embeddings and the output layer, to which a variant may give more bits.
Precision: TypeAlias = Literal["full", "high", "any"]


class TensorInfo(Protocol):
    """What decides a tensor's type."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def precision(self) -> Precision: ...


@dataclass(frozen=True, slots=True)
class TensorPlan:
    name: str
    shape: Shape
    """In numpy's order: the length of a row comes last."""
    inputs: Mapping[str, Shape]
    produce: Callable[[Weights], Iterable[Floats]]
    precision: Precision = "any"
    optional: bool = False


@dataclass(frozen=True, slots=True)
class FilePlan:
    role: Role
    architecture: str
    metadata: Metadata
    tensors: Sequence[TensorPlan]


@dataclass(frozen=True, slots=True)
class ConversionPlan:
    files: Sequence[FilePlan]
    unused: re.Pattern[str]
    """Tensors that inference does not need. Any other that the plan leaves out is an error."""
    rename: Callable[[str], str] = str
    """Brings the spellings of a tensor's name to the one that the plan uses."""


def copy(
    name: str, source: str, shape: Shape, precision: Precision = "any", *, optional: bool = False
) -> TensorPlan:
    return TensorPlan(
        name, shape, {source: shape}, lambda weights: weights.blocks(source), precision, optional
    )


def module(
    name: str, source: str, shape: Shape, precision: Precision = "any", *, bias: bool = True
) -> list[TensorPlan]:
    """A linear layer or a norm: its weight, and its bias if it has one."""
    weight = copy(f"{name}.weight", f"{source}.weight", shape, precision)
    return [weight, copy(f"{name}.bias", f"{source}.bias", shape[:1])] if bias else [weight]


def prefixed(prefix: str, metadata: Metadata) -> Metadata:
    return {f"{prefix}.{key}": value for key, value in metadata.items()}
