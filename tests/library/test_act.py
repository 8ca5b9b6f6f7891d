import asyncio
import json
import threading
from functools import partial
from typing import Literal

import pydantic
import pytest

import corral
from corral.core.types.events import Chunk, Timings, ToolCallDelta, Usage
from corral.library.tools.loop import ToolLoop
from tests.support.helpers import SMOL, rendered

ASK = "What is the weather in Paris?"
BRIEF = {"temperature": 0, "max_tokens": 60}


def weather(city: Literal["Paris"]) -> dict:
    """The weather in a city."""
    return {"sky": "sunny", "thread": threading.current_thread().name}


async def forecast(city: Literal["Paris"]) -> str:
    """Tomorrow's weather."""
    await asyncio.sleep(0)
    return f"Rain, on {threading.current_thread().name}"


def broken(city: Literal["Paris"]):
    raise KeyError(city)


def once(tool, **options):
    """The small model calls a tool only if it must."""
    return {"tools": [tool], "tool_choice": tool, **BRIEF, **options}


def result_of(reply):
    return next(message["content"] for message in reply.messages if message["role"] == "tool")


class Sky(pydantic.BaseModel):
    sky: Literal["sunny", "rainy"]


@pytest.mark.parametrize("name", ["smol", "thinker"])
def test_the_conversation_comes_back_whole_and_each_step_is_cached(request, name):
    model, options = request.getfixturevalue(name), once(weather, system="Be brief.")
    chunks = list(model.stream_act(ASK, reasoning=False, **options))
    first, *_, last = (chunk for chunk in chunks if chunk.finish_reason)
    roles = [message["role"] for message in last.messages]
    assert (roles[:4], roles[-1]) == (["system", "user", "assistant", "tool"], "assistant")
    (result, *_) = (chunk.tool_result for chunk in chunks if chunk.tool_result)
    assert json.loads(result.text) == {"sky": "sunny", "thread": "MainThread"}
    assert last.messages[3]["tool_call_id"] == result.call.id
    assert last.usage.cached_tokens >= first.usage.prompt_tokens - 8
    more = [*json.loads(json.dumps(last.messages)), {"role": "user", "content": "Thanks"}]
    assert rendered(model, more).text.count("Be brief.") == 1


def test_a_typed_answer_is_written_after_the_result(smol):
    reply = smol.act(ASK, schema=Sky, **once(weather))
    assert isinstance(reply.parsed, Sky)
    assert [message["role"] for message in reply.messages[-2:]] == ["tool", "assistant"]
    assert reply.usage.cached_tokens >= reply.usage.prompt_tokens - 8
    chunks = list(smol.stream_act(ASK, schema=Sky, **once(weather)))
    assert Sky.model_validate_json("".join(chunk.text for chunk in chunks)) == chunks[-1].parsed


def test_a_remark_before_a_call_is_not_taken_for_the_typed_answer(smol):
    loop = ToolLoop(ASK, {"tools": [weather], "schema": Sky}, smol.info)
    requests, ending = loop.requests(), {"usage": Usage(1), "timings": Timings(0, 0, 0, 0)}

    def written(*chunks):
        request = next(requests)
        return request, "".join(shown.text for chunk in chunks for shown in loop.read(chunk))

    call = Chunk(tool_call=ToolCallDelta(0, '{"city": "Paris"}', "id", "weather"))
    free, shown = written(Chunk("Let me look."), call, Chunk(finish_reason="tool_calls", **ending))
    assert (free.constraint, shown, len(loop.calls)) == (None, "Let me look.", 1)
    loop.record(loop.calls[0], "Sunny")
    draft, shown = written(Chunk("Sunny!", "Hm."), Chunk(finish_reason="stop", **ending))
    assert (draft.constraint, shown) == (None, "")
    bound, shown = written(Chunk("{}"), Chunk(finish_reason="stop", **ending))
    assert (bool(bound.constraint), bound.prompt.tools) == (True, draft.prompt.tools)
    assert bound.prompt.messages[-1].reasoning == loop.reply.reasoning == "Hm."
    assert [m["content"] for m in loop.messages] == [ASK, "Let me look.", "Sunny", "{}"]


def test_async_tools_run_from_blocking_code_also_inside_a_loop(smol):
    async def notebook():
        return smol.act(ASK, **once(forecast))

    assert result_of(asyncio.run(notebook())) == "Rain, on corral-tools"


def test_the_async_form_keeps_plain_functions_off_its_loop(smol):
    async def approve(call):
        return call.arguments == {"city": "Paris"}

    async def main():
        async with corral.aload(SMOL) as model:
            plain = await model.act(ASK, approve=approve, **once(weather))
            return plain, [chunk async for chunk in model.stream_act(ASK, **once(forecast))]

    plain, chunks = asyncio.run(main())
    assert json.loads(result_of(plain))["thread"] != "MainThread"
    assert result_of(chunks[-1]) == "Rain, on MainThread"


def test_a_tool_may_use_the_model_and_be_any_callable(smol):
    class Asker:
        def __call__(self, city: Literal["Paris"]):
            return smol.chat("Hi", choices=[city]).text

    assert result_of(smol.act(ASK, **once(Asker()))) == "Paris"


def test_what_a_partial_binds_is_hidden_from_the_model(smol):
    def look_up(city: Literal["Paris"], key: str):
        return key

    options = once(partial(look_up, key="secret"))
    assert "secret" not in rendered(smol, ASK, **options).text
    assert result_of(smol.act(ASK, **options)) == "secret"


def test_an_exception_is_the_result(smol):
    assert result_of(smol.act(ASK, **once(broken))) == "The tool failed. KeyError: 'Paris'"


@pytest.mark.parametrize(("verdict", "ending"), [(False, "run."), (None, "run."), ("No!", "No!")])
def test_a_refused_call_does_not_run(smol, verdict, ending):
    result = result_of(smol.act(ASK, approve=lambda _: verdict, **once(broken)))
    assert result.startswith("The user did not allow")
    assert result.endswith(ending)


def test_leaving_the_stream_runs_no_call(smol):
    asked = []
    for chunk in smol.stream_act(ASK, approve=asked.append, **once(weather)):
        if chunk.finish_reason:
            break
    smol.chat("Hi", max_tokens=1)
    assert asked == []


def test_the_limit_on_steps_is_an_error_that_loses_nothing(smol):
    with pytest.raises(corral.TooManySteps, match="after 1 steps") as caught:
        smol.act(ASK, max_steps=1, **once(weather))
    assert [message["role"] for message in caught.value.messages] == ["user", "assistant", "tool"]


def test_a_cut_call_is_not_run(smol):
    reply = smol.act(ASK, **once(broken, max_tokens=2))
    assert (reply.finish_reason, len(reply.messages)) == ("length", 2)
    assert "tool_calls" not in reply.messages[-1]


def test_through_a_server(server):
    with corral.load(SMOL, server=server.url) as model:
        assert isinstance(model.act(ASK, schema=Sky, **once(weather)).parsed, Sky)


@pytest.mark.parametrize(
    "options", [{"tools": [{"name": "a"}]}, {"n": 2}, {"max_steps": 0}, {"max_step": 3}]
)
def test_bad_options_are_named(smol, options):
    with pytest.raises(corral.InvalidRequest) as caught:
        smol.stream_act(ASK, **options)
    assert caught.value.parameter in options
