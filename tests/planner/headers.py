"""Headers of models far too large to make."""

from corral.core.util.units import GIB, MIB
from corral.gguf.header import Header, Tensor
from corral.planner.fit import Parts


def header(architecture="llama", *, layer_bytes=128 * MIB, experts_bytes=0, kind="Q8_0", **keys):
    """By default, the shape of Llama 3 8B. `__` in a key stands for a dot; None drops the key."""
    keys = {
        "block_count": 32,
        "context_length": 131072,
        "embedding_length": 4096,
        "feed_forward_length": 14336,
        "attention__head_count": 32,
        "attention__head_count_kv": 8,
    } | keys
    metadata = {
        f"{architecture}.{key.replace('__', '.')}": value
        for key, value in keys.items()
        if value is not None
    }
    sizes = {"token_embd.weight": GIB // 4, "output.weight": GIB // 4}
    for layer in range(min(keys["block_count"], 128)):
        sizes[f"blk.{layer}.attn_q.weight"] = layer_bytes
        sizes[f"blk.{layer}.ffn_up_exps.weight"] = experts_bytes
    tensors = [Tensor(name, (4096, 32000), kind, size, 0) for name, size in sizes.items()]
    return Header({"general.architecture": architecture} | metadata, tensors, sum(sizes.values()))


def parts(*arguments, **keys):
    return Parts((header(*arguments, **keys),))


def companion(architecture, name, size_bytes):
    tensors = [Tensor(name, (1,), "F16", size_bytes, 0)]
    return Header({"general.architecture": architecture}, tensors, size_bytes)
