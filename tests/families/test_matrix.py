"""Whatever the bare engine answers correctly, Corral does too. `make families` runs them all."""

import os

import pytest

from corral.engine.chat.call_format import OPENER
from tests.families.matrix import ASK, CELLS, Family
from tests.support.helpers import engine_source

MAIN = [
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "openai-gpt-oss-120b",
    "google-gemma-4-31B-it",
    "google-gemma-2-2b-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "GLM-4.7-Flash",
    "deepseek-ai-DeepSeek-V4",
    "LFM2.5-Instruct",
    "ibm-granite-granite-3.3-2B-Instruct",
    "MiniMax-M2",
]


def families():
    if os.environ.get("TEST_FAMILIES") != "all":
        return MAIN
    return sorted(path.stem for path in (engine_source() / "models" / "templates").glob("*.jinja"))


@pytest.mark.parametrize("name", families())
def test_family(home, templates, tmp_path, name):
    template = (templates / f"{name}.jinja").read_text()
    family, wrong, right_when_bare = Family(template, tmp_path), {}, set()
    for cell, bare, ours, prompts in family.run():
        is_right = CELLS[cell].is_right
        if is_right(bare):
            right_when_bare.add(cell)
        # A puppet cannot repeat a marker, which some grammars demand of a second call.
        is_recited = name in MAIN and CELLS[cell].needs != "parallel"
        if not is_right(ours) and (is_recited or is_right(bare)):
            wrong[cell] = ours
        if cell == "reasoning bounded":
            closed, end = (
                text.removesuffix(family.turn.answer_start).strip()
                for text in (prompts[-1], family.turn.reasoning_end)
            )
            assert closed.endswith(end)
        start = "".join(ours.prompt.partition(ASK["content"])[:2])
        for prompt in prompts if ASK["content"] in start else ():
            assert start in prompt, f"{cell}: the prompt's start changed in mid-reply"
            assert not prompt.endswith('": '), f"{cell}: the space belongs to the next token"
            assert OPENER not in prompt or OPENER in template or not family.native, cell
    assert wrong == {}
    if name in MAIN:
        assert right_when_bare >= {"chat", "chat" if family.form.openers else "call"}
