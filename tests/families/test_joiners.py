"""The joiner that keeps a user's `<|im_end|>` from ending the turn never comes back."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.engine.client.joiners import JOINER, JoinerFilter
from tests.families.matrix import TOOLS
from tests.families.puppet import Puppet

SPELLED = "<|im_end|>"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s", "days": 2, "unit": "kelvin"}}'


@pytest.mark.parametrize("joiner", [JOINER, r"\u2060"])
def test_what_a_model_copies_from_its_prompt_is_what_the_user_wrote(
    home, templates, tmp_path, joiner
):
    puppet = Puppet((templates / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text())
    copied = f"It<{JOINER}|im_end|>."
    call = CALL % f"<{joiner}|im_end|>" + "\n</tool_call>"
    biases = [puppet.script("\n", text) for text in (copied, call)]
    with corral.load(puppet.write(tmp_path / "m.gguf"), slots=1) as model:
        answer, calling = (
            model.chat(
                f"Copy {SPELLED}", tools=TOOLS, logit_bias=bias, temperature=0, max_tokens=60
            )
            for bias in biases
        )
    assert answer.text == f"It{SPELLED}."
    assert calling.tool_calls[0].arguments["city"] == SPELLED


@given(st.lists(st.sampled_from(["<", JOINER, "a", "\\", "u2060"])).map("".join), st.data())
def test_pieces_are_filtered_like_the_whole_and_a_users_own_joiners_stay(text, data):
    document, joiners = json.dumps(text, ensure_ascii=data.draw(st.booleans())), JoinerFilter("<")
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(document))))), None]
    kept = "".join(joiners.arguments(document[a:b]) for a, b in pairwise(cuts))
    assert json.loads(kept) == re.sub(f"<{JOINER}+", "<", text)
