"""OpenAI's clients with no server, and the frameworks on them."""

import asyncio
from typing import Literal

import openai
import psutil
import pydantic
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import corral
from tests.support.helpers import FRANCE, MINILM, SMOL, wait_until, workers

ASKING = {"model": SMOL, "messages": [{"role": "user", "content": FRANCE}], "temperature": 0}
ENDLESS = ASKING | {"extra_body": {"ignore_eos": True}, "max_tokens": 8000}


class Capital(pydantic.BaseModel):
    city: Literal["Paris"]


def busy_slots(model):
    return sum(each.worker.busy_slots for each in model._async._handle.runtime.status().models)


def test_it_answers_with_no_port_and_shares_the_librarys_worker(smol, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:9")
    before = set(workers())
    with corral.openai_client() as client:
        assert "Paris" in client.chat.completions.create(**ASKING).choices[0].message.content
        first = client.responses.create(model=SMOL, input=FRANCE, max_output_tokens=4)
        assert client.responses.retrieve(first.id).output_text == first.output_text
        assert SMOL in [model.id for model in client.models.list()]
        with pytest.raises(openai.NotFoundError, match="corral pull"):
            client.chat.completions.create(**ASKING | {"model": "absent"})
        own = psutil.Process().net_connections()
        assert not [each for each in own if each.status == psutil.CONN_LISTEN]
    assert set(workers()) == before


def test_leaving_a_stream_or_timing_out_stops_the_work(smol):
    client = corral.openai_client(SMOL)
    with client.chat.completions.create(stream=True, **ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert busy_slots(smol)
    wait_until(lambda: not busy_slots(smol), 10)
    with pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(timeout=0.5, **ENDLESS)
    wait_until(lambda: not busy_slots(smol), 10)
    client.close()


@pytest.mark.parametrize("stream", [False, True])
def test_cancelling_a_task_stops_the_work(smol, stream):
    async def ask(client):
        async for _ in await client.chat.completions.create(stream=stream, **ENDLESS):
            pass

    async def main():
        async with corral.async_openai_client() as client:
            task = asyncio.create_task(ask(client))
            await asyncio.to_thread(wait_until, lambda: busy_slots(smol))
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not busy_slots(smol), 10)

    asyncio.run(main())


def test_pydantic_ai(smol):
    provider = OpenAIProvider(openai_client=corral.async_openai_client())
    model, settings = OpenAIChatModel(SMOL, provider=provider), {"temperature": 0}

    async def main():
        for output in (Capital, NativeOutput(Capital)):
            agent = Agent(model, output_type=output, model_settings=settings)
            assert (await agent.run(FRANCE)).output == Capital(city="Paris")
        async with Agent(model, model_settings=settings).run_stream(FRANCE) as run:
            return [text async for text in run.stream_text(delta=True, debounce_by=None)]

    pieces = asyncio.run(main())
    assert (len(pieces) > 3, "Paris" in "".join(pieces)) == (True, True)


def test_langchain(smol):
    blocking, awaiting = corral.openai_client(MINILM), corral.async_openai_client()
    chat = ChatOpenAI(
        model=SMOL,
        temperature=0,
        client=blocking.chat.completions,
        root_client=blocking,
        async_client=awaiting.chat.completions,
        root_async_client=awaiting,
    )
    assert "Paris" in chat.invoke(FRANCE).text
    assert "Paris" in "".join(chunk.text for chunk in chat.stream(FRANCE))
    assert "Paris" in asyncio.run(chat.ainvoke(FRANCE)).text
    assert chat.with_structured_output(Capital).invoke(FRANCE) == Capital(city="Paris")
    embeddings = OpenAIEmbeddings(
        model=MINILM,
        client=blocking.embeddings,
        async_client=awaiting.embeddings,
        check_embedding_ctx_length=False,
    )
    with corral.load(MINILM) as own:
        expected = pytest.approx(own.embed("A cat.").tolist(), abs=1e-5)
    assert embeddings.embed_documents(["A cat."])[0] == expected
    assert asyncio.run(embeddings.aembed_query("A cat.")) == expected
    blocking.close()
