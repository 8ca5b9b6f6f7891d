"""A day's work with no glue: tools from two places, a PDF, and an agent of pydantic-ai's."""

import asyncio
import itertools

import pydantic
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import corral
from tests.real.tools import MODEL, get_weather, is_answer
from tests.support import pdfs
from tests.support.helpers import succeeding
from tests.support.mcp_servers import config_file

TWO_TOOLS = "What is the weather in Oslo, and how many people live there? Use the tools."


class City(pydantic.BaseModel):
    degrees_celsius: int
    inhabitants: int


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    with corral.mcp_tools(config_file(tmp_path_factory.mktemp("mcp"))) as served:
        yield [get_weather, *(tool for tool in served if tool.name == "get_population")]


def test_a_question_that_takes_a_function_and_an_mcp_tool(model, tools):
    chunks = list(model.stream_act(TWO_TOOLS, tools=tools, reasoning=False, temperature=0))
    called = {chunk.tool_result.call.name for chunk in chunks if chunk.tool_result}
    assert called == {"get_weather", "get_population"}
    answer = chunks[-1].messages[-1]["content"]
    assert (is_answer(answer, "412,377"), is_answer(answer, "4 degrees")) == (True, True), answer
    usages = [chunk.usage for chunk in chunks if chunk.usage]
    assert all(b.cached_tokens >= a.total_tokens - 2 for a, b in itertools.pairwise(usages)), usages


@pytest.mark.parametrize("reasoning", [False, True])
def test_a_typed_answer_from_the_results(model, tools, reasoning):
    reply = model.act(TWO_TOOLS, tools=tools, schema=City, reasoning=reasoning, temperature=0)
    assert reply.parsed == City(degrees_celsius=4, inhabitants=412377), reply.messages
    assert reply.usage.prompt_tokens - reply.usage.cached_tokens < 10, reply.usage


def test_run_answers_from_a_pdf(home, tmp_path):
    pages = ("Invoice 2291\nFrom: Northwind Paper", "Total due: 1,847 euros\nPay by 9 March")
    (tmp_path / "invoice.pdf").write_bytes(pdfs.pdf(*pages))
    question = "What is the total in ./invoice.pdf?"
    done = succeeding("run", MODEL, question, "--think=off", "--temperature", 0, cwd=tmp_path)
    assert is_answer(done.stdout, "1,847")


def test_a_pydantic_ai_agent_returns_a_typed_result(model):
    class Weather(pydantic.BaseModel):
        city: str
        degrees_celsius: int

    provider = OpenAIProvider(openai_client=corral.async_openai_client())
    agent = Agent(
        OpenAIChatModel(MODEL, provider=provider),
        output_type=Weather,
        tools=[get_weather],
        model_settings={"temperature": 0, "openai_reasoning_effort": "none"},
    )
    result = asyncio.run(agent.run("What is the weather in Rome?"))
    assert result.output == Weather(city="Rome", degrees_celsius=31), result.all_messages()
