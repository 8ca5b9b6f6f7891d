import asyncio
from dataclasses import replace
from pathlib import Path

import pytest

import corral
from corral.core.configuration.settings import LoadSettings, Settings
from corral.core.errors import EngineError, InvalidSetting
from corral.engine.builds.engine import Engine
from corral.engine.builds.engines import Engines
from corral.engine.builds.probe import read_flags
from corral.engine.builds.starting import start_worker
from corral.engine.gpu.devices import Devices
from corral.engine.process import launch, process
from corral.engine.process.launch import Endpoint, Files, Launch, binary_command, wheel_params
from corral.gguf.header import read_header
from corral.planner.plan import Plan
from tests.support import draft_heads, gguf_files
from tests.support.helpers import SMOL, failing
from tests.support.tiny import layout_of, write_model

PLAN = Plan(context=256, context_limit=256, tokens=256, slots=1, batch=64, threads=1)
COPY = "one two three four five six seven. " * 3 + "one two three"


@pytest.fixture(scope="module")
def files(home):
    path = corral.pull(SMOL).path
    return Files(path, read_header(path))


@pytest.fixture(scope="module")
def binary(llama_server):
    flags = read_flags(llama_server)
    return Engine("mine", "1", "mine-1", program=llama_server, flags=flags)


@pytest.fixture(params=["wheel", "binary"])
def engine(request, home):
    if request.param == "binary":
        return request.getfixturevalue("binary")
    return Engines(home, Settings()).chain()[0]


def run(home, engine, files, plan=PLAN, **settings):
    """The engine's reply to one prompt, and the context that it gives a slot."""

    async def ask():
        wanted = Launch(files, LoadSettings(**settings), plan)
        worker = await start_worker(Engines(home, Settings()), engine, wanted)
        try:
            body = {"prompt": COPY, "n_predict": 12, "temperature": 0, "n_probs": 1}
            reply, props = await worker.call("/completion", body), await worker.call("/props")
            maps = Path(f"/proc/{worker.process.pid}/maps").read_text()
            return reply | {
                "context": props["default_generation_settings"]["n_ctx"],
                "mapped": str(files.weights.resolve()) in maps,
                "odds": reply["completion_probabilities"][0]["logprob"],
            }
        finally:
            await worker.process.stop()

    return asyncio.run(ask())


def test_settings_reach_the_engine(home, engine, files):
    plain = run(home, engine, files)
    assert (plain["context"], plain["mapped"]) == (256, True)
    assert run(home, engine, files, rope_base=500)["odds"] != plain["odds"]
    lean = replace(PLAN, mmap=False, kv_type="q8_0")
    other = run(home, engine, files, lean, mlock=True, numa="distribute")
    assert not other["mapped"]
    assert other["odds"] != plain["odds"]
    # A quantised cache needs flash attention.
    with pytest.raises(EngineError, match="failed to load"):
        run(home, engine, files, replace(lean, flash_attention=False))


def test_own_kernels_are_used_and_change_only_the_rounding(home):
    engine, path = Engines(home, Settings()).chain()[0], corral.pull(f"{SMOL}:Q4_0").path
    if not engine.own_kernels:
        pytest.skip("needs AVX2")
    files, mapped = Files(path, read_header(path)), replace(PLAN, repacks=False)
    theirs = run(home, replace(engine, own_kernels=()), files, mapped)
    # The second lets llama.cpp repack the weights, which must then be left to it.
    for plan in (mapped, PLAN):
        ours = run(home, engine, files, plan)
        assert ours["content"] == theirs["content"]
        assert ours["odds"] == pytest.approx(theirs["odds"], abs=0.05)
        assert ours["odds"] != theirs["odds"]


def test_rope_scale_stretches_the_context(home, engine, files, tmp_path):
    short = tmp_path / "short.gguf"
    gguf_files.edited(files.weights, short, numbers={"llama.context_length": 256})
    stretched = Files(short, read_header(short))
    assert (
        run(home, engine, stretched, replace(PLAN, context=512, tokens=512), rope_scale=2)[
            "context"
        ]
        == 512
    )
    with pytest.raises(InvalidSetting, match="rope_scale"):
        run(home, engine, stretched, replace(PLAN, context=1024, tokens=1024), rope_scale=2)


@pytest.mark.parametrize("drafted", [False, True])
def test_speculation(home, engine, files, drafted):
    files = replace(files, draft=files.weights if drafted else None)
    reply = run(home, engine, files, replace(PLAN, speculates=True))
    assert reply["content"].startswith(" four five six seven.")
    assert reply["timings"]["draft_n_accepted"] > 0


def test_a_draft_head(home, engine, tmp_path):
    path = write_model(tmp_path / "m.gguf", draft_heads.with_mtp(layout_of("qwen35")))
    files, plan = Files(path, read_header(path)), replace(PLAN, speculates=True)
    ngram, head = (run(home, engine, files, replace(plan, draft_head=k)) for k in (None, "mtp"))
    assert head["content"] == ngram["content"]
    assert head["timings"]["draft_n"] > ngram["timings"].get("draft_n", 0)


def test_a_failed_allocation_is_told_from_other_failures(home, engine, files, monkeypatch):
    limited = ("sh", "-c", 'ulimit -v 6000000; exec "$@"', "sh", *process.CHILD_COMMAND)
    monkeypatch.setattr(process, "CHILD_COMMAND", limited)
    with pytest.raises(process.OutOfMemory):
        run(home, engine, files, replace(PLAN, tokens=2**19))
    with pytest.raises(EngineError) as caught:
        run(home, engine, replace(files, weights=Path(__file__)))
    assert not isinstance(caught.value, process.OutOfMemory)


def test_a_killed_or_stuck_load(home, binary, files, wrapper, monkeypatch):
    with pytest.raises(process.OutOfMemory, match="SIGKILL"):
        run(home, replace(binary, program=wrapper("kill -9 $$")), files)
    monkeypatch.setattr(process, "_STALL_SECONDS", 0.2)
    with pytest.raises(EngineError, match="neither computed nor read") as caught:
        run(home, replace(binary, program=wrapper("sleep 600")), files)
    assert not isinstance(caught.value, process.OutOfMemory)


def test_a_binary_that_is_too_old_is_refused_by_what_it_lacks(home, binary, files, wrapper):
    old = replace(binary, flags=binary.flags - {"--no-cache-idle-slots"})
    with pytest.raises(EngineError, match=r"no --no-cache-idle-slots\. .* b9222 or later"):
        run(home, old, files)
    program = wrapper('[ "$1" = --help ] && { "$REAL" --help | grep -v spec-ngram; exit; }')
    assert "b9222 or later" in failing("engine", "add", program)


def test_placement_on_gpus(binary, files, tmp_path):
    def spelled(**fields):
        launch = Launch(files, LoadSettings(), replace(PLAN, **fields))
        endpoint = Endpoint("s.sock", "secret", tmp_path, tmp_path, ("CUDA0", "CUDA1"))
        return wheel_params(launch, endpoint), " ".join(binary_command(binary, launch, endpoint))

    params, command = spelled()
    assert (params["n_gpu_layers"], params["main_gpu"], params["mmproj_use_gpu"]) == (0, -1, False)
    assert "--device none" in command
    assert "secret" not in command
    params, command = spelled(gpu_layers=9, tensor_split=(6.0, 3.0), cpu_expert_layers=2)
    assert params["tensor_split"][:3] == [6, 3, 0]
    assert params["tensor_buft_overrides"].count("=CPU") == 2
    assert "--device CUDA0,CUDA1 --tensor-split 6.0,3.0 --main-gpu 0 --n-cpu-moe 2" in command
    _, command = spelled(gpu_layers=9, tensor_split=(0.0, 9.0), main_gpu=1)
    assert "--split-mode none --main-gpu 1" in command


def test_the_wheel_takes_a_gpu_plan(home, files):
    """With no GPU the layers stay on the CPU, but every parameter must still be accepted."""
    plan = replace(PLAN, gpu_layers=9, tensor_split=(6.0, 3.0), cpu_expert_layers=2)
    assert run(home, Engines(home, Settings()).chain()[0], files, plan)["content"]


def test_a_binarys_gpus(binary, wrapper, tmp_path):
    listing = "Available devices:\n  BLAS: MKL (0 MiB, 0 MiB free)\n"
    listing += "  CUDA0: RTX (Laptop) (8000 MiB, 7000 MiB free)"
    program = wrapper(f"echo '{listing}'; exit")
    (gpu,) = Devices(tmp_path).gpus(replace(binary, program=program, may_use_gpus=True))
    assert (gpu.name, gpu.free_bytes, gpu.unified) == ("CUDA0", 7000 << 20, False)


def test_a_parameter_that_the_wheel_lacks_is_named(home, files, monkeypatch):
    options = launch._options

    def with_a_renamed_one(*arguments):
        return [*options(*arguments), launch.Option({"sampling.gone": 1}, {})]

    monkeypatch.setattr(launch, "_options", with_a_renamed_one)
    with pytest.raises(EngineError, match=r"does not take the parameter sampling\.gone"):
        run(home, Engines(home, Settings()).chain()[0], files)
