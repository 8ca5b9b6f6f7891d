"""Where transformers renders a conversation whole, Corral's prompt is the same to the character."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

import corral
from tests.families.matrix import ASK, TOOLS, called, said
from tests.families.puppet import Puppet
from tests.families.reference import BOS, CONVERSATIONS, has_switch, reference_prompt
from tests.support.helpers import SMOLLM3, engine_source, rendered

EVERY_CALL = {"result", "odd call", "thought, call", "two results", "after results"}
EVERY_TOOL = EVERY_CALL | {"tools", "tools, system", "odd tool"}
# docs/families.md has the reasons. Each of these must differ, so that the table stays true.
JUSTIFIED = {
    "StepFun3.5-Flash": {"odd text"},
    "google-gemma-4-31B-it-interleaved": EVERY_CALL,
    "meetkai-functionary-medium-v3.1": EVERY_TOOL,
    "mistralai-Ministral-3-14B-Reasoning-2512": {"earlier thought", "thought, call"},
}
# The engine cannot tell its thoughts from its answers, so its reasoning stays off.
UNPARSED = "Apertus-8B-Instruct"
# They need variables or parts of their own, so transformers renders none of the conversations.
UNRENDERED = ("fireworks-ai-llama-3-firefunction-v2", "google-translategemma-4b-it")
NAMES = sorted(path.stem for path in (engine_source() / "models" / "templates").glob("*.jinja"))


def template_of(name):
    if name == SMOLLM3:
        return Path(hf_hub_download(name, "chat_template.jinja")).read_text("utf-8")
    return (engine_source() / "models" / "templates" / f"{name}.jinja").read_text("utf-8")


@pytest.fixture
def load(home, tmp_path):
    return lambda name: corral.load(Puppet(template_of(name)).write(tmp_path / "m.gguf"), slots=1)


@pytest.mark.parametrize("name", [*NAMES, SMOLLM3])
def test_prompts_are_those_of_transformers(load, name):
    template, compared, different = template_of(name), 0, {}
    switches = (None, True, False) if has_switch(template) and name != UNPARSED else (None,)
    with load(name) as model:
        for case, (messages, tools) in CONVERSATIONS.items():
            for reasoning in switches:
                is_on = reasoning is not False and name != UNPARSED
                expected = reference_prompt(template, messages, tools, enable_thinking=is_on)
                if expected is not None:
                    found = rendered(model, messages, tools=tools, reasoning=reasoning).text
                    compared += 1
                    if found != expected.removeprefix(BOS):
                        different[case] = (found, expected.removeprefix(BOS))
    for case in different.keys() - JUSTIFIED.get(name, set()):
        assert different[case][0] == different[case][1], case
    assert different.keys() == JUSTIFIED.get(name, set())
    assert bool(compared) == (name not in UNRENDERED)


def test_calls_that_a_template_drops_are_all_that_is_added(load):
    call, *results = called("abcdefghi", "bcdefghij")
    functions = (each["function"] for each in call["tool_calls"])
    written = "\n".join(
        f'<tool_call>\n{{"name": "{f["name"]}", "arguments": {f["arguments"]}}}\n</tool_call>'
        for f in functions
    )
    as_text = [ASK, said("assistant", written), *(said("user", r["content"]) for r in results)]
    with load(SMOLLM3) as model:
        found = rendered(model, [ASK, call, *results], tools=TOOLS).text
    assert found == reference_prompt(template_of(SMOLLM3), as_text, TOOLS)


def test_a_reference_that_the_template_would_lose_is_written_out(load):
    messages, tools = CONVERSATIONS["pydantic's tool"]
    with load("openai-gpt-oss-120b") as model:
        assert "town" in rendered(model, messages, tools=tools).text


@pytest.mark.parametrize(
    ("name", "is_exact"),
    [
        ("Qwen-Qwen3-0.6B", True),
        ("Qwen3.5-4B", True),
        ("GLM-4.7-Flash", True),
        ("google-gemma-4-31B-it", True),
        ("meta-llama-Llama-3.1-8B-Instruct", False),
    ],
)
def test_an_earlier_calls_numbers_keep_their_digits(load, name, is_exact):
    call, result = called("abcdefghi")
    call["tool_calls"][0]["function"]["arguments"] = json.dumps({"days": 12345.67, "at": 48.856614})
    with load(name) as model:
        found = rendered(model, [ASK, call, result], tools=TOOLS).text
    assert "12345.67" in found
    assert "48.856614" in found
    expected = reference_prompt(template_of(name), [ASK, call, result], TOOLS, enable_thinking=True)
    assert (found == expected.removeprefix(BOS)) == is_exact


@pytest.mark.parametrize(
    ("name", "opened", "closed"),
    [
        (SMOLLM3, "assistant\n<think>\nHm.", "\n</think>\nYes"),
        ("Qwen-Qwen3-0.6B", "assistant\n<think>\nHm.", "\n</think>\n\nYes"),
        ("Qwen3.5-4B", "assistant\n<think>\nHm.", "\n</think>\n\nYes"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "｜><think>\nHm.", "\n</think>\n\nYes"),
        ("deepseek-ai-DeepSeek-V4", "｜><think>Hm.", "</think>Yes"),
        ("GLM-4.7-Flash", "|><think>Hm.", "</think>Yes"),
        ("poolside-Laguna-XS.2", ">\n<think>\nHm.", "\n</think>\nYes"),
        ("google-gemma-4-31B-it", "<|channel>thought\nHm.", "\n<channel|>Yes"),
    ],
)
def test_an_unfinished_turn_is_spaced_as_the_model_writes_it(load, name, opened, closed):
    with load(name) as model:
        for text, ending in (("", opened), ("Yes", opened + closed)):
            begun = said("assistant", text) | {"reasoning": "Hm."}
            assert rendered(model, [ASK, begun]).text.endswith(ending)
