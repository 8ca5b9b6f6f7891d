import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.server.samples import FUNCTION, TOO_LONG, WEATHER, Place, events
from tests.support.helpers import FRANCE, SMOL

ASK = {"model": SMOL, "input": FRANCE, "temperature": 0, "max_output_tokens": 30}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def streamed(http, **ask):
    found = events(http.post("/v1/responses", json=ASK | ask | {"stream": True}))
    for event in found:
        EVENT.validate_python(event)
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def test_the_events_come_in_order_and_fit_the_sdks_types(http):
    found = streamed(http, max_output_tokens=3)
    assert " ".join(dict.fromkeys(e["type"].removeprefix("response.") for e in found)) == (
        "created in_progress output_item.added content_part.added output_text.delta "
        "output_text.done content_part.done output_item.done incomplete"
    )


def test_the_stream_helper_parses_structured_output(gpt):
    with gpt.responses.stream(**ASK, text_format=Place) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert response.output_parsed == Place.model_validate_json(text)


def test_a_response_continues_a_stored_one(gpt):
    brief = ASK | {"max_output_tokens": 7}
    first = gpt.responses.create(**brief)
    assert "Paris" in gpt.responses.retrieve(first.id).output_text
    second = gpt.responses.create(**brief | {"input": "And Italy?"}, previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert len(gpt.responses.input_items.list(second.id).data) == 3
    gpt.responses.delete(first.id)
    for gone in (first.id, gpt.responses.create(**brief, store=False).id):
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            gpt.responses.create(**brief, previous_response_id=gone)


def test_an_agents_request(gpt, http):
    """A namespace, a hosted tool, and a developer's message in mid-conversation."""
    group = {"type": "namespace", "name": "sky", "description": ""}
    ask = {
        "tools": [group | {"tools": [{"type": "function", **FUNCTION}]}, {"type": "web_search"}],
        "input": [*WEATHER, {"role": "developer", "content": "Be brief."}],
        "model": "thinker",
        "reasoning": {"effort": "none", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
    }
    found = streamed(http, **ask, tool_choice="required", parallel_tool_calls=False)
    (call,) = found[-1]["response"]["output"]
    assert (call["name"], call["namespace"], found[-2]["item"]) == ("weather", "sky", call)
    assert Place(**json.loads(call["arguments"]))
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sunny"}
    ask |= {"input": [*ask["input"], call, result], "max_output_tokens": 2}
    raw = gpt.responses.with_raw_response.create(**ASK | ask)
    assert raw.headers["x-corral-tools-left-out"] == "web_search"
    assert raw.parse().usage.input_tokens > found[-1]["response"]["usage"]["input_tokens"]


def test_a_custom_tool_takes_text_under_its_pattern(http):
    pattern = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{2}"}
    tool = {"type": "custom", "name": "dial", "format": pattern}
    found = streamed(http, tools=[tool], tool_choice={"type": "custom", "name": "dial"})
    (call,) = found[-1]["response"]["output"]
    assert (call["type"], call["input"].isdigit()) == ("custom_tool_call", True)


@pytest.mark.parametrize(
    ("definition", "status"), [("start: /(.|\\n)*/", 200), ('start: "§"', 422)]
)
def test_a_lark_grammar_is_checked(http, definition, status):
    tool = {"type": "custom", "name": "say"}
    tool["format"] = {"type": "grammar", "syntax": "lark", "definition": definition}
    ask = {"input": 'Say "hi".', "tools": [tool], "tool_choice": {"type": "custom", "name": "say"}}
    answer = http.post("/v1/responses", json=ASK | ask | {"max_output_tokens": 80})
    assert answer.status_code == status


def test_reasoning_is_an_item_of_its_own(http):
    response = streamed(http, model="thinker", max_output_tokens=4)[-1]["response"]
    assert response["output"][0]["type"] == "reasoning"
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == 4


def test_an_overflow_fails_unless_truncation_is_asked_for(gpt, http):
    ask = ASK | {"input": [*TOO_LONG, {"role": "assistant", "content": "Yes."}, *WEATHER]}
    with pytest.raises(openai.BadRequestError, match="too long") as caught:
        gpt.responses.create(**ask, stream=True)
    assert caught.value.code == "context_length_exceeded"
    codex = http.post("/v1/responses", json=ask | {"stream": True}, headers={"originator": "codex"})
    assert events(codex)[-1]["response"]["error"]["code"] == "context_length_exceeded"
    kept = gpt.responses.input_tokens.count(model=SMOL, input=WEATHER).input_tokens
    trimmed = gpt.responses.create(**ask | {"max_output_tokens": 1}, truncation="auto")
    assert trimmed.usage.input_tokens == kept
