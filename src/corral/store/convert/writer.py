"""Writes one planned GGUF file, holding only a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from corral.gguf.header import Header, Tensor
from corral.store.convert.checkpoint import Unconvertible
from corral.store.convert.plan import FilePlan, TensorPlan
from corral.store.convert.quantiser import Quantiser
from corral.store.convert.variants import MIXTURES, VARIANTS, size_bytes, tensor_types
from corral.store.convert.weights import Floats, Weights

_LARGEST_F16 = float(np.finfo(np.float16).max)


def stored_bytes(tensors: Sequence[TensorPlan], variant: str) -> int:
    return sum(map(size_bytes, tensors, tensor_types(tensors, variant)))


def header_of(plan: FilePlan, variant: str) -> Header:
    """What the written file will say, except that offsets leave out the header and padding."""
    tensors, end = [], 0
    for tensor, kind in _typed(plan, variant):
        tensors.append(
            Tensor(tensor.name, tensor.shape[::-1], kind.name, size_bytes(tensor, kind), end)
        )
        end += tensors[-1].size_bytes
    return Header({"general.architecture": plan.architecture, **plan.metadata}, tensors, end)


def write_gguf(
    path: Path, plan: FilePlan, variant: str, weights: Weights, wrote: Callable[[int], None]
) -> None:
    """Calls `wrote` with the size of each piece of tensor data as it goes out."""
    _write_header(path, plan, variant)
    with Quantiser(tensor_types(plan.tensors, variant)) as quantiser, path.open("ab") as file:
        for tensor, kind in _typed(plan, variant):
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            name = next(iter(tensor.inputs), tensor.name)
            blocks = (in_range(name, block, kind) for block in tensor.produce(weights))
            if MIXTURES[variant].by_way_of_f16 and kind != Type.F32:
                blocks = (block.astype(np.float16).astype(np.float32) for block in blocks)
            for data in quantiser.quantise(blocks, kind):
                wrote(file.write(data))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_header(path: Path, plan: FilePlan, variant: str) -> None:
    with closing(gguf.GGUFWriter(path, plan.architecture)) as writer:
        writer.add_file_type(VARIANTS[variant])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in plan.metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif isinstance(value, bytes):
                writer.add_array(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor, kind in _typed(plan, variant):
            size = size_bytes(tensor, kind)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _typed(plan: FilePlan, variant: str) -> Iterator[tuple[TensorPlan, Type]]:
    return zip(plan.tensors, tensor_types(plan.tensors, variant), strict=True)


def in_range(name: str, block: Floats, kind: Type) -> Floats:
    largest = float(np.abs(block).max())
    if not math.isfinite(largest) or (kind != Type.F32 and largest > _LARGEST_F16):
        raise Unconvertible(f"{name} holds the value {largest:g}, which {kind.name} cannot run")
    return block
