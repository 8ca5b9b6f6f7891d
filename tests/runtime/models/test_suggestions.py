"""The models that are suggested for machines of each size."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from corral.core.configuration.config import Config
from corral.core.configuration.settings import LoadSettings, Settings
from corral.core.util.units import GIB
from corral.planner import hardware
from corral.planner.fit import fit
from corral.planner.machine import Gpu, Machine
from corral.runtime.models.suggestions import suggest, suggest_for
from corral.runtime.runtime import Runtime
from corral.store.references import parse_name
from tests.planner.headers import parts


def machine(ram, *cards, unified=False):
    return Machine(ram * GIB, 8, tuple(Gpu("GPU", int(size * GIB), unified) for size in cards))


@pytest.mark.parametrize(
    ("hardware", "chat", "code"),
    [
        (machine(2), "0.8B", None),
        (machine(8), "Qwen3.5-4B", "Qwen3.5-4B"),
        (machine(16, 7.6), "Qwen3.5-9B", "gpt-oss-20b"),
        (machine(16, 10.7, unified=True), "12b", "Qwen3.5-9B"),
        (machine(32, 23), "27B", "27B"),
        (machine(32, 11.5, 11.5), "27B", "27B"),
        # Memory alone does not make a dense model quick.
        (machine(256), "26B-A4B", "35B-A3B"),
    ],
)
def test_the_choice_follows_the_memory_and_where_it_is(hardware, chat, code):
    chosen = {each.job: each.reference for each in suggest_for(hardware)}
    assert chat in chosen["chat"]
    assert code in chosen["code"] if code else "code" not in chosen


def test_each_suggestion_is_a_reference_that_leaves_room():
    for ram in range(1, 65):
        for each in suggest_for(machine(ram)):
            assert parse_name(each.reference).name == each.reference
            assert each.download_bytes < ram * GIB * 2 / 3


def test_the_memory_limit_binds_suggestions(tmp_path):
    config = Config(tmp_path, {"memory_limit": "256MiB", "gpu_install": False, "native": False})
    assert [each.job for each in suggest(Runtime(config).sizing)] == ["embed", "rerank"]


# Metal's working set is as llama.cpp's users have logged it, in MB. The wired memory is assumed,
# from 2.95 GiB that was recorded on a busy Mac of 24 GB.
@pytest.mark.parametrize(
    ("ram", "working_set", "wired"), [(8, 5726.63, 2), (16, 11453.25, 3), (32, 22906.5, 4)]
)
def test_what_is_suggested_for_a_busy_mac_loads_on_its_gpu(monkeypatch, ram, working_set, wired):
    memory = SimpleNamespace(total=ram * GIB, wired=wired * GIB, available=ram * GIB // 4)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform="darwin"))
    gpus = (Gpu("MTL0", int(working_set * 1e6), unified=True),)
    busy = replace(hardware.this_machine(hardware.free_ram_bytes(), Settings()), gpus=gpus)
    suggestions = suggest_for(replace(busy, ram_bytes=ram * GIB))
    assert max(each.download_bytes for each in suggestions) > ram * 1e9 / 3
    for each in suggestions:
        # With a KV cache in every layer, which is more than the hybrids among them have.
        weights = parts(layer_bytes=(each.download_bytes - GIB // 2) // 32)
        plan = fit(weights, LoadSettings(), 0, busy)
        assert (plan.all_on_gpu, plan.context >= 4096) == (True, True), each
    raised = hardware.this_machine(GIB, Settings(memory_limit="7GiB"))
    assert raised.ram_bytes == 7 * GIB
