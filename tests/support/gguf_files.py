"""GGUF files made for a test: edited copies, and adapters."""

import re

import gguf
import numpy as np

from corral.gguf.header import read_header


def finish(writer):
    path = writer.path
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(source, target, *, numbers=None, without=()):
    """A copy with some integer keys set, and some keys or tensors left out."""
    header, numbers = read_header(source), numbers or {}
    writer = gguf.GGUFWriter(target, header.architecture)
    metadata = {k: v for k, v in (dict(header.metadata) | numbers).items() if k not in without}
    _copy(source, metadata, [t for t in header.tensors if t.name not in without], writer)
    return finish(writer)


def split(source, stem, count):
    """The model as `count` shards, named and marked as llama.cpp's own tool does it."""
    header = read_header(source)
    each = -(-len(header.tensors) // count)
    writer = gguf.GGUFWriter(stem, header.architecture, split_max_tensors=each)
    _copy(source, header.metadata, header.tensors, writer)
    finish(writer)
    return sorted(stem.parent.glob(f"{stem.name}-*-of-*.gguf"))


def _copy(source, metadata, tensors, writer):
    for key, value in metadata.items():
        if key != "general.architecture":
            add_value(writer, key, value)
    for tensor in tensors:
        data = np.fromfile(source, np.uint8, tensor.size_bytes, offset=tensor.offset)
        kind = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor(tensor.name, data.reshape(*tensor.shape[:0:-1], -1), raw_dtype=kind)


def add_value(writer, key, value):
    if type(value) is int:
        writer.add_uint32(key, value)
    elif isinstance(value, bool | float | str):
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    else:
        is_bytes = key.endswith("charsmap") and isinstance(value[0], int)
        writer.add_array(key, bytes(value) if is_bytes else list(value))


def adapter(base, target, seed, architecture=None):
    """A random LoRA on each block's attention values, strong enough to change the text."""
    header, rng = read_header(base), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(target, architecture or header.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4.0)
    for tensor in header.tensors:
        if tensor.name.endswith("attn_v.weight"):
            for half, shape in (("a", (4, tensor.shape[0])), ("b", (tensor.shape[1], 4))):
                values = rng.normal(0, 0.2, shape).astype(np.float32)
                writer.add_tensor(f"{tensor.name}.lora_{half}", values)
    return finish(writer)


def rounded(source, target, *, as_floats):
    """A copy with experts in MXFP4 and other matrices in Q8_0, or with those values as floats."""
    header, types = read_header(source), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(target, header.architecture)
    _copy(source, header.metadata, [], writer)
    for tensor in gguf.GGUFReader(source).tensors:
        is_matrix = tensor.data.ndim > 1 and not re.search("bias|conv1d|gate_inp", tensor.name)
        kind = (types.MXFP4 if "exps" in tensor.name else types.Q8_0) if is_matrix else types.F32
        data = gguf.quantize(tensor.data, kind)
        if as_floats:
            data, kind = gguf.dequantize(data, kind), types.F32
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    return finish(writer)
