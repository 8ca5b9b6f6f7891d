import openai
import pytest

import corral
from tests.helpers import FRANCE, SMOL

ASK = {
    "model": SMOL,
    "messages": [{"role": "user", "content": FRANCE}],
    "temperature": 0,
    "max_completion_tokens": 8,
}


def test_chat(gpt):
    completion = gpt.chat.completions.create(**ASK)
    assert "Paris" in completion.choices[0].message.content
    assert completion.choices[0].finish_reason == "stop"
    assert (completion.model, completion.usage.total_tokens) == (SMOL, 45)


def test_a_stream_spells_the_same_and_ends_with_usage(gpt):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = gpt.chat.completions.create(**ASK, **options)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == gpt.chat.completions.create(**ASK).choices[0].message.content
    assert (last.choices, last.usage.completion_tokens) == ([], 8)


def test_models_and_health(gpt, http):
    assert SMOL in [model.id for model in gpt.models.list()]
    assert http.get("/health").json()["status"] == "ok"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"model": "nobody/nothing"}, 404, "corral pull"),
        ({"temperature": -1}, 400, "temperature"),
        ({"extra_body": {"warp_factor": 9}}, 400, "warp_factor"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, 400, "9031 tokens"),
    ],
)
def test_a_mistake_is_a_4xx_with_its_cause(gpt, stream, change, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        gpt.chat.completions.create(**ASK | change, stream=stream)
    assert caught.value.status_code == status


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"messages": "\xff"}', b"[" * 50_000])
def test_a_body_that_is_no_json_object_is_a_400(http, content):
    response = http.post("/v1/chat/completions", content=content)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_remote_caller_cannot_name_a_path(gpt):
    with pytest.raises(openai.NotFoundError):
        gpt.chat.completions.create(**ASK | {"model": str(corral.models()[0].path)})
