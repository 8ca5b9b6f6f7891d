import anthropic
import pytest

from tests.server.samples import PLACE, QUESTION, STRICT, TOO_LONG, WEATHER, Place
from tests.support.helpers import SMOL

ASK = {"model": SMOL, "messages": QUESTION, "max_tokens": 7, "extra_body": {"temperature": 0}}
TOOL = {"name": "weather", "description": "The weather in a city.", "input_schema": PLACE}
BASH = {"type": "bash_20250124", "name": "bash"}


def streamed(claude, **ask):
    with claude.messages.stream(**ASK | ask) as stream:
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_plain_and_streamed(claude):
    plain, again = claude.messages.create(**ASK), streamed(claude)
    plain.model_validate(plain.model_dump())
    assert "Paris" in plain.content[0].text == again.content[0].text
    assert (again.stop_reason, again.usage.output_tokens) == ("max_tokens", 7)
    counted = claude.messages.count_tokens(model=SMOL, messages=QUESTION)
    assert counted.input_tokens == prompt_tokens(plain) == prompt_tokens(again)


def test_a_stop_sequence(claude):
    message = streamed(claude, stop_sequences=[" France"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " France")


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_used_and_its_result_is_taken(claude, stream):
    ask = {"messages": WEATHER, "tools": [TOOL], "max_tokens": 30}
    forced = ask | {"tool_choice": {"type": "tool", "name": "weather"}}
    message = streamed(claude, **forced) if stream else claude.messages.create(**ASK | forced)
    (use,) = message.content
    assert (message.stop_reason, use.name) == ("tool_use", "weather")
    assert Place(**use.input)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    after = claude.messages.create(**ASK | {"messages": WEATHER + turns, "tools": [TOOL]})
    assert prompt_tokens(after) > prompt_tokens(message)


def test_thinking_is_off_until_asked_for(claude):
    ask = {"model": "thinker", "max_tokens": 14}
    thought = streamed(claude, **ask, thinking={"type": "enabled", "budget_tokens": 3})
    assert [block.type for block in thought.content] == ["thinking", "text"]
    assert [block.type for block in streamed(claude, **ask).content] == ["text"]
    switch = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": True}}
    assert streamed(claude, **ask, extra_body=switch).content[0].type == "thinking"


def test_structured_output(claude):
    message = claude.messages.parse(**ASK | {"max_tokens": 30}, output_format=Place)
    assert message.parsed_output.city in ("Paris", "Rome")


def test_a_coding_agents_stamp_does_not_defeat_the_cache(claude):
    def ask(stamp):
        header = f"x-anthropic-billing-header: cc_version=2.1.{stamp}; cch={stamp};"
        rules = {"type": "text", "text": "Be kind. " * 20, "cache_control": {"type": "ephemeral"}}
        return claude.messages.create(
            **ASK | {"model": "thinker", "messages": [*QUESTION, late, *WEATHER]},
            system=[{"type": "text", "text": header}, rules],
            metadata={"user_id": stamp},
        )

    late = {"role": "system", "content": "The date has changed."}
    first, second = ask("fa690"), ask("0b1c2")
    assert second.usage.cache_read_input_tokens == prompt_tokens(first) - 1


def test_a_coding_agents_tool_schemas_are_taken(claude):
    properties = {
        "url": {"type": "string", "format": "uri"},
        "timeout": {"type": "number", "exclusiveMinimum": 0, "maximum": 600000},
        "offset": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "-A": {"type": "boolean", "default": False},
        "answers": {"propertyNames": {"type": "string"}, "additionalProperties": {}},
        "todos": {"type": "array", "minItems": 1, "items": {"type": "string", "minLength": 1}},
    }
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema"
    tools = [{"name": "mcp__site__Fetch", "input_schema": schema}]
    assert (
        claude.messages.count_tokens(model=SMOL, messages=QUESTION, tools=tools).input_tokens > 99
    )


def test_models(claude):
    assert claude.models.list().data[0].display_name == SMOL


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"model": "nothing"}, "not_found_error", "nothing"),
        ({"messages": TOO_LONG}, "invalid_request_error", "prompt is too long: 9031 tokens > 8191"),
        ({"tools": [BASH], "extra_headers": STRICT}, "invalid_request_error", "bash_2025"),
        ({"stop_sequences": [7]}, "invalid_request_error", "stop_sequences"),
    ],
)
def test_a_mistake(claude, stream, change, kind, cause):
    with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
        claude.messages.create(**ASK | change, stream=stream)
    assert caught.value.body["error"]["type"] == kind
