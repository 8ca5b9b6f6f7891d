"""Many prompts at once, a stream's parsed value, and a model's facts."""

import asyncio
from typing import Literal

import pydantic
import pytest

import corral
from corral.core.util.progress import silent
from corral.library.batches import answer_each, chat_requests
from tests.support.helpers import ENDLESS, SMOL, loaded_of, wait_until
from tests.support.tiny import tiny_model

TOO_LONG = "word " * 9000
MIXED = ["Hi", TOO_LONG, [{"role": "king", "content": "Hi"}], "Hello"]
SHORT = {"temperature": 0, "max_tokens": 2, "progress": False}


class Answer(pydantic.BaseModel):
    city: Literal["Paris"]


class Refused(Answer):
    @pydantic.model_validator(mode="after")
    def never(self):
        raise ValueError("no city will do")


def test_a_bad_prompt_is_named_and_loses_no_other(smol):
    with pytest.raises(corral.PromptTooLong, match=r"^prompts\[1\]: ") as caught:
        smol.chat_many(MIXED, **SHORT)
    error = caught.value
    assert (error.index, error.limit) == (1, 8192)
    kinds = [corral.Reply, corral.PromptTooLong, corral.InvalidRequest, corral.Reply]
    assert [type(each) for each in error.replies] == kinds


def test_errors_as_values(smol):
    first, _, malformed, last = smol.chat_many(MIXED, return_exceptions=True, **SHORT)
    assert [reply.usage.completion_tokens for reply in (first, last)] == [2, 2]
    assert (malformed.index, malformed.parameter) == (2, "messages[0].role")
    assert smol.chat_many([]) == []


@pytest.mark.parametrize("option", [{"temperature": -1}, {"n": 0}])
def test_a_bad_option_is_no_prompts_fault(smol, option):
    with pytest.raises(corral.InvalidRequest) as caught:
        smol.chat_many(["Hi"], return_exceptions=True, **option)
    assert caught.value.index is None


def test_outcomes_come_as_they_finish_and_leaving_stops_the_rest(smol):
    outcomes = smol.chat_as_completed(["Hi", "", "Hello"], progress=False, **ENDLESS)
    index, error = next(outcomes)
    assert (index, "empty" in str(error)) == (1, True)
    outcomes.close()
    wait_until(lambda: not loaded_of(smol).leases, 20)


def test_the_same_for_code_that_awaits(smol):
    async def main():
        model = smol._async
        outcomes = {at: each async for at, each in model.chat_as_completed(MIXED[2:], **SHORT)}
        return outcomes, [chunk async for chunk in model.stream("Where?", schema=Answer)]

    outcomes, chunks = asyncio.run(main())
    assert (outcomes[0].index, outcomes[1].finish_reason) == (0, "length")
    assert chunks[-1].parsed == Answer(city="Paris")


def test_a_model_that_keeps_failing_is_not_tried_for_every_prompt():
    shared, tries, outcomes = corral.EngineError("It crashed.", "its log"), [], []

    async def answer(request):
        tries.append(request)
        raise shared

    asyncio.run(answer_each(chat_requests(["Hi"] * 50, {}), answer, 2, outcomes.append, silent))
    assert len(tries) == 3
    assert [error.index for _, error in outcomes] == list(range(50))
    assert (outcomes[0][1].log, "not tried" in str(outcomes[-1][1])) == ("its log", True)


def test_the_last_chunk_of_each_whole_reply_is_parsed(smol):
    chunks = list(smol.stream("Where?", schema=Answer, n=2))
    parsed = [(each.index, each.finish_reason, each.parsed) for each in chunks if each.parsed]
    assert parsed == [(index, "stop", Answer(city="Paris")) for index in (0, 1)]
    *_, cut = smol.stream_complete("{", schema=Answer, max_tokens=1)
    assert (cut.finish_reason, cut.parsed) == ("length", None)
    with pytest.raises(corral.InvalidReply, match="no city will do"):
        list(smol.stream("Where?", schema=Refused))


def test_a_models_facts(smol, thinker, tmp_path):
    info = smol.info
    assert (info.name, info.abilities, info.device) == (SMOL, ("generate", "chat"), "CPU")
    assert (info.context, info.trained_context, info.dimensions) == (8192, 8192, None)
    assert ("reason" in thinker.info.abilities, thinker.info.slots) == (True, 2)
    with corral.load(tiny_model(tmp_path, "llama", layers=1), ctx=256) as model:
        pass
    assert model.info.context == 256
