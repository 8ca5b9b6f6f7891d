import json
import math

import numpy as np
import openai
import pytest

from tests.server.samples import FUNCTION, QUESTION, STRICT, TOO_LONG, WEATHER, Place
from tests.support.helpers import FRANCE, MARCO, MINILM, SMOL

ASK = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 7}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
CONTINUE = {"model": SMOL, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 3}


def test_chat(gpt):
    completion = gpt.chat.completions.create(**ASK, user="a", store=False, metadata={"a": "b"})
    completion.model_validate(completion.model_dump())
    assert "Paris" in completion.choices[0].message.content
    assert completion.choices[0].finish_reason == "length"
    assert (completion.model, completion.usage.total_tokens) == (SMOL, 44)


def test_a_stream_spells_the_same_and_ends_with_usage(gpt):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = gpt.chat.completions.create(**ASK, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    again = gpt.chat.completions.create(**ASK)
    assert text == again.choices[0].message.content
    assert (last.choices, last.usage.completion_tokens) == ([], 7)
    assert again.usage.prompt_tokens_details.cached_tokens == 36


def test_several_replies_with_logprobs(gpt):
    with gpt.chat.completions.stream(**ASK, n=2, logprobs=True, top_logprobs=2) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [choice.index for choice in choices] == [0, 1]
    for choice in choices:
        tokens = choice.logprobs.content
        assert "".join(token.token for token in tokens) == choice.message.content
        assert all(t.logprob == t.top_logprobs[0].logprob < 0 for t in tokens)


def test_structured_output(gpt):
    ask = ASK | {"max_completion_tokens": 30, "response_format": Place}
    assert gpt.chat.completions.parse(**ask).choices[0].message.parsed.city in ("Paris", "Rome")


def test_a_tool_is_called_in_pieces_and_its_result_is_taken(gpt):
    ask = ASK | {"messages": WEATHER, "tools": [{"type": "function", "function": FUNCTION}]}
    forced = {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    with gpt.chat.completions.stream(**ask | forced | {"max_completion_tokens": 30}) as stream:
        pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, len(pieces) > 2) == ("tool_calls", True)
    assert Place(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    ask["messages"] = [*WEATHER, choice.message, result]
    assert gpt.chat.completions.create(**ask).choices[0].message.content


def test_reasoning(gpt):
    def message(model, effort, **variables):
        ask = ASK | {"model": model, "reasoning_effort": effort}
        ask["extra_body"] = {"chat_template_kwargs": variables}
        return gpt.chat.completions.create(**ask).choices[0].message.model_dump()

    assert message("thinker", "low")["reasoning_content"]
    assert "reasoning_content" not in message("thinker", "none")
    assert "reasoning_content" not in message("thinker", "low", enable_thinking=False, other=[1])
    assert "Paris" in message(SMOL, "high")["content"]


def test_completions_of_several_prompts(gpt, http):
    ids = http.post("/tokenize", json={"content": CONTINUE["prompt"]}).json()["tokens"]
    by_text = gpt.completions.create(**CONTINUE | {"prompt": [CONTINUE["prompt"], "1, 2, 3,"]}, n=2)
    texts = [choice.text for choice in by_text.choices]
    assert texts[0] == texts[1] != texts[2] == texts[3]
    assert by_text.usage.completion_tokens == 12
    chunks = gpt.completions.create(**CONTINUE | {"prompt": ids}, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == CONTINUE["prompt"] + texts[0]


@pytest.mark.parametrize("written", [0, 2])
def test_echo_scores_the_prompt(gpt, written):
    ask = CONTINUE | {"max_tokens": written, "echo": True, "logprobs": 1}
    (choice,) = (completion := gpt.completions.create(**ask)).choices
    odds = choice.logprobs
    assert "".join(odds.tokens) == choice.text
    assert (len(odds.tokens), completion.usage.completion_tokens) == (5 + written, written)
    assert odds.token_logprobs[0] is None
    assert all(-math.inf < logprob < 0 for logprob in odds.token_logprobs[1:])
    assert all(map(choice.text.startswith, odds.tokens, odds.text_offset))


def test_embeddings_in_base64_equal_the_floats(gpt):
    ask = {"model": MINILM, "input": ["A cat", "A dog"]}
    packed, plain = (gpt.embeddings.create(**ask, **o) for o in ({}, {"encoding_format": "float"}))
    assert np.allclose([d.embedding for d in packed.data], [d.embedding for d in plain.data])
    assert packed.usage.prompt_tokens == 8
    (short,) = gpt.embeddings.create(model=MINILM, input="A cat", dimensions=16).data
    assert (len(short.embedding), round(math.hypot(*short.embedding), 4)) == (16, 1)


def test_rerank_in_both_shapes(http):
    texts = ["Cats purr.", "Paris is the capital of France.", "Rome is old."]
    ask = {"model": MARCO, "query": FRANCE, "top_n": 2}
    results = http.post("/v1/rerank", json=ask | {"documents": texts}).json()["results"]
    assert (results[0]["index"], len(results)) == (1, 2)
    bare = http.post("/rerank", json=ask | {"texts": texts}).json()
    assert [item["score"] for item in bare] == [item["relevance_score"] for item in results]


def test_models(gpt):
    assert gpt.models.list().data[0].id == gpt.models.retrieve(SMOL.lower()).id == SMOL


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"model": "nobody/nothing"}, 404, "corral pull"),
        ({"model": MINILM}, 400, "only embeds"),
        ({"temperature": -1}, 400, "temperature"),
        ({"max_completion_tokens": -2}, 400, "max_completion_tokens"),
        ({"extra_body": {"warp_factor": 9}, "extra_headers": STRICT}, 400, "warp_factor"),
        ({"extra_body": {"mirostat": 3}}, 400, "mirostat should be less than or equal to 2"),
        ({"modalities": ["audio"], "extra_headers": STRICT}, 400, "modalities .* except as"),
        ({"response_format": {"type": "json_schema"}}, 400, "needs a schema"),
        ({"messages": TOO_LONG}, 400, "9031 tokens"),
    ],
)
def test_a_mistake_is_a_4xx_with_its_cause(gpt, stream, change, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        gpt.chat.completions.create(**ASK | change, stream=stream)
    assert caught.value.status_code == status
