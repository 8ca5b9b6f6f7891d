"""What holds across the dialects."""

import asyncio
import base64

import httpx2
import pytest
import schemathesis
from hypothesis import given, settings
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

from tests.library.test_vision import circle
from tests.server.samples import QUESTION, SHOWN_HOW, Place, weather
from tests.support.helpers import FRANCE, MINILM, SMOL, serving, wait_until
from tests.support.tiny import tiny_model


def test_one_greedy_request_gives_one_text(http):
    def post(path, **body):
        return http.post(path, json=body).raise_for_status().json()

    chat = {"model": SMOL, "messages": QUESTION}
    greedy, prompt = {"temperature": 0, "max_tokens": 7}, post("/apply-template", **chat)["prompt"]
    options = {"temperature": 0, "num_predict": 7}
    texts = {
        post("/v1/chat/completions", **chat, **greedy)["choices"][0]["message"]["content"],
        post("/v1/messages", **chat, **greedy)["content"][0]["text"],
        post("/api/chat", **chat, options=options, stream=False)["message"]["content"],
        post("/generate", inputs=prompt, parameters={"max_new_tokens": 7})["generated_text"],
        post("/engines/v1/completions", prompt=prompt, **greedy)["choices"][0]["text"],
        post("/completion", prompt=prompt, temperature=0, n_predict=7)["content"],
    }
    assert texts == {"The capital of France is Paris."}


def test_each_dialect_shows_the_model_the_same_image(gpt, claude, llama):
    data, question = base64.b64encode(circle("red")).decode(), "What colour is the circle?"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    ask = {"model": "seer", "messages": [{"role": "user", "content": blocks}], "max_tokens": 8}
    text = claude.messages.create(**ask, extra_body={"temperature": 0}).content[0].text
    assert "red" in text.lower()
    messages = [{"role": "user", "content": question, "images": [data]}]
    answer = llama.chat("seer", messages, options={"temperature": 0, "num_predict": 8})
    assert answer.message.content == text
    parts = [{"type": "input_image", "image_url": f"data:image/png;base64,{data}"}]
    items = [{"role": "user", "content": [*parts, {"type": "input_text", "text": question}]}]
    response = gpt.responses.create(model="seer", input=items, temperature=0, max_output_tokens=8)
    assert response.output_text == text
    assert response.usage.input_tokens_details.cached_tokens > 64


@pytest.mark.parametrize("dialect", ["ollama", "openai"])
def test_langchain(server, dialect):
    if dialect == "ollama":
        chat = ChatOllama(base_url=server.url, model=SMOL, temperature=0, num_predict=30)
        embedder = OllamaEmbeddings(base_url=server.url, model=MINILM)
    else:
        place = {"base_url": f"{server.url}/v1", "api_key": "none"}
        chat = ChatOpenAI(**place, model=SMOL, temperature=0, max_tokens=30)
        embedder = OpenAIEmbeddings(**place, model=MINILM, check_embedding_ctx_length=False)
    assert "Paris" in "".join(chunk.content for chunk in chat.stream(FRANCE))
    assert Place(**chat.bind_tools([weather]).invoke(SHOWN_HOW).tool_calls[0]["args"])
    assert [len(vector) for vector in embedder.embed_documents(["A cat", "A dog"])] == [384, 384]


def test_colliding_routes(http):
    assert http.get("/").text == "Ollama is running"
    assert http.get("/", headers={"host": "localhost:12434"}).text.startswith("Docker Model Runner")
    assert isinstance(http.get("/models").json(), list)
    assert http.get("/models", headers={"accept": "application/json"}).json()["object"] == "list"
    assert http.post("/models/load", json={"model": "tiny"}).json() == {"success": True}
    archive = http.post("/models/load", headers={"content-type": "application/x-tar"})
    assert (archive.status_code, "corral import" in archive.text) == (400, True)


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/v1/chat/completions", 400, lambda body: body["error"]["message"]),
        ("/v1/messages", 400, lambda body: body["type"] == "error" and body["error"]["message"]),
        ("/api/chat", 400, lambda body: body["error"]),
        ("/generate", 422, lambda body: body["error_type"] == "validation" and body["error"]),
        (
            "/completion",
            400,
            lambda body: body["error"]["code"] == 400 and body["error"]["message"],
        ),
    ],
)
def test_a_body_that_is_no_json_object(http, path, status, message):
    deep = b'{"a":' * 200 + b"1" + b"}" * 200
    for content in (b"", b"{", b"[]", b'{"messages": "\xff"}', b"[" * 50_000, deep):
        response = http.post(path, content=content)
        assert (response.status_code, "JSON" in message(response.json())) == (status, True)


def test_256_streams_of_which_a_third_are_abandoned(server, http):
    async def one(client, number):
        leaves = number % 3 == 0
        ask = {"model": "tiny", "prompt": f"{number}", "max_tokens": 2000 if leaves else 8}
        async with client.stream("POST", "/v1/completions", json=ask | {"stream": True}) as reply:
            assert reply.status_code == 200
            async for line in reply.aiter_lines():
                if leaves or line == "data: [DONE]":
                    return True
        return False

    async def crowd():
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx2.AsyncClient(base_url=server.url, timeout=300, limits=limits) as client:
            return await asyncio.gather(*(one(client, number) for number in range(256)))

    assert all(asyncio.run(crowd()))
    idle = ("corral_queued_requests 0.0", 'corral_model_busy_slots{model="tiny"} 0.0')
    wait_until(lambda: all(line in http.get("/metrics").text for line in idle))


def test_no_generated_request_is_a_5xx(own_home, tmp_path):
    # With a generated name, these would reach for other hosts.
    outward = ("/api/pull", "/api/push", "/api/create", "/models/create", "/models/{name}/push")
    path = tiny_model(tmp_path, "llama", layers=1)
    with serving(tmp_path, "--model", path, env={"CORRAL_CTX": "128"}) as server:
        schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        operations = {
            (operation.method, operation.definition.raw["description"]): operation
            for operation in (found.ok() for found in schema.get_all_operations())
            if operation.path not in outward
        }
        statuses = []
        for operation in operations.values():

            @settings(max_examples=12)
            @given(operation.as_strategy())
            def check(case):
                if isinstance(case.body, dict) and "model" in case.body:
                    case.body["model"] = path.stem
                statuses.append((response := case.call()).status_code)
                assert response.status_code < 500, response.text

            check()
    assert statuses.count(200) > 40
