"""Small models that are made on the spot, to test an engine with. Each byte is a token."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np

_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
VOCABULARY = len(_TOKENS)
_HEAD = 64
# For each type: where a block keeps its scale, and how far its values spread, in units of that
# scale, when all its other bits are random.
_SCALES = {"Q4_K": (0, 258), "Q6_K": (208, 1366), "Q8_0": (0, 74)}


def write_counting_model(path: Path) -> Path:
    """After each token it predicts the next in the vocabulary, by a wide margin."""
    import numpy as np

    random = np.random.default_rng(0)
    embeddings = random.choice([-1.0, 1.0], (VOCABULARY, _HEAD))
    tensors = {"token_embd": embeddings, "output": np.roll(embeddings, 1, axis=0)}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = random.normal(0, 0.02, (_HEAD, _HEAD))
    floats = {name: ("F32", values.astype(np.float32)) for name, values in tensors.items()}
    return _write(path, floats, width=_HEAD, inner=_HEAD, layers=1, kv_heads=1)


def write_random_model(path: Path, width: int, layers: int) -> Path:
    """It has the types of weights that most models have, and every layer moves its logprobs."""
    import numpy as np

    random, inner = np.random.default_rng(0), 4 * width
    shapes = {
        "attn_q": ("Q4_K", width, width),
        "attn_k": ("Q8_0", width // 2, width),
        "attn_v": ("Q6_K", width // 2, width),
        "attn_output": ("Q4_K", width, width),
        "ffn_gate": ("Q4_K", inner, width),
        "ffn_up": ("Q4_K", inner, width),
        "ffn_down": ("Q6_K", width, inner),
    }
    tensors = {
        f"blk.{layer}.{name}": (kind, random_blocks(random, kind, shape, 1.5 / shape[1] ** 0.5))
        for layer in range(layers)
        for name, (kind, *shape) in shapes.items()
    }
    for name, spread in (("token_embd", 1), ("output", 2 / width**0.5)):
        tensors[name] = ("F16", random.normal(0, spread, (VOCABULARY, width)).astype(np.float16))
    kv_heads = width // _HEAD // 2
    return _write(path, tensors, width=width, inner=inner, layers=layers, kv_heads=kv_heads)


def random_blocks(random: np.random.Generator, kind: str, shape: list[int], spread: float) -> Any:
    """The bytes of a quantised tensor whose values have a mean of 0 and that standard deviation."""
    import gguf
    import numpy as np

    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = random.integers(256, size=(math.prod(shape) // values, size), dtype=np.uint8)
    start, usual = _SCALES[kind]
    # Q4_K's values run from 0 to 15, and a second scale is for what it subtracts.
    scales = np.array([1, 7.5] if kind == "Q4_K" else [1]) * spread / usual
    blocks[:, start : start + 2 * len(scales)] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def _write(
    path: Path,
    tensors: Mapping[str, tuple[str, Any]],
    *,
    width: int,
    inner: int,
    layers: int,
    kv_heads: int,
) -> Path:
    import gguf
    import numpy as np

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(width // _HEAD)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_TOKENS)
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    for name in (
        "output",
        *(f"blk.{at}.{part}" for at in range(layers) for part in ("attn", "ffn")),
    ):
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    for name, (kind, values) in tensors.items():
        writer.add_tensor(f"{name}.weight", values, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
