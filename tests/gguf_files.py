"""GGUF files made for a test: edited copies, and adapters."""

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
    for key, value in (dict(header.metadata) | numbers).items():
        if key != "general.architecture" and key not in without:
            add_value(writer, key, value)
    for tensor in header.tensors:
        if tensor.name not in without:
            data = np.fromfile(source, np.uint8, tensor.size_bytes, offset=tensor.offset)
            kind = gguf.GGMLQuantizationType[tensor.type]
            writer.add_tensor(tensor.name, data.reshape(*tensor.shape[:0:-1], -1), raw_dtype=kind)
    return finish(writer)


def add_value(writer, key, value):
    if type(value) is int:
        writer.add_uint32(key, value)
    elif isinstance(value, bool | float | str):
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    else:
        writer.add_array(key, list(value))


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
