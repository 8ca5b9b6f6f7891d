import ctypes
import os
import subprocess
import sys
from ctypes import c_bool, c_int, c_int64, c_void_p
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from corral.core.progress import silent
from corral.engine.builds import source
from corral.engine.builds.probe import CHILD_COMMAND, order
from corral.engine.kernels import build
from corral.engine.kernels.build import Kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="native kernels need Linux")
F32, Q8_0 = 0, 8
BLOCK = np.dtype([("scale", "<f2"), ("values", "i1", 32)])
UNTOUCHED = 12345


@pytest.fixture(scope="module")
def library(home):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if "avx512_vnni" not in flags and ("avx2" not in flags or "avx_vnni" in flags):
        pytest.skip("needs a CPU with AVX-512 VNNI, or with AVX2 and no VNNI")
    return Kernels(home).library


@pytest.fixture(scope="module")
def sgemm(library):
    function = ctypes.CDLL(library).llamafile_sgemm
    function.argtypes = [c_void_p, *[c_int64] * 3, *[c_void_p, c_int64] * 3, *[c_int] * 3]
    function.restype = c_bool
    return function


def random_blocks(rng, count, depth, padding=0):
    blocks = np.empty((count, depth + padding), BLOCK)
    blocks["scale"] = rng.uniform(-1, 1, blocks.shape) * 10.0 ** rng.integers(-7, 3, blocks.shape)
    blocks["values"] = rng.integers(-128, 128, (*blocks.shape, 32))
    blocks["values"][rng.random(blocks.shape) < 0.1] = -128
    blocks["values"][rng.random(blocks.shape) < 0.1] = 127
    return blocks[:, :depth]


def decoded(blocks):
    return (blocks["scale"].astype(float)[..., None] * blocks["values"]).reshape(len(blocks), -1)


def multiply(sgemm, weights, inputs, threads=1):
    """Plays each thread in turn, and checks that every output is written by exactly one."""
    (rows, depth), columns = weights.shape, len(inputs)
    shares = np.full((threads, columns + 1, rows + 3), UNTOUCHED, np.float32)
    for thread, share in enumerate(shares):
        params = (c_int * 16)(thread, threads)
        matrices = [
            x for m in (weights, inputs, share) for x in (m.ctypes.data, m.strides[0] // m.itemsize)
        ]
        assert sgemm(params, rows, columns, depth, *matrices, Q8_0, Q8_0, F32)
    written = shares != UNTOUCHED
    assert (written.sum(axis=0)[:columns, :rows] == 1).all()
    assert written.sum() == columns * rows
    return shares.sum(axis=0, where=written)[:columns, :rows]


@given(
    rows=st.integers(1, 100),
    columns=st.integers(2, 19) | st.integers(126, 133),
    depth=st.integers(1, 5) | st.integers(63, 66),
    padding=st.integers(0, 2),
    threads=st.integers(2, 9),
)
@example(rows=97, columns=259, depth=131, padding=1, threads=5)
def test_products_match_the_reference(sgemm, rows, columns, depth, padding, threads):
    rng = np.random.default_rng([rows, columns, depth])
    weights = random_blocks(rng, rows, depth, padding)
    inputs = random_blocks(rng, columns, depth, 2 * padding)
    product = multiply(sgemm, weights, inputs)

    left, right = decoded(inputs), decoded(weights).T
    rounding = depth * np.finfo(np.float32).eps * (abs(left) @ abs(right))
    assert (abs(product - left @ right) <= rounding).all()
    assert np.array_equal(multiply(sgemm, weights, inputs, threads), product)
    assert np.array_equal(multiply(sgemm, weights, inputs[-2:]), product[-2:])


@given(
    groups=st.integers(1, 5),
    columns=st.sampled_from([4, 8, 12, 64, 68, 132]),
    blocks=st.integers(1, 5),
    extreme=st.booleans(),
)
def test_repacked_q4_k_products_match_a_float64_reference(
    library, groups, columns, blocks, extreme
):
    rng, rows = np.random.default_rng([groups, columns, blocks]), 8 * groups
    # The largest values of all, with one sign, come closest to overflowing a 16-bit sum.
    values = rng.integers(15 * extreme, 16, (groups, blocks, 8, 8, 32), np.uint8)
    scales, minimums = rng.integers(63 * extreme, 64, (2, groups, blocks, 8, 8), np.uint8)
    factors = rng.random((groups, blocks, 2, 8)).astype(np.float16)
    inputs = rng.integers(-127, -126 if extreme else 128, (columns, blocks * 256)).astype(
        np.float32
    )
    inputs[:, ::256] = -127

    # Axes: group, block, part, row, and then the values of a part.
    low, high = (..., slice(4)), (..., slice(4, 8))
    packed = [six[low] | six[high] >> 4 << 6 for six in (scales, minimums)]
    packed = np.concatenate([*packed, scales[high] & 15 | minimums[high] << 4], axis=-1)
    nibbles = (values[:, :, ::2] | values[:, :, 1::2] << 4).reshape(groups, blocks, 4, 8, 4, 8)
    fields = (factors.view(np.uint8), packed, nibbles.swapaxes(3, 4))
    weights = np.concatenate([field.reshape(groups, blocks, -1) for field in fields], axis=-1)
    scale, minimum = (factors[:, :, None, at].astype(float) for at in (0, 1))
    plain = values * (scale * scales)[..., None] - (minimum * minimums)[..., None]
    plain = plain.transpose(0, 3, 1, 2, 4).reshape(rows, -1)

    ggml, depth = ctypes.CDLL(library), blocks * 256
    quantised = np.zeros((columns // 4, blocks * 1168), np.uint8)
    for at, group in enumerate(quantised):
        ggml.ggml_quantize_mat_q8_K_4x8(inputs[4 * at :].ctypes, group.ctypes, c_int64(depth))
    output = np.full((columns, rows + 3), UNTOUCHED, np.float32)
    matrices = (output.ctypes, c_int64(rows + 3), weights.ctypes, quantised.ctypes)
    ggml.ggml_gemm_q4_K_8x8_q8_K(depth, *matrices, columns, rows)
    assert (output[:, rows:] == UNTOUCHED).all()
    assert np.allclose(output[:, :rows], inputs @ plain.T, rtol=0, atol=1e-6 * depth * 127 * 1000)


def test_a_single_column_is_left_to_ggml(sgemm):
    block, output = np.zeros(1, BLOCK), np.zeros(1, np.float32)
    matrices = [x for m in (block, block, output) for x in (m.ctypes.data, 1)]
    assert not sgemm((c_int * 16)(0, 1), 1, 1, 1, *matrices, Q8_0, Q8_0, F32)


def test_the_engine_calls_our_products(library):
    tracing = os.environ | {"LD_DEBUG": "bindings"}
    child = subprocess.run(
        CHILD_COMMAND, input=order(library), env=tracing, capture_output=True, check=True
    )
    bindings = [line for line in child.stderr.splitlines() if b"llamafile_sgemm" in line]
    assert any(b"libcorral-products" in line.partition(b"libggml-cpu")[2] for line in bindings)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("#error", "did not compile"),
        ("_Bool llamafile_sgemm(void) { return 1; }", "self-test"),
        ("void ggml_gemm_q4_K_8x8_q8_K(void) {}", "self-test"),
    ],
)
def test_the_other_kernels_outlive_a_failure(home, tmp_path, monkeypatch, caplog, code, cause):
    working = Kernels(home)

    def finished_build(tree, build, progress):
        build.mkdir()
        for file in working.library.parent.glob("libggml*"):
            (build / file.name).symlink_to(file)
        return build

    (tmp_path / "q8.c").write_text(code)
    monkeypatch.setattr(build, "_PRODUCTS", [tmp_path / "q8.c"])
    monkeypatch.setattr(source, "fetch_source", lambda into, progress: into)
    monkeypatch.setattr(build, "compile_target", finished_build)
    built = Kernels(tmp_path)
    built.build(silent)
    assert built.library.name == "libggml-cpu.so"
    assert cause in caplog.text
    assert built.folder.name != working.folder.name
