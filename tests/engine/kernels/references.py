"""Runs a kernel on seeded inputs, and compares it with plain arithmetic in float64.

A process can load only one build of the kernels, so the tests call these in processes of their own.
"""

import functools

import gguf
import numpy as np

from corral.engine.kernels import recurrent
from corral.engine.kernels.ggml import Ggml
from corral.engine.kernels.selftest import kernel_names

# Where a block has 16-bit floats, which random bytes would make infinite.
HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
HALVES |= dict.fromkeys(["Q4_K", "Q5_K", "Q4_1", "Q5_1"], (0, 2))
HALVES |= dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"], (0,))
HALVES |= dict.fromkeys(["IQ2_S", "IQ2_XS", "IQ2_XXS"], (0,))
# Without VNNI, these round a column more coarsely if its sums could otherwise overflow.
WIDE = ("Q5_K", "Q5_1", "IQ4_NL", "IQ4_XS", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")
FLOATS = ("F16", "BF16")


def with_kernels(check):
    @functools.wraps(check)
    def run(library, **case):
        with Ggml(library) as ggml:
            for name in kernel_names(ggml):
                ggml.enable(name)
            check(ggml, np.random.default_rng(list(repr(case).encode())), **case)

    return run


def compute(ggml, node, threads, *before):
    assert ggml.library.corral_takes_node(node.pointer) & 0xFF, "it was left to llama.cpp"
    return ggml.compute(node, threads, *before)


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
            scales = abs(scales) * (-1 if at in (2, 82) and kind.endswith("K") else 1)
        blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = rng.integers(115, 130, len(blocks))
    return tensor


def exact_columns(rng, kind, shape, extreme):
    """Bytes times a power of two, which a kernel's rounding to bytes leaves as they are, unless
    they are extreme and the weights are wide."""
    largest = 8 if kind in WIDE else 127
    values = np.full(shape, 127) if extreme else rng.integers(-largest, largest + 1, shape)
    values[..., rng.integers(32) :: 32] = 127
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
        columns = exact_columns(rng, kind, (1, tokens, heads, depth), extreme)
        inputs, columns = ggml.by_head(ggml.tensor("F32", columns)), columns[0].swapaxes(0, 1)
        chosen = np.arange(heads)[:, None].repeat(tokens, axis=1) // 2
    else:
        columns = exact_columns(rng, kind, (tokens, 2 if layout == "own" else 1, depth), extreme)
        chosen = rng.random((tokens, matrices)).argsort()[:, :2]
        inputs, experts = ggml.tensor("F32", columns), ggml.tensor("I32", chosen)
    node = ggml.matmul(weights, inputs, experts)
    found = compute(ggml, node, threads)

    def multiply(left, right):
        products = (right @ left.reshape(-1, depth).T).reshape(*right.shape[:2], matrices, rows)
        return np.take_along_axis(products, chosen[..., None, None], axis=2)[:, :, 0]

    lengths = np.linalg.norm(plain, axis=-1)[chosen] * np.linalg.norm(columns, axis=-1)[..., None]
    # Floats are rounded to 15 bits of their length. With equal values those errors add up.
    share = (5e-4 if extreme else 1e-4) if kind in FLOATS else 2e-6
    share = 0.02 if extreme and kind in WIDE else share
    assert (abs(found - multiply(plain, columns)) <= share * lengths + 1e-12).all()
    assert np.array_equal(compute(ggml, node, 1), found)


@with_kernels
def check_rounding(ggml, rng, kind):
    """With ordinary columns, the error is that of rounding them, and not the batch's doing."""
    weights = ggml.tensor(kind, rng.standard_normal((40, 768)))
    columns = rng.standard_normal((140, 768))

    def product(count):
        return compute(ggml, ggml.matmul(weights, ggml.tensor("F32", columns[-count:])), 3)

    whole, expected = product(140), columns @ decoded(ggml, kind, weights).T
    error = np.linalg.norm(whole - expected) / np.linalg.norm(expected)
    assert error < (3e-4 if kind in FLOATS else 13e-3 if kind in WIDE else 8e-3)
    assert np.array_equal(product(37), whole[-37:])
    for count in () if kind in FLOATS else range(1, 9):
        assert np.allclose(product(count), whole[-count:], rtol=0, atol=1e-4)


@with_kernels
def check_overflow(ggml, rng, kind):
    """Columns with one size and the signs of a row's weights make the largest sums there are."""
    weights = ggml.tensor(kind, rng.choice([-1, 1], (48, 512)) * rng.uniform(0.9, 1, (48, 512)))
    plain = decoded(ggml, kind, weights)
    columns = np.sign(plain) * (rng.random(plain.shape) < np.linspace(1, 0.1, 48)[:, None])
    for some in (columns, columns[:1], columns[:4]):
        found = compute(ggml, ggml.matmul(weights, ggml.tensor("F32", some)), 2)
        lengths = np.linalg.norm(some, axis=1)[:, None] * np.linalg.norm(plain, axis=1)
        assert (abs(found - some @ plain.T) <= 0.02 * lengths).all()


def recurrent_cache(ggml, rng, sequences, groups, size, source):
    """Also returns its values, and the states that the batch starts from."""
    rows, first = sequences + 2, rng.integers(3)
    own = first + np.arange(sequences)
    read = {
        "own": own,
        "taken back": own + rows * rng.integers(groups, size=sequences),
        "others": rng.integers(rows, size=sequences),
    }[source]
    values = rng.standard_normal((groups, rows, size)).astype(np.float32)
    cache = recurrent.Cache(ggml.tensor("F32", values), ggml.tensor("I32", read), int(first))
    return cache, values.astype(float), values.reshape(-1, size)[read].astype(float)


@with_kernels
def check_convolution(ggml, rng, sequences, tokens, channels, taps, groups, source, threads):
    size = channels * (taps - 1)
    cache, expected, start = recurrent_cache(ggml, rng, sequences, groups, size, source)
    batch = rng.standard_normal((sequences, tokens, channels))
    weights = rng.standard_normal((channels, taps))
    inputs = (ggml.tensor("F32", x) for x in (batch, weights))
    layer = recurrent.convolution(ggml, *inputs, cache)
    found = compute(ggml, layer.output, threads, *layer.before)

    joined = np.concatenate([start.reshape(sequences, channels, -1), batch.swapaxes(1, 2)], axis=2)
    windows = np.lib.stride_tricks.sliding_window_view(joined, taps, axis=2)
    assert np.allclose(found, np.einsum("sctk,ck->stc", windows, weights), atol=1e-5)
    for group in range(groups):
        window = joined[:, :, max(tokens - group, 0) :][:, :, : taps - 1]
        expected[group, cache.first :][:sequences] = window.reshape(sequences, -1)
    assert np.allclose(ggml.floats_of(cache.states), expected, atol=1e-6)


@with_kernels
def check_delta_net(
    ggml, rng, sequences, tokens, key_heads, sharing, length, own_gates, groups, source, threads
):
    heads = key_heads * sharing
    cache, expected, start = recurrent_cache(
        ggml, rng, sequences, groups, heads * length**2, source
    )
    queries, keys = rng.standard_normal((2, sequences, tokens, key_heads, length)) / length**0.5
    values = rng.standard_normal((sequences, tokens, heads, length))
    gates = -rng.random((sequences, tokens, heads, length if own_gates else 1))
    rates = rng.random((sequences, tokens, heads, 1))
    inputs = [ggml.tensor("F32", x) for x in (queries, keys, values, gates, rates)]
    layer = recurrent.delta_net(ggml, inputs, cache)
    gathered = ggml.floats_of(layer.before[0])
    gathered[:] = np.nan
    found = ggml.compute(layer.output, threads, *layer.before)
    if source != "others":
        assert np.isnan(gathered).all(), "the states were copied"

    states = start.reshape(sequences, heads, length, length)
    queries, keys = (np.tile(x, (sharing, 1)) for x in (queries, keys))
    for at in range(tokens):
        states = states * np.exp(gates[:, at, :, None])
        deltas = (values[:, at] - np.einsum("shvk,shk->shv", states, keys[:, at])) * rates[:, at]
        states += deltas[..., None] * keys[:, at, :, None]
        answers = np.einsum("shvk,shk->shv", states, queries[:, at]) / length**0.5
        assert np.allclose(found[:, at], answers, atol=1e-5)
        if (group := tokens - 1 - at) < groups:
            expected[group, cache.first :][:sequences] = states.reshape(sequences, -1)
    assert np.allclose(ggml.floats_of(cache.states), expected, atol=1e-5)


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
