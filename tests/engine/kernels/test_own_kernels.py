"""Every kernel, on every instruction set: this CPU's own, plain AVX2, and the others emulated."""

import hashlib
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import filelock
import platformdirs
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from corral.engine.kernels import custom
from corral.engine.kernels.build import Kernels
from corral.engine.kernels.toolchain import c_compiler
from tests.engine.kernels import references

CPU = Path("/proc/cpuinfo")
pytestmark = pytest.mark.skipif(
    not CPU.exists() or "avx2" not in CPU.read_text(), reason="needs Linux and AVX2"
)
AVX2 = ("-mavx2", "-mfma", "-mf16c")
EMULATION = Path(__file__).with_name("emulated.h")
EMULATED_BITS = {"AVX-VNNI": 256, "AVX-512 VNNI": 512}
KINDS = [*references.HALVES, "MXFP4", *references.FLOATS]


def target_of(name):
    if name not in EMULATED_BITS:
        return ("-O1", *AVX2)
    if not (simde := os.environ.get("TEST_SIMDE")):
        pytest.skip("needs SIMDe's include folder, named by TEST_SIMDE")
    header = ("-include", str(EMULATION), f"-I{simde}")
    return ("-O1", "-w", *AVX2, *header, f"-DVECTOR_BITS={EMULATED_BITS[name]}", "-DVNNI=1")


def compiled_once(tree, ggml, target):
    """The native build's name stands for the engine's version, the CPU and the sources."""
    inputs = [ggml.parent.name, target, EMULATION.read_text(), Path(custom.__file__).read_text()]
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    folder = platformdirs.user_cache_path("corral-tests") / f"kernels-{key}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / custom.LIBRARY).exists():
            folder.mkdir(exist_ok=True)
            for file in ggml.glob("libggml*"):
                shutil.copy(file, folder)
            custom.compile_library(tree, folder, folder, c_compiler(), target)
    return folder / custom.LIBRARY


@pytest.fixture(scope="module", params=["native", "AVX2", *EMULATED_BITS])
def run(request, home, engine_source):
    library = Kernels(home).library
    # With AMX, the native build leaves products to llama.cpp.
    if request.param != "native" or "amx_int8" in CPU.read_text():
        library = compiled_once(engine_source, library.parent, target_of(request.param))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda check, **case: process.submit(check, library, **case).result()


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(
    rows=st.integers(16, 70),
    blocks=st.integers(1, 19),
    tokens=st.integers(1, 9) | st.integers(127, 135),
    layout=st.sampled_from(["dense", "batched", "shared", "own"]),
    threads=st.integers(2, 7),
    extreme=st.booleans(),
)
@example(rows=67, blocks=83, tokens=1, layout="own", threads=3, extreme=False)
@example(rows=35, blocks=9, tokens=1, layout="dense", threads=2, extreme=True)
@example(rows=530, blocks=9, tokens=259, layout="dense", threads=2, extreme=True)
def test_products(run, kind, rows, blocks, tokens, layout, threads, extreme):
    depth = 256 * (blocks // 8 + 1) if kind.endswith(("K", "S")) else 32 * blocks
    tokens += 47 * (kind in references.FLOATS)
    shape = {"rows": rows, "depth": depth, "tokens": tokens, "layout": layout}
    run(references.check_product, kind=kind, **shape, threads=threads, extreme=extreme)


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_is_rounded_once_and_ignores_its_batch(run, kind):
    run(references.check_rounding, kind=kind)


@pytest.mark.parametrize("kind", [*references.HALVES])
def test_no_column_overflows_a_sum(run, kind):
    run(references.check_overflow, kind=kind)


RECURRENT = {
    "sequences": st.integers(1, 5),
    "tokens": st.integers(1, 5) | st.integers(6, 40),
    "groups": st.sampled_from([1, 4]),
    "source": st.sampled_from(["own", "taken back", "others"]),
    "threads": st.integers(1, 7),
}


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(
        RECURRENT | {"channels": st.sampled_from([16, 48, 272, 592]), "taps": st.integers(2, 5)}
    )
)
def test_convolution(run, case):
    run(references.check_convolution, **case)


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(
        RECURRENT
        | {"key_heads": st.integers(1, 3), "sharing": st.integers(1, 2), "own_gates": st.booleans()}
        | {"length": st.sampled_from([16, 48, 128])}
    )
)
def test_delta_net(run, case):
    run(references.check_delta_net, **case)


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
@pytest.mark.parametrize(
    "sight", ["causal", "window", "unified", "encoder", "scattered", "unmasked"]
)
@settings(max_examples=25)
@given(
    tokens=st.integers(1, 6) | st.integers(7, 140),
    past=st.integers(0, 3) | st.integers(60, 330),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7, 20]),
    lengths=st.sampled_from([(32, 32), (64, 64), (80, 48), (128, 128), (192, 128)]),
    streams=st.integers(1, 2),
    extras=st.lists(st.sampled_from(["sinks", "cap", "alibi"]), unique=True),
    threads=st.integers(1, 7),
)
def test_attention(
    run, kind, sight, tokens, past, kv_heads, group, lengths, streams, extras, threads
):
    lengths = [n + -n % 32 * (kind == "Q8_0") for n in lengths]
    shape = {"kv_heads": kv_heads, "group": group, "lengths": lengths, "streams": streams}
    mask = {"tokens": tokens, "past": past, "sight": sight, "extras": extras}
    run(references.check_attention, kind=kind, **shape, **mask, threads=threads)
