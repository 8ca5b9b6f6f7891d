"""The planner's cache sizes against the engine's own."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import pytest

from corral.core.configuration.settings import LoadSettings
from corral.core.util.units import GIB, MIB
from corral.engine.builds.probe import CHILD_COMMAND, order
from corral.engine.process.launch import Endpoint, Files, Launch, wheel_params
from corral.gguf.draft_heads import RUNS_MTP, SHOWS_LAYERS
from corral.gguf.header import read_header
from corral.planner import defaults
from corral.planner.architectures import ARCHITECTURES as KNOWN
from corral.planner.estimate import Size, cache_bytes
from corral.planner.fit import Parts, fit
from corral.planner.machine import Gpu, Machine
from corral.planner.shape import shape_of
from corral.runtime.models.drafting import with_drafter
from tests.planner import every_architecture
from tests.support import draft_heads
from tests.support.tiny import ARCHITECTURES, layout_of, tiny_model, write_model

# A header alone makes no model of these: a projector, draft heads, and three oddities.
NOT_MODELS = {"clip", "gemma4-assistant", "eagle3", "dflash", "wavtokenizer-dec", "clef", "gptj"}
# Larger than any architecture's window for each of its slots.
SIZE = Size(20480, 2, 32, "f16", flash_attention=True, speculates=False)
VARIATIONS = {
    "usual": SIZE,
    "lean": replace(SIZE, tokens=3000, slots=5, batch=64, kv_type="q8_0"),
    "no flash attention": replace(SIZE, tokens=2048, flash_attention=False),
    "beside a head": replace(SIZE, tokens=1024, speculates=True, has_head=True),
}


def near(mebibytes):
    """The engine rounds each buffer's size to a hundredth."""
    return pytest.approx(sum(mebibytes), abs=0.0051 * len(mebibytes))


def started(files, settings, plan, folder):
    """The sizes of the memory buffers of a worker that is launched as Corral would."""
    endpoint = Endpoint(str(folder / "s.sock"), "key", folder, folder)
    params = wheel_params(Launch(files, settings, plan), endpoint) | {"verbosity": 4}
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE) | {"stderr": subprocess.STDOUT}
    with subprocess.Popen(CHILD_COMMAND, **pipes) as child:
        child.stdin.write(order(None, params=params))
        child.stdin.flush()
        log = b""
        while b"model loaded" not in log:
            line = child.stdout.readline()
            assert line, log.decode()[-2000:]
            log += line
        child.kill()
    return [float(size) for size in re.findall(rb"(?:KV|RS) buffer size = +([\d.]+) MiB", log)]


def check_worker(path, folder, draft=None, **settings):
    files, settings = Files(path, read_header(path), draft=draft), LoadSettings(**settings)
    parts = with_drafter("m", Parts((files.header,)), settings, draft and read_header(draft))
    # On a GPU, a plan shows the caches apart from the checkpoints.
    plan = fit(parts, settings, 0, Machine(64 * GIB, 1, (Gpu("GPU", 64 * GIB, False),)))
    assert plan.all_on_gpu
    on_cpu = replace(plan, gpu_layers=0, tensor_split=())
    assert plan.devices[1].kv_bytes / MIB == near(started(files, settings, on_cpu, folder))
    return plan


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_workers_caches_are_as_planned(tmp_path_factory, architecture):
    folder = tmp_path_factory.mktemp("m")
    # Small states show only in many slots, and Llama 4's window only in a long context.
    slots, ctx = (4, 16384) if architecture in ("llama4", "smallthinker") else (48, 512)
    plan = check_worker(tiny_model(folder, architecture), folder, slots=slots, ctx=ctx, batch=64)
    assert (plan.checkpoints == 0) == (architecture in ("llama", "qwen3moe", "deepseek2"))


@pytest.mark.parametrize(
    ("architecture", "make"),
    [
        ("qwen35", draft_heads.with_mtp),
        ("qwen35", draft_heads.mtp),
        ("gemma4", draft_heads.assistant),
        ("llama", draft_heads.eagle3),
        ("qwen35", draft_heads.dflash),
    ],
)
def test_so_are_those_of_a_draft_head(tmp_path_factory, architecture, make):
    folder = tmp_path_factory.mktemp("m")
    head = write_model(folder / "head.gguf", make(layout_of(architecture)))
    path, draft = (head, None) if make is draft_heads.with_mtp else (None, head)
    path = path or tiny_model(folder, architecture)
    assert check_worker(path, folder, draft, slots=16, ctx=512, batch=64, kv_type="q8_0").draft_head


def check_headers(paths, size, *, of_mtp=False):
    kind = gguf.GGMLQuantizationType[size.kv_type.upper()]
    params = {
        "n_ctx": size.tokens,
        "n_seq_max": size.slots,
        "n_batch": size.batch,
        "n_ubatch": size.batch,
        "n_rs_seq": defaults.HEAD_TOKENS * (size.has_head and not of_mtp),
        "ctx_type": int(of_mtp),
        "flash_attn_type": int(size.flash_attention),
        "type_k": kind,
        "type_v": kind,
        "kv_unified": True,
        "swa_full": False,
    }
    cases = json.dumps([{"path": str(path), "params": params} for path in paths])
    command = [sys.executable, Path(__file__).with_name("allocate.py")]
    results = json.loads(subprocess.check_output(command, input=cases, text=True))
    ours, theirs = {}, {}
    for path, result in zip(paths, results, strict=True):
        shape = shape_of([read_header(path)], mtp=of_mtp)
        layers = [layer for layer in shape.layers if layer.drafts == of_mtp]
        ours[path.stem] = sum(cache_bytes(shape, layer, size) for layer in layers) / MIB
        theirs[path.stem] = result.get("error") or near(result["mebibytes"])
    wrong = [
        f"{name}: {ours[name]}, not {size}" for name, size in theirs.items() if ours[name] != size
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("variation", VARIATIONS)
def test_every_architecture_that_the_engine_has(engine_source, tmp_path, variation):
    names = set(every_architecture.names(engine_source))
    assert KNOWN.keys() <= names
    # Those with no row are all alike.
    names = names if variation == "usual" else {*KNOWN, "llama", "openelm"}
    paths = [every_architecture.write_header(tmp_path / f"{n}.gguf", n) for n in names - NOT_MODELS]
    check_headers(paths, VARIATIONS[variation])


@pytest.mark.parametrize("of_mtp", [False, True])
def test_mtp_layers_have_a_cache_of_their_own(tmp_path, of_mtp):
    # DeepSeek V4 looks for the layer's tensors, which a header lacks.
    names = RUNS_MTP - {"deepseek4"}
    paths = [every_architecture.write_header(tmp_path / f"{n}.gguf", n, mtp=True) for n in names]
    check_headers(paths, replace(VARIATIONS["beside a head"], tokens=4096), of_mtp=of_mtp)


def test_the_architectures_that_take_draft_heads_are_the_engines(engine_source):
    source = engine_source / "src"
    names = dict(
        re.findall(r'\{ (LLM_ARCH_\w+), +"([^"]+)"', (source / "llama-arch.cpp").read_text())
    )
    made = r"case (LLM_ARCH_\w+):\s+return new (llama_model_\w+)\("
    classes = {c: names[n] for n, c in re.findall(made, (source / "llama-model.cpp").read_text())}
    texts = [path.read_text() for path in source.glob("models/*.cpp")]

    def having(mark):
        found = (re.findall(r"(llama_model_\w+)::build_arch_graph", t) for t in texts if mark in t)
        return {classes[name] for each in found for name in each}

    assert having("LLM_GRAPH_TYPE_DECODER_MTP") == RUNS_MTP
    # These run another architecture's graph.
    assert having("t_layer_inp") | {"hunyuan-dense", "lfm2moe", "nemotron_h_moe"} == SHOWS_LAYERS
