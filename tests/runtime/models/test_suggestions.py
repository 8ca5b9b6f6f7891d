"""The models that are suggested for machines of each size."""

import pytest

from corral.core.configuration.config import Config
from corral.core.util.units import GIB
from corral.planner.machine import Gpu, Machine
from corral.runtime.models.suggestions import suggest, suggest_for
from corral.runtime.runtime import Runtime
from corral.store.references import parse_name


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
