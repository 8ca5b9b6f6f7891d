"""Writes one planned GGUF file, holding only a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from corral.gguf.header import Header, Tensor
from corral.store.convert.checkpoint import Unconvertible
from corral.store.convert.plan import FilePlan, TensorPlan
from corral.store.convert.weights import Floats, Weights

VARIANTS = {
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
_LARGEST_F16 = float(np.finfo(np.float16).max)


def stored_bytes(tensors: Sequence[TensorPlan], variant: str) -> int:
    return sum(_size_bytes(tensor, _type_of(tensor, variant)) for tensor in tensors)


def header_of(plan: FilePlan, variant: str) -> Header:
    """What the written file will say, except that offsets leave out the header and padding."""
    tensors, end = [], 0
    for tensor in plan.tensors:
        kind = _type_of(tensor, variant)
        tensors.append(
            Tensor(tensor.name, tensor.shape[::-1], kind.name, _size_bytes(tensor, kind), end)
        )
        end += tensors[-1].size_bytes
    return Header({"general.architecture": plan.architecture, **plan.metadata}, tensors, end)


def write_gguf(
    path: Path, plan: FilePlan, variant: str, weights: Weights, wrote: Callable[[int], None]
) -> None:
    """Calls `wrote` with the size of each piece of tensor data as it goes out."""
    _write_header(path, plan, variant)
    with path.open("ab") as file:
        for tensor in plan.tensors:
            kind = _type_of(tensor, variant)
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for block in tensor.produce(weights):
                _check_range(tensor, block, kind)
                wrote(file.write(gguf.quantize(block, kind).tobytes()))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _write_header(path: Path, plan: FilePlan, variant: str) -> None:
    with closing(gguf.GGUFWriter(path, plan.architecture)) as writer:
        writer.add_file_type(VARIANTS[variant])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in plan.metadata.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for tensor in plan.tensors:
            kind = _type_of(tensor, variant)
            size_bytes = _size_bytes(tensor, kind)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size_bytes, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _type_of(tensor: TensorPlan, variant: str) -> Type:
    if tensor.precision == "full" or len(tensor.shape) == 1:
        return Type.F32
    kind = Type.Q8_0 if (tensor.precision, variant) == ("high", "Q4_0") else Type[variant]
    block_elements, _ = gguf.GGML_QUANT_SIZES[kind]
    return Type.F16 if tensor.shape[-1] % block_elements else kind


def _size_bytes(tensor: TensorPlan, kind: Type) -> int:
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block_elements * block_bytes


def _check_range(tensor: TensorPlan, block: Floats, kind: Type) -> None:
    largest = float(np.abs(block).max())
    if not math.isfinite(largest) or (kind != Type.F32 and largest > _LARGEST_F16):
        source = next(iter(tensor.inputs), tensor.name)
        raise Unconvertible(f"{source} holds the value {largest:g}, which {kind.name} cannot run")
