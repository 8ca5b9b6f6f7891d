import pytest

import corral
from corral.store.store import Store
from tests.library.test_tools import weather
from tests.support.helpers import FRANCE, rendered
from tests.support.tiny import CHATML, tiny_model

BRIEFLY = {"reasoning": 8, "temperature": 0, "max_tokens": 60}


def test_reasoning_streams_apart_from_the_answer_within_its_budget(thinker):
    chunks = list(thinker.stream("Tell a long story.", **BRIEFLY | {"max_tokens": 24}))
    kinds = ["reasoning" if c.reasoning else "text" for c in chunks if c.reasoning or c.text]
    assert kinds == sorted(kinds)
    assert set(kinds) == {"reasoning", "text"}
    reasoning = "".join(chunk.reasoning for chunk in chunks)
    assert len(thinker.tokenize(reasoning)) <= 10
    assert "think>" not in reasoning


def test_reasoning_on_and_off(thinker):
    assert thinker.chat(FRANCE, reasoning=True, temperature=0, max_tokens=4).reasoning
    plain = thinker.chat(FRANCE, reasoning=False, temperature=0, max_tokens=4)
    assert plain.text
    assert not plain.reasoning


def test_a_constraint_binds_the_answer_and_not_the_reasoning(thinker):
    reply = thinker.chat("Tell a long story.", regex="[0-9]{3}", **BRIEFLY)
    assert any(character.isalpha() for character in reply.reasoning)
    assert reply.text.isdigit()
    assert (len(reply.text), reply.finish_reason) == (3, "stop")


def test_a_forced_call_comes_after_the_reasoning(thinker):
    reply = thinker.chat("Weather in Rome?", tools=[weather], tool_choice=weather, **BRIEFLY)
    assert reply.reasoning
    assert [call.name for call in reply.tool_calls] == ["weather"]


def test_logprobs_cover_the_answer(thinker):
    reply = thinker.chat("Tell a long story.", logprobs=True, **BRIEFLY | {"max_tokens": 24})
    assert reply.reasoning
    assert reply.text
    assert "".join(token.text for token in reply.tokens if not token.special) == reply.text


def test_tool_markup_inside_reasoning_stays_reasoning(thinker):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>\n'
    messages = [
        {"role": "user", "content": "Weather in Rome?"},
        {"role": "assistant", "reasoning": f"I could write this three times:\n{call}{call}"},
    ]
    reply = thinker.chat(messages, tools=[weather], temperature=0, max_tokens=30)
    assert "<tool_call>" in reply.reasoning
    assert not reply.tool_calls


def test_a_template_without_reasoning_refuses_it(smol):
    for wanted in (True, 100):
        with pytest.raises(corral.Unsupported, match="no reasoning"):
            smol.chat(FRANCE, reasoning=wanted)
    assert smol.chat(FRANCE, reasoning=False, temperature=0, max_tokens=2).text


def test_a_late_system_message_reaches_every_template(smol, thinker):
    messages = [{"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}]
    assert "<|im_start|>system\nBe brief." in rendered(smol, messages).text
    assert "<|im_start|>user\nHi\n\nBe brief.<|im_end|>" in rendered(thinker, messages).text


def test_a_listing_learns_from_the_engine_whether_a_model_reasons(own_home, tmp_path):
    path = tiny_model(tmp_path, "llama", template="{# No <think> here. #}" + CHATML)

    def listed():
        return Store(own_home).get(str(path)).summary().abilities

    assert "reason" in listed()
    with corral.load(path) as model, pytest.raises(corral.Unsupported, match="no reasoning"):
        model.chat("Hi", reasoning=True)
    assert listed() == ("generate", "chat")
