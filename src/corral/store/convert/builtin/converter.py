"""Corral's own converter, which needs no torch: it plans an architecture, and writes the plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from corral.core.util.progress import Progress, Update
from corral.gguf.header import Header
from corral.store.convert.builtin import bert, families, idefics3
from corral.store.convert.builtin.decoder import plan_decoder
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.plan import ConversionPlan, FilePlan
from corral.store.convert.preprocessing import preprocessing_metadata
from corral.store.convert.quantiser import Quantiser
from corral.store.convert.variants import VARIANTS, tensor_types
from corral.store.convert.weights import Shape, Weights, read_index
from corral.store.convert.writer import header_of, stored_bytes, write_gguf
from corral.store.local.files import require_space
from corral.store.local.manifest import Role

# By the class that config.json names.
ARCHITECTURES: dict[str, Callable[[Checkpoint], ConversionPlan]] = {
    **{name: partial(plan_decoder, family) for name, family in families.BY_CLASS.items()},
    "Idefics3ForConditionalGeneration": idefics3.plan_idefics3,
    "BertModel": partial(bert.plan_embedder, bert.BERT),
    "BertForSequenceClassification": partial(bert.plan_reranker, bert.BERT),
    "XLMRobertaModel": partial(bert.plan_embedder, bert.XLM_ROBERTA),
    "XLMRobertaForSequenceClassification": partial(bert.plan_reranker, bert.XLM_ROBERTA),
}


class BuiltinConverter:
    def __init__(self, checkpoint: Checkpoint, architecture: str, variant: str) -> None:
        self._checkpoint, self._variant = checkpoint, variant
        plan = ARCHITECTURES[architecture](checkpoint)
        weights, *others = plan.files
        added = preprocessing_metadata(checkpoint, header_of(weights, variant))
        weights = replace(weights, metadata=weights.metadata | added)
        self._plan = replace(plan, files=[weights, *others])

    def headers(self) -> dict[Role, Header]:
        return {file.role: header_of(file, self._variant_of(file)) for file in self._foreseen}

    def variants(self) -> dict[str, int]:
        return {variant: stored_bytes(self._foreseen[0].tensors, variant) for variant in VARIANTS}

    @cached_property
    def _foreseen(self) -> list[FilePlan]:
        """The files to be written, going by the index at the start of each shard."""
        source, shapes = self._checkpoint.source, {}
        for shard in self._checkpoint.weight_files():
            read, size = partial(source.read, shard), source.files[shard].size_bytes
            for name, stored in read_index(read, size, f"{shard} in {source.name}"):
                shapes[self._plan.rename(name)] = stored.shape
        return _match(self._plan, shapes)

    def write(self, folder: Path, progress: Progress) -> dict[Role, Path]:
        plan, shards = self._plan, self._checkpoint.weight_files()
        # Weights are not worth downloading without room, or a quantiser, to convert them.
        require_space(folder, sum(map(self._size_bytes, plan.files)))
        for file in plan.files:
            Quantiser(tensor_types(file.tensors, self._variant_of(file))).check()
        weights = Weights(self._checkpoint.source.fetch(shards), plan.rename)
        files = _match(plan, weights.shapes)
        done, total = 0, sum(map(self._size_bytes, files))

        def wrote(size_bytes: int) -> None:
            nonlocal done
            done += size_bytes
            progress(Update(f"Converting to {self._variant}", done, total))

        for file in files:
            write_gguf(folder / file.role, file, self._variant_of(file), weights, wrote)
        return {file.role: folder / file.role for file in files}

    def _variant_of(self, file: FilePlan) -> str:
        return "F16" if file.role == "projector" else self._variant

    def _size_bytes(self, file: FilePlan) -> int:
        required = [tensor for tensor in file.tensors if not tensor.optional]
        return stored_bytes(required, self._variant_of(file))


def _match(plan: ConversionPlan, shapes: Mapping[str, Shape]) -> list[FilePlan]:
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
