"""The quantisations that a conversion can have, and the type that each gives to each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES, LlamaFileType
from gguf import GGMLQuantizationType as Type

from corral.store.convert.plan import TensorInfo


class Mixture(NamedTuple):
    usual: Type
    output: Type
    """For the output layer, or for the embeddings where they are that too."""
    embeddings: Type
    sensitive: Type
    """For attention's values and the feed-forward output, in about half of the layers."""
    by_way_of_f16: bool = False
    """Rounding to F16 first costs nothing, and gives the bytes that `llama-quantize` would."""


# The last three are llama.cpp's own, so that a tag means the same here as in any repository.
MIXTURES = {
    "Q8_0": Mixture(Type.Q8_0, Type.Q8_0, Type.Q8_0, Type.Q8_0),
    "F16": Mixture(Type.F16, Type.F16, Type.F16, Type.F16),
    "Q4_0": Mixture(Type.Q4_0, Type.Q8_0, Type.Q8_0, Type.Q4_0),
    "Q4_K_M": Mixture(Type.Q4_K, Type.Q6_K, Type.Q4_K, Type.Q6_K, by_way_of_f16=True),
    "Q5_K_M": Mixture(Type.Q5_K, Type.Q6_K, Type.Q5_K, Type.Q6_K, by_way_of_f16=True),
    "Q6_K": Mixture(Type.Q6_K, Type.Q6_K, Type.Q6_K, Type.Q6_K, by_way_of_f16=True),
}
VARIANTS = {name: LlamaFileType[f"MOSTLY_{name}"] for name in MIXTURES}

# For rows that do not divide into a type's blocks. The last resort is F16.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
_SENSITIVE = ("attn_v.", "attn_qkv.", "attn_kv_b.", "ffn_down")
_LAYERS_OF_70B = 80


def tensor_types(tensors: Sequence[TensorInfo], variant: str) -> list[Type]:
    """`tensors` are all those of one file, since a type can depend on the others."""
    mixture, shapes = MIXTURES[variant], {tensor.name: tensor.shape for tensor in tensors}
    layers = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
    groups_heads = shapes.get("blk.0.attn_v.weight") != shapes.get("blk.0.attn_q.weight")
    # In so large a model the values are a tiny share of the weights, and worth one more bit.
    raises_values = layers == _LAYERS_OF_70B and groups_heads and mixture.usual == Type.Q4_K

    def wanted(tensor: TensorInfo) -> Type:
        if tensor.precision == "full" or len(tensor.shape) == 1:
            return Type.F32
        if tensor.precision == "high":
            is_input = tensor.name == "token_embd.weight" and "output.weight" in shapes
            return mixture.embeddings if is_input else mixture.output
        if tensor.name.startswith("blk."):
            _, layer, part = tensor.name.split(".", 2)
            if part.startswith(_SENSITIVE) and _is_sensitive(int(layer), layers):
                return mixture.sensitive
            if part == "attn_v.weight" and raises_values:
                return Type.Q5_K
        return mixture.usual

    return [_fitted(wanted(tensor), tensor.shape[-1]) for tensor in tensors]


def size_bytes(tensor: TensorInfo, kind: Type) -> int:
    block_elements, block_bytes = GGML_QUANT_SIZES[kind]
    return math.prod(tensor.shape) // block_elements * block_bytes


def _is_sensitive(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers are, and every third one between them."""
    first, last = layers // 8, 7 * layers // 8
    return not first <= layer < last or (layer - first) % 3 == 2


def _fitted(kind: Type, row_length: int) -> Type:
    while row_length % GGML_QUANT_SIZES[kind][0]:
        kind = _FALLBACKS.get(kind, Type.F16)
    return kind
