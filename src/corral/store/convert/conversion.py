"""Chooses an architecture's plan, checks the weights against it, and has it written."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from corral.core.errors import InvalidModel, ModelNotFound
from corral.core.progress import Progress, Step
from corral.gguf.header import Header
from corral.store.convert import bert, families, idefics3
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.decoder import plan_decoder
from corral.store.convert.plan import FilePlan, Plan
from corral.store.convert.quantiser import Quantiser
from corral.store.convert.variants import VARIANTS, tensor_types
from corral.store.convert.weights import Shape, Weights, read_index
from corral.store.convert.writer import header_of, stored_bytes, write_gguf
from corral.store.files import require_space
from corral.store.manifest import Role
from corral.store.source import Source


class Architecture(NamedTuple):
    plan: Callable[[Checkpoint], Plan]
    default_variant: str


# By the class that config.json names.
ARCHITECTURES = {
    **{
        name: Architecture(partial(plan_decoder, family), "Q8_0")
        for name, family in families.BY_CLASS.items()
    },
    "Idefics3ForConditionalGeneration": Architecture(idefics3.plan_idefics3, "Q8_0"),
    "BertModel": Architecture(partial(bert.plan_embedder, bert.BERT), "F16"),
    "BertForSequenceClassification": Architecture(partial(bert.plan_reranker, bert.BERT), "F16"),
    "XLMRobertaModel": Architecture(partial(bert.plan_embedder, bert.XLM_ROBERTA), "F16"),
    "XLMRobertaForSequenceClassification": Architecture(
        partial(bert.plan_reranker, bert.XLM_ROBERTA), "F16"
    ),
}


class _Config(BaseModel):
    architectures: list[str] | None = None
    quantization_config: dict[str, Any] | None = None


class Conversion:
    def __init__(self, source: Source, tag: str | None) -> None:
        self._source, self._name = source, source.name
        self._checkpoint = Checkpoint(source)
        with self._refusals():
            self._architecture = _architecture_of(self._checkpoint.read("config.json", _Config))
        self.variant = tag or self._architecture.default_variant
        if self.variant not in VARIANTS:
            raise ModelNotFound(
                f"{self._name} has no {tag} file, and Corral converts only to "
                f"{', '.join(VARIANTS)}. Choose one of those, or use a GGUF repository."
            )

    def headers(self) -> dict[Role, Header]:
        return {file.role: header_of(file, self._variant_of(file)) for file in self._foreseen}

    def variants(self) -> dict[str, int]:
        (weights,) = (file for file in self._foreseen if file.role == "weights")
        return {variant: stored_bytes(weights.tensors, variant) for variant in VARIANTS}

    @cached_property
    def _plan(self) -> Plan:
        return self._architecture.plan(self._checkpoint)

    @cached_property
    def _foreseen(self) -> list[FilePlan]:
        """The files to be written, going by the index at the start of each shard."""
        with self._refusals():
            plan, shapes = self._plan, {}
            for shard in self._checkpoint.weight_files():
                read, size = partial(self._source.read, shard), self._source.files[shard].size_bytes
                for name, stored in read_index(read, size, f"{shard} in {self._name}"):
                    shapes[plan.rename(name)] = stored.shape
            return _match(plan, shapes)

    def write(self, folder: Path, progress: Progress) -> dict[Role, Path]:
        with self._refusals():
            plan = self._plan
            shards = self._checkpoint.weight_files()
            # Weights are not worth downloading without room, or a quantiser, to convert them.
            require_space(folder, sum(map(self._size_bytes, plan.files)))
            for file in plan.files:
                Quantiser(tensor_types(file.tensors, self._variant_of(file))).check()
            weights = Weights(self._checkpoint.fetch(shards), plan.rename)
            files = _match(plan, weights.shapes)
            done, total = 0, sum(map(self._size_bytes, files))

            def wrote(size_bytes: int) -> None:
                nonlocal done
                done += size_bytes
                progress(Step(f"Converting to {self.variant}", done, total))

            for file in files:
                write_gguf(folder / file.role, file, self._variant_of(file), weights, wrote)
        return {file.role: folder / file.role for file in files}

    def _variant_of(self, file: FilePlan) -> str:
        return "F16" if file.role == "projector" else self.variant

    def _size_bytes(self, file: FilePlan) -> int:
        required = [tensor for tensor in file.tensors if not tensor.optional]
        return stored_bytes(required, self._variant_of(file))

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except Unconvertible as reason:
            raise InvalidModel(
                f"Corral cannot convert {self._name}: {reason}. "
                "Use a GGUF repository of this model."
            ) from None


def _architecture_of(config: _Config) -> Architecture:
    name = config.architectures[0] if config.architectures else "not stated"
    if name not in ARCHITECTURES:
        raise Unconvertible(f"its architecture is {name}, not one of {', '.join(ARCHITECTURES)}")
    if config.quantization_config:
        method = config.quantization_config.get("quant_method", "another tool")
        raise Unconvertible(f"its weights are already quantised, by {method}")
    return ARCHITECTURES[name]


def _match(plan: Plan, shapes: Mapping[str, Shape]) -> list[FilePlan]:
    """Settles the optional tensors. A tensor too many or too few means a different model."""
    files, left_over = [], set(shapes)
    for file in plan.files:
        tensors = [
            replace(tensor, optional=False)
            for tensor in file.tensors
            if not tensor.optional or tensor.inputs.keys() <= shapes.keys()
        ]
        for name, shape in (item for tensor in tensors for item in tensor.inputs.items()):
            if name not in shapes:
                raise Unconvertible(f"its weights lack {name}")
            if (found := shapes[name]) != shape:
                raise Unconvertible(f"{name} has shape {found} where config.json implies {shape}")
            left_over.discard(name)
        files.append(replace(file, tensors=tensors))
    if unknown := sorted(name for name in left_over if not plan.unused.search(name)):
        raise Unconvertible(f"its weights include {unknown[0]}, which its architecture lacks")
    return files
