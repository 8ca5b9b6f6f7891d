import pytest

from tests.real.tools import BOTH, MODEL, OSLO, ROME, SQUARE, Product, get_weather, is_answer
from tests.support.helpers import corral_cli

GREEDY = {"temperature": 0, "max_tokens": 120}


def asked(text):
    return {"role": "user", "content": text}


def test_it_runs_on_corrals_own_kernels(model):
    assert model.info.engine == "native"
    done = corral_cli("run", MODEL, "The capital of France?", "--think=off", "--temperature", 0)
    assert is_answer(done.stdout, "Paris")


def test_a_tool_loop_of_several_turns_reads_nothing_twice(model):
    messages, options, read = [], {"tools": [get_weather], "reasoning": False, **GREEDY}, 0
    for question, city, degrees in ((ROME, "Rome", "31"), (OSLO, "Oslo", "4")):
        calling = model.chat(messages := [*messages, asked(question)], **options)
        (call,) = calling.tool_calls
        assert (call.arguments, calling.text) == ({"city": city}, "")
        messages += [calling.message, call.result(call.invoke(get_weather))]
        answer = model.chat(messages, **options)
        assert is_answer(answer.text, degrees)
        assert calling.usage.cached_tokens >= read
        assert answer.usage.cached_tokens >= calling.usage.total_tokens - 2
        messages, read = [*messages, answer.message], answer.usage.prompt_tokens


def test_parallel_calls(model):
    options = {"tools": [get_weather], "reasoning": False, **GREEDY}
    reply = model.chat(BOTH, **options)
    assert [call.arguments["city"] for call in reply.tool_calls] == ["Rome", "Oslo"]
    results = [call.result(call.invoke(get_weather)) for call in reply.tool_calls]
    text = model.chat([asked(BOTH), reply.message, *results], **options).text
    assert is_answer(text, "31")
    assert is_answer(text, "4")
    assert len(model.chat(BOTH, parallel_tool_calls=False, **options).tool_calls) == 1


@pytest.mark.parametrize(
    ("question", "expected", "budget"),
    [
        (SQUARE, "144", 12),
        (SQUARE, "144", 1),
        ("Name the capital of Australia.", "Canberra", 12),
        ("Who wrote Hamlet? Be brief.", "Shakespeare", 30),
        ("What is the chemical symbol of gold?", "Au", 5),
    ],
)
def test_a_budget_ends_the_thought_and_an_answer_follows(model, question, expected, budget):
    reply = model.chat(f"{question} Answer in one sentence.", reasoning=budget, **GREEDY)
    assert is_answer(reply.text, expected)
    assert reply.text == reply.text.lstrip()
    assert 1 <= len(model.tokenize(reply.reasoning)) <= budget + 1


def test_an_effort_is_a_budget(model):
    question = "Is 391 prime? Answer in one sentence."
    reply = model.chat(question, reasoning="minimal", temperature=0, max_tokens=340)
    assert 250 <= reply.usage.reasoning_tokens <= 260
    assert is_answer(reply.text, "391")


def test_reasoning_is_on_by_default(model):
    reply = model.chat(SQUARE, temperature=0, max_tokens=8)
    assert (bool(reply.reasoning), reply.text) == (True, "")


def test_a_call_and_a_schema_after_reasoning(model):
    reply = model.chat(ROME, tools=[get_weather], reasoning=24, **GREEDY)
    # It is a near tie whether the model adds the country.
    assert [call.arguments["city"].removesuffix(", Italy") for call in reply.tool_calls] == ["Rome"]
    reply = model.chat(f"{SQUARE} Answer in JSON.", schema=Product, reasoning=24, **GREEDY)
    assert (bool(reply.reasoning), reply.parsed) == (True, Product(result=144))


@pytest.mark.parametrize("reasoning", [False, 16])
def test_cached_is_cold(model, reasoning):
    options = {"reasoning": reasoning, "temperature": 0, "max_tokens": 40, "system": "Be brief."}
    question = "Name the three primary colours of light."
    cold = model.chat(question, cache=False, **options)
    _, cached = (model.chat(question, **options) for _ in range(2))
    assert (cold.usage.cached_tokens, cached.usage.cached_tokens > 40) == (0, True)
    assert (cached.reasoning, cached.text) == (cold.reasoning, cold.text)


def test_a_special_tokens_spelling_is_copied_as_it_was_written(model):
    def write_file(content: str) -> None:
        """Writes text to the file."""

    question = "Write exactly this line to the file: a<|im_end|>b"
    reply = model.chat(question, tools=[write_file], reasoning=False, **GREEDY)
    assert "a<|im_end|>b" in reply.tool_calls[0].arguments["content"]
