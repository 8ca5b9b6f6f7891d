"""Runs a kernel on seeded inputs, and compares it with plain arithmetic in float64.

A process can load only one build of the kernels, so the tests call these in processes of their own.
"""

import functools

import gguf
import numpy as np

from corral.engine.kernels.ggml import Ggml
from corral.engine.kernels.selftest import kernel_names

# Where a block has 16-bit floats, which random bytes would make infinite.
HALVES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q4_0": (0,), "Q5_0": (0,), "Q8_0": (0,)}
FLOATS = ("F16", "BF16")


def with_kernels(check):
    @functools.wraps(check)
    def run(library, **case):
        with Ggml(library) as ggml:
            for name in kernel_names(ggml):
                ggml.enable(name)
            check(ggml, np.random.default_rng(list(repr(case).encode())), **case)

    return run


def compute(ggml, node, threads):
    assert ggml.library.corral_takes_node(node.pointer) & 0xFF, "it was left to llama.cpp"
    return ggml.compute(node, threads)


def decoded(ggml, kind, tensor):
    rows = ggml.bytes_of(tensor).reshape(*tensor.shape[:-1], -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]).astype(float)


def random_weights(ggml, rng, kind, shape, extreme):
    if kind in FLOATS:
        sizes = 10.0 ** rng.integers(-4, 3, (*shape[:-1], 1))
        return ggml.tensor(
            kind, (np.ones(shape) if extreme else rng.standard_normal(shape)) * sizes
        )
    tensor = ggml.empty(kind, shape)
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    blocks = ggml.bytes_of(tensor).reshape(-1, block_bytes)
    # Blocks of one byte hold the largest values of all, which come closest to overflowing a sum.
    if extreme:
        blocks[:] = rng.choice([0, 0x77, 0x7F, 0x80, 0xFF], (len(blocks), 1))
    else:
        blocks[:] = rng.integers(0, 256, blocks.shape)
    for at in HALVES.get(kind, ()):
        scales = rng.uniform(-1, 1, (len(blocks), 1)) * 10.0 ** rng.integers(-6, 1)
        if extreme:
            # A minimum that cancelled its equal values would leave only rounding to compare.
            scales = abs(scales) * (-1 if at == 2 else 1)
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(115, 130, len(blocks))
    return tensor


def exact_columns(rng, shape, extreme):
    """Bytes times a power of two, which every kernel's rounding to bytes leaves as they are."""
    values = np.full(shape, 127) if extreme else rng.integers(-127, 128, shape)
    values[..., ::32] = 127
    scales = rng.choice([0, -1, 2**-6, 4], (*shape[:-1], shape[-1] // 256 + 1))
    return values * scales.repeat(256, axis=-1)[..., : shape[-1]]


@with_kernels
def check_product(ggml, rng, kind, rows, depth, tokens, layout, threads, extreme):
    """`layout` is `dense`, `batched`, or `experts` with `shared` or `own` inputs."""
    matrices = 1 if layout == "dense" else 3
    weights = random_weights(ggml, rng, kind, (1, matrices, rows, depth), extreme)
    plain, experts = decoded(ggml, kind, weights)[0], None
    if layout in ("dense", "batched"):
        # Each matrix serves two heads, whose columns are a permuted view.
        heads = 1 if layout == "dense" else 6
        columns = exact_columns(rng, (1, tokens, heads, depth), extreme)
        inputs, columns = ggml.by_head(ggml.tensor("F32", columns)), columns[0].swapaxes(0, 1)
        chosen = np.arange(heads)[:, None].repeat(tokens, axis=1) // 2
    else:
        columns = exact_columns(rng, (tokens, 2 if layout == "own" else 1, depth), extreme)
        chosen = rng.random((tokens, matrices)).argsort()[:, :2]
        inputs, experts = ggml.tensor("F32", columns), ggml.tensor("I32", chosen)
    node = ggml.product(weights, inputs, experts)
    found = compute(ggml, node, threads)

    def multiply(left, right):
        products = (right @ left.reshape(-1, depth).T).reshape(*right.shape[:2], matrices, rows)
        return np.take_along_axis(products, chosen[..., None, None], axis=2)[:, :, 0]

    lengths = np.linalg.norm(plain, axis=-1)[chosen] * np.linalg.norm(columns, axis=-1)[..., None]
    # Floats are rounded to 15 bits of their length. With equal values those errors add up.
    share = (5e-4 if extreme else 1e-4) if kind in FLOATS else 2e-6
    assert (abs(found - multiply(plain, columns)) <= share * lengths + 1e-12).all()
    assert np.array_equal(compute(ggml, node, 1), found)


@with_kernels
def check_rounding(ggml, rng, kind):
    """With ordinary columns, the error is that of rounding them, and not the batch's doing."""
    weights = ggml.tensor(kind, rng.standard_normal((40, 768)))
    columns = rng.standard_normal((140, 768))
    whole, part = (
        compute(ggml, ggml.product(weights, ggml.tensor("F32", some)), 3)
        for some in (columns, columns[-37:])
    )
    expected = columns @ decoded(ggml, kind, weights).T
    error = np.linalg.norm(whole - expected) / np.linalg.norm(expected)
    assert error < (3e-4 if kind in FLOATS else 8e-3)
    assert np.array_equal(part, whole[-37:])


def visible_cells(rng, sight, tokens, cells):
    positions, places = np.arange(cells - tokens, cells)[:, None], np.arange(cells)
    causal = places <= positions
    # In a unified cache, each token sees the cells of its sequence and those of a shared prefix.
    owners, own = rng.integers(0, 3, cells), np.sort(rng.integers(1, 4, tokens))[:, None]
    return {
        "causal": causal,
        "window": causal & (places > positions - 40),
        "unified": causal & ((owners == own) | (owners == 0) & (own > 1)),
        "encoder": places // 37 == positions // 37,
        "scattered": rng.random((tokens, cells)) < rng.choice([0, 0.1, 0.9], (tokens, 1)),
    }.get(sight, np.ones((tokens, cells), bool))


def alibi_slopes(heads, max_bias):
    regular = 2 ** int(np.log2(heads))
    steps = [*range(1, regular + 1), *(np.arange(heads - regular) + 0.5)]
    return 2 ** (-max_bias * np.array(steps) / regular)


@with_kernels
def check_attention(
    ggml, rng, kind, tokens, past, kv_heads, group, lengths, streams, sight, extras, threads
):
    cells, heads = tokens + past, kv_heads * group
    # Sharp scores make one cell outweigh all before it.
    queries = rng.standard_normal((streams, tokens, heads, lengths[0])) * rng.choice([0.3, 3])
    cached = [
        ggml.tensor(kind, rng.standard_normal((streams, cells, kv_heads, n))) for n in lengths
    ]
    seen = np.stack([visible_cells(rng, sight, tokens, cells) for _ in range(streams)])[:, None]
    max_bias = 8 * ("alibi" in extras and sight != "unmasked")
    bias = np.where(seen, -rng.integers(0, 9, seen.shape) if max_bias else 0, -np.inf)
    sinks, cap = (
        rng.standard_normal(heads) * 3 if "sinks" in extras else None,
        5 * ("cap" in extras),
    )
    node = ggml.attention(
        ggml.tensor("F32", queries),
        *cached,
        None if sight == "unmasked" else ggml.tensor("F16", bias),
        None if sinks is None else ggml.tensor("F32", sinks),
        max_bias=max_bias,
        cap=cap,
    )
    found = compute(ggml, node, threads)

    keys, values = (decoded(ggml, kind, x).repeat(group, axis=2).swapaxes(1, 2) for x in cached)
    scores = queries.swapaxes(1, 2) @ keys.swapaxes(2, 3) / lengths[0] ** 0.5
    scores = cap * np.tanh(scores / cap) if cap else scores
    weights = np.exp(scores + bias * alibi_slopes(heads, max_bias)[:, None, None])
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    expected = (weights @ values / np.maximum(total, 1e-300)).swapaxes(1, 2)
    assert abs(found - expected).max() < 4e-3
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)
