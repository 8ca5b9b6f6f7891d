import asyncio
import enum
import json
from typing import Annotated, Literal

import pydantic
import pytest

import corral
from tests.support.helpers import rendered

GREEDY = {"temperature": 0, "max_tokens": 120}
ASK = "What is the weather in Paris?"


class Unit(enum.Enum):
    CELSIUS = "celsius"
    FAHRENHEIT = "fahrenheit"


def weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


def convert(unit: Unit, degrees: Annotated[int, pydantic.Field(ge=0, le=99, multiple_of=7)]):
    """Convert a temperature."""
    return {"unit": unit, "degrees": degrees}


def begun(text):
    return [{"role": "user", "content": ASK}, {"role": "assistant", "content": text}]


@pytest.fixture(params=["smol", "thinker"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("tool", [weather, convert])
def test_a_greeting_with_a_named_tool_forced(model, tool):
    options = {"tools": [weather, convert], "tool_choice": tool, "reasoning": False}
    reply = model.chat("Hello!", **options, **GREEDY)
    (call,) = reply.tool_calls
    assert (call.name, reply.finish_reason, reply.text) == (tool.__name__, "tool_calls", "")
    assert call.invoke(tool)


def test_a_forced_call_is_not_begun_for_a_prompt_that_is_too_long(smol):
    chunks = smol.stream("word " * 9000, tools=[weather], tool_choice="weather")
    with pytest.raises(corral.PromptTooLong):
        next(chunks)


def test_required_calls_some_tool_with_typed_arguments(model):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": False}
    (call,) = model.chat(ASK, tools=[convert, weather], **options, **GREEDY).tool_calls
    assert call.invoke({"weather": weather, "convert": convert}[call.name])


def test_none_hides_the_tools(model):
    options = {"reasoning": False, "temperature": 0, "max_tokens": 12}
    reply = model.chat(ASK, tools=[weather], tool_choice="none", **options)
    assert not reply.tool_calls
    assert reply.text == model.chat(ASK, **options).text


def test_auto_may_just_answer(model):
    reply = model.chat(begun("It is"), tools=[weather], temperature=0, max_tokens=4)
    assert reply.text.startswith(" ")
    assert not reply.tool_calls


def test_auto_calls_when_the_model_chooses_to(model):
    example = [
        {"role": "user", "content": "What is the weather in Rome?"},
        {"role": "assistant", "tool_calls": [corral.ToolCall("a", "weather", '{"city": "Rome"}')]},
        {"role": "user", "content": ASK},
    ]
    reply = model.chat(
        example, tools=[weather], parallel_tool_calls=False, reasoning=False, **GREEDY
    )
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert reply.tool_calls[0].arguments == {"city": "Paris"}


def test_garbled_markup_is_an_error_unless_the_call_is_forced(thinker):
    options = {"tools": [weather], "parallel_tool_calls": False, "reasoning": False}
    with pytest.raises(corral.InvalidReply, match="its own format"):
        thinker.chat(begun("<tool_call>\n"), **options, **GREEDY)
    forced = thinker.chat(begun("<tool_call>\n"), **options, tool_choice="required", **GREEDY)
    assert [call.name for call in forced.tool_calls] == ["weather"]


def test_two_forced_calls_in_one_stream(smol):
    calls = [
        corral.ToolCall(city, "weather", f'{{"city": "{city}"}}') for city in ("Rome", "Paris")
    ]
    question = {"role": "user", "content": "The weather in Rome and in Paris?"}
    example = [question, {"role": "assistant", "tool_calls": calls}] * 2 + [question]
    options = {"tools": [weather], "tool_choice": "required", "reasoning": False}
    chunks = list(smol.stream(example, **options, **GREEDY))
    deltas = [chunk.tool_call for chunk in chunks if chunk.tool_call]
    firsts = [delta for delta in deltas if delta.name]
    assert [delta.index for delta in firsts] == [0, 1]
    assert len({delta.id for delta in firsts}) == 2
    for index, city in enumerate(("Rome", "Paris")):
        pieces = [delta.arguments for delta in deltas if delta.index == index and delta.arguments]
        assert len(pieces) > 1
        assert json.loads("".join(pieces)) == {"city": city}
    assert chunks[-1].finish_reason == "tool_calls"
    assert len(smol.chat(example, **options, parallel_tool_calls=False, **GREEDY).tool_calls) == 1


def test_a_result_is_fed_back(model):
    options = {"tools": [weather], "reasoning": False}
    first = model.chat(ASK, tool_choice="weather", **options, **GREEDY)
    (call,) = first.tool_calls
    messages = [{"role": "user", "content": ASK}, first.message, call.result(call.invoke(weather))]
    prompt = rendered(model, messages, **options).text
    assert '{"name": "weather", "arguments": {"city": "Paris"}}' in prompt
    assert "<tool_response>\nSunny in Paris\n</tool_response>" in prompt
    assert "The weather in a city." in prompt


def test_a_cut_call_ends_with_length_and_has_no_arguments(smol):
    reply = smol.chat(ASK, tools=[convert], tool_choice="convert", max_tokens=3)
    assert reply.finish_reason == "length"
    with pytest.raises(corral.InvalidRequest, match="max_tokens"):
        _ = reply.tool_calls[0].arguments


def test_a_tool_with_no_parameters(model):
    tool = {"type": "function", "function": {"name": "now"}}
    reply = model.chat("Time?", tools=[tool], tool_choice="now", reasoning=False, **GREEDY)
    assert reply.tool_calls[0].arguments == {}


def test_a_constraint_binds_the_answer_when_no_tool_is_called(model):
    options = {"tools": [weather], "choices": ["yes", "no"], "reasoning": False}
    no_call = {"logit_bias": {model.tokenize("<")[0]: -100}}
    assert model.chat("Say hi.", **options, **no_call, **GREEDY).text in ("yes", "no")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [weather], "tool_choice": "wether"}, "wether"),
        ({"tools": [weather, weather]}, "Two tools"),
        ({"tools": [{"type": "function"}]}, "name"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"name": 'a"b'}]}, "tool name"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, "object"),
        ({"tools": [weather], "logprobs": True}, "logprobs"),
    ],
)
def test_bad_tools_are_refused(smol, options, cause):
    with pytest.raises(corral.InvalidRequest, match=cause):
        smol.chat("Hi", **options)


@pytest.mark.parametrize("key", ["parameters", "input_schema", "inputSchema"])
def test_a_schema_is_found_in_each_apis_place_and_a_misspelt_key_is_refused(smol, key):
    schema = {"type": "object", "properties": {"city": {"const": "Rome"}}, "required": ["city"]}
    tool = {"name": "weather", key: schema, "annotations": {"readOnlyHint": True}}
    (call,) = smol.chat(ASK, tools=[tool], tool_choice="weather", **GREEDY).tool_calls
    assert call.arguments == {"city": "Rome"}
    with pytest.raises(corral.InvalidRequest, match=f"Did you mean {key}"):
        smol.chat(ASK, tools=[{"name": "weather", key[:-1]: schema}])


def test_an_async_tools_result_must_be_awaited():
    async def weather(city: str) -> str:
        return f"Sunny in {city}"

    call = corral.ToolCall("a", "weather", '{"city": "Rome"}')
    with pytest.raises(corral.InvalidRequest, match=r"await call\.invoke"):
        call.result(pending := call.invoke(weather))
    assert call.result(asyncio.run(pending))["content"] == "Sunny in Rome"
