import json
import shutil
from dataclasses import replace

import pytest

import corral
from corral.engine.gpu import devices
from tests.support.helpers import FRANCE, SMOL, failing, succeeding, worker_of
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")
PROMPT = list(range(40, 240))
ASK = ("run", SMOL, FRANCE, "--temperature", 0, "--max-tokens", 7)


def scores(model):
    """Of a prompt that is read in one batch, and of tokens that are forced one at a time."""
    options = {"temperature": 0, "max_tokens": 4, "logprobs": 0, "logit_bias": {100: 100}}
    reply = model.complete(PROMPT, **options)
    return reply, [token.logprob for token in reply.tokens]


def on_cpu(path):
    with corral.load(path, gpu_layers=0) as model:
        return pytest.approx(scores(model)[1], abs=0.1)


def with_room(monkeypatch, size_bytes):
    """Lavapipe reports all of the RAM as its own."""
    as_gpu = devices._as_gpu
    monkeypatch.setattr(devices, "_as_gpu", lambda *a: replace(as_gpu(*a), free_bytes=size_bytes))


def test_the_plan_and_the_report_have_the_device():
    report = json.loads(succeeding("engine", "--json").stdout)
    assert (report["engine"], report["gpu_build"], len(report["hooks"])) == (
        "gpu",
        "vulkan-source",
        5,
    )
    fit = corral.fit(SMOL)
    assert ([each.name for each in fit.devices], fit.gpu_layers) == (["RAM", "Vulkan0"], 31)


def test_trained_weights_answer_on_it():
    with corral.load(SMOL, slots=1) as model:
        assert "llvmpipe" in model.info.device
        assert "Paris" in model.chat(FRANCE, temperature=0, max_tokens=7).text


@pytest.mark.parametrize("layers", [None, 2])
@pytest.mark.parametrize("kind", ["llama", "gemma3", "moe", "hybrid"])
def test_whole_and_partial_offload_agree_with_the_cpu_and_keep_their_cache(tmp_path, kind, layers):
    expected = on_cpu(path := tiny_model(tmp_path, kind))
    shutil.rmtree(tmp_path / "home" / "cache", ignore_errors=True)
    for is_cached in (False, True):
        with corral.load(path, gpu_layers=layers, slots=2) as model:
            worker, (reply, found) = worker_of(model), scores(model)
            assert (worker.engine.name, worker.plan.all_on_gpu) == ("gpu", layers is None)
            assert (found, reply.usage.cached_tokens > 190) == (expected, is_cached)


def test_experts_on_the_cpu_with_their_cache_on_the_gpu(tmp_path, monkeypatch):
    expected, size = on_cpu(path := tiny_model(tmp_path, "moe", width=512)), path.stat().st_size
    settings = {"ctx": 256, "slots": 1, "moe_cache_size": size // 4}
    whole = corral.fit(path, **settings).vram_bytes
    with_room(monkeypatch, int((whole - size // 4 + 2**26) / 0.95))
    with corral.load(path, **settings) as model:
        plan = worker_of(model).plan
        assert (plan.gpu_layers, plan.cpu_expert_layers > 0) == (plan.layers, True)
        assert scores(model)[1] == expected
    # The engine refuses a cache that holds too few experts, which shows that it gets the setting.
    with corral.load(path, **settings | {"moe_cache_size": "1MiB"}) as model:
        assert (model.info.device, "MoE cache is too small" in model.info.slowdown) == ("CPU", True)


def test_a_driver_that_has_gone_leaves_the_cpu(monkeypatch):
    assert corral.fit(SMOL).gpu_layers
    monkeypatch.setenv("VK_ICD_FILENAMES", "/nonexistent.json")
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES")
    assert "Paris" in succeeding(*ASK).stdout


def test_a_software_driver_is_never_picked_unasked(monkeypatch):
    monkeypatch.delenv("GGML_VK_VISIBLE_DEVICES")
    with corral.load(SMOL) as model:
        assert model.info.device == "CPU"
    assert "finds no GPU" in failing("engine", "install", "vulkan")
