"""The official clients, each through a loop, parallel calls, a budget and a schema."""

import json

from tests.real.tools import (
    BOTH,
    MODEL,
    OSLO,
    ROME,
    SQUARE,
    WEATHER,
    Product,
    get_weather,
    is_answer,
)

STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]
TURNS = ((ROME, ["Rome"], "31"), (OSLO, ["Oslo"], "4"))
PARALLEL = ((BOTH, ["Rome", "Oslo"], "31"),)
BRIEFLY = [{"role": "user", "content": f"{SQUARE} Answer in one sentence."}]
IN_JSON = [{"role": "user", "content": f"{SQUARE} Answer in JSON."}]


def test_openai_chat(gpt):
    ask = {"model": MODEL, "temperature": 0, "tools": STRICT, "reasoning_effort": "none"}
    for turns in (TURNS, PARALLEL):
        messages = []
        for question, cities, degrees in turns:
            messages.append({"role": "user", "content": question})
            with gpt.chat.completions.stream(messages=messages, **ask) as stream:
                message = stream.get_final_completion().choices[0].message
            given = [json.loads(call.function.arguments) for call in message.tool_calls]
            assert [each["city"] for each in given] == cities
            messages.append(message)
            for call, arguments in zip(message.tool_calls, given, strict=True):
                result = get_weather(**arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            messages.append(
                gpt.chat.completions.create(messages=messages, **ask).choices[0].message
            )
            assert is_answer(messages[-1].content, degrees)


def test_openai_responses(gpt):
    ask = {"model": MODEL, "temperature": 0, "reasoning": {"effort": "none"}}
    ask["tools"], earlier = [{"type": "function", **WEATHER}], None
    for question, cities, degrees in TURNS:
        calling = gpt.responses.create(input=question, previous_response_id=earlier, **ask)
        (call,) = calling.output
        assert [json.loads(call.arguments)["city"]] == cities
        result = {"type": "function_call_output", "call_id": call.call_id}
        result["output"] = get_weather(*cities)
        answer = gpt.responses.create(input=[result], previous_response_id=calling.id, **ask)
        assert is_answer(answer.output_text, degrees)
        earlier = answer.id


def test_openai_schema_after_an_effort(gpt):
    ask = {"model": MODEL, "temperature": 0, "reasoning_effort": "minimal"}
    found = gpt.chat.completions.parse(messages=IN_JSON, response_format=Product, **ask)
    message = found.choices[0].message
    assert (bool(message.reasoning), message.parsed) == (True, Product(result=144))


def test_anthropic(claude):
    ask = {"model": MODEL, "max_tokens": 120, "extra_body": {"temperature": 0}}
    tool = {key.replace("parameters", "input_schema"): value for key, value in WEATHER.items()}
    for turns in (TURNS, PARALLEL):
        messages = []
        for question, cities, degrees in turns:
            messages.append({"role": "user", "content": question})
            with claude.messages.stream(messages=messages, tools=[tool], **ask) as stream:
                uses = stream.get_final_message().content
            assert [use.input["city"] for use in uses] == cities
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
                for use in uses
            ]
            messages += [
                {"role": "assistant", "content": uses},
                {"role": "user", "content": results},
            ]
            (answer,) = claude.messages.create(messages=messages, tools=[tool], **ask).content
            assert is_answer(answer.text, degrees)
            messages.append({"role": "assistant", "content": [answer]})


def test_anthropic_budget_and_schema(claude):
    ask = {"model": MODEL, "max_tokens": 120, "extra_body": {"temperature": 0}}
    ask["thinking"] = {"type": "enabled", "budget_tokens": 16}
    thought, answer = claude.messages.create(messages=BRIEFLY, **ask).content
    assert (bool(thought.thinking), is_answer(answer.text, "144")) == (True, True)
    typed = claude.messages.parse(messages=IN_JSON, output_format=Product, **ask)
    assert typed.parsed_output == Product(result=144)


def test_ollama(llama):
    ask = {"tools": [get_weather], "think": False, "options": {"temperature": 0}}
    for turns in (TURNS, PARALLEL):
        messages = []
        for question, cities, degrees in turns:
            messages.append({"role": "user", "content": question})
            messages.append(llama.chat(MODEL, messages, **ask).message)
            calls = [call.function for call in messages[-1].tool_calls]
            assert [call.arguments["city"] for call in calls] == cities
            for call in calls:
                result = get_weather(**call.arguments)
                messages.append({"role": "tool", "tool_name": call.name, "content": result})
            messages.append(llama.chat(MODEL, messages, **ask).message)
            assert is_answer(messages[-1].content, degrees)


def test_ollama_schema_after_an_effort(llama):
    ask = {"think": "low", "format": Product.model_json_schema(), "options": {"temperature": 0}}
    message = llama.chat(MODEL, IN_JSON, **ask).message
    assert (bool(message.thinking), json.loads(message.content)) == (True, {"result": 144})
