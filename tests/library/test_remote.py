"""The library's models, in a server that runs already."""

import asyncio
import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import numpy as np
import pydantic
import pytest

import corral
from corral.core.configuration.config import Config
from corral.library.options import chat_request, completion_request
from corral.library.remote.client import Client
from corral.library.remote.requests import encode_request
from tests.library.test_vision import circle
from tests.support.helpers import (
    ENDLESS,
    FRANCE,
    MARCO,
    MINILM,
    SMOL,
    free_port,
    wait_until,
    workers,
)


class Answer(pydantic.BaseModel):
    city: Literal["Paris"]


def weather(city: Literal["Rome"]) -> str:
    """The weather in a city."""


def worker(http, name):
    return next(
        each for each in http.get("/_corral/status").json()["loaded"] if each["model"] == name
    )


@contextmanager
def answering(status, content, headers=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            for name, value in (headers or {}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{other.server_port}"
        finally:
            other.shutdown()


def test_a_served_model_answers_as_a_loaded_one_does_and_loads_no_copy(server, smol):
    before = workers()
    with corral.load(SMOL, server=server.url, temperature=0, max_tokens=7) as model:
        assert workers() == before
        assert (model.name, model.info.context, model.info.device) == (SMOL, 8192, "CPU")
        assert model.chat(FRANCE).text == "The capital of France is Paris."
        assert model.count_tokens(FRANCE, system="Hi") == smol.count_tokens(FRANCE, system="Hi")
        text = "a\u2028b\n\x85c"
        assert model.detokenize(np.array(model.tokenize(text))) == text
        assert model.chat("Hi", choices=[text], max_tokens=20).text == text
        *_, last = model.stream("Where?", schema=Answer, max_tokens=30)
        assert last.parsed == Answer(city="Paris")
        reply = model.complete(smol.tokenize("The United States of"), logprobs=2, max_tokens=1)
        assert (reply.text, len(reply.tokens[0].alternatives)) == (" America", 2)
        (paris,) = model.score("The capital of France is", [" Paris"])
        (expected,) = smol.score("The capital of France is", [" Paris"])
        assert (paris.logprob, len(paris.tokens)) == (pytest.approx(expected.logprob, abs=0.2), 1)
        good, bad = model.chat_many(["Hi", "word " * 9000], return_exceptions=True)
        assert (bool(good.text), bad.index, bad.tokens, bad.limit) == (True, 1, 9031, 8192)
    with pytest.raises(corral.Unavailable, match="closed"):
        model.chat("Hi")


def test_functions_and_image_files_travel(server, tmp_path):
    (path := tmp_path / "circle.png").write_bytes(circle("red"))
    seer = corral.load("seer", server=server.url)
    assert "vision" in seer.info.abilities
    assert seer.count_tokens("Colour?", images=[path]) > seer.count_tokens("Colour?") + 60
    with pytest.raises(corral.InvalidRequest, match=r"missing\.png"):
        seer.chat("Colour?", images=[tmp_path / "missing.png"])
    reply = corral.load(SMOL, server=server.url).chat("Hi", tools=[weather], tool_choice=weather)
    assert reply.tool_calls[0].arguments == {"city": "Rome"}


def test_vectors_from_the_homes_server(server, server_home, monkeypatch):
    monkeypatch.setenv("CORRAL_HOME", str(server_home))

    async def main():
        async with corral.aload(MINILM, server=True) as model:
            return await model.embed(["a", "b"], dimensions=8), await model.embed([])

    rows, none = asyncio.run(main())
    assert (rows.shape, rows.dtype, none.shape) == ((2, 8), np.float32, (0, 384))
    ranked = corral.load(MARCO, server=True).rerank(FRANCE, ["Yeast.", "Paris, France."], top_n=1)
    assert [each.index for each in ranked] == [1]


def test_leaving_a_stream_frees_the_servers_slot(server, http):
    stream = corral.load("tiny", server=server.url).stream("a", **ENDLESS)
    next(stream)
    stream.close()
    wait_until(lambda: not worker(http, "tiny")["busy_slots"])


@pytest.mark.parametrize(
    ("build", "prompt", "options"),
    [
        (chat_request, "Hi", {"system": "Be brief.", "schema": Answer, "n": 2, "stop": "."}),
        (chat_request, "Hi", {"tools": [weather], "tool_choice": weather, "reasoning": "low"}),
        (chat_request, "Hi", {"regex": "a+", "logit_bias": {5: 1}, "logprobs": 0, "cache": False}),
        (chat_request, "Hi", {"images": ["data:;base64,AA"], "chat_template_kwargs": {"a": 1}}),
        (
            chat_request,
            [
                {
                    "role": "assistant",
                    "reasoning": "Hm",
                    "tool_calls": [{"function": {"name": "f"}}],
                },
                {"role": "tool", "content": "1", "tool_call_id": "call_0", "name": "f"},
            ],
            {"reasoning": False, "parallel_tool_calls": False, "grammar": 'root ::= "a"'},
        ),
        (completion_request, "a", {"suffix": "b", "adapters": {"x": 0.5}, "repeatable": True}),
        (completion_request, "a", {"dry_sequence_breakers": ["\n"], "samplers": ["top_k"]}),
        (completion_request, [1, 2], {"choices": ["a"], "prompt_logprobs": True}),
    ],
)
def test_a_request_arrives_as_it_left(build, prompt, options):
    request = build(prompt, options)
    sent = json.loads(json.dumps(encode_request(request)))
    assert build(sent["prompt"], sent["options"]) == request


def test_what_a_server_cannot_do_is_refused(server, http, tmp_path):
    with pytest.raises(corral.InvalidSetting, match="corral config MODEL ctx="):
        corral.load(SMOL, server=server.url, ctx=512)
    with pytest.raises(corral.ModelNotFound, match="takes no path"):
        corral.load(tmp_path / "a.gguf", server=server.url)
    with pytest.raises(corral.InvalidRequest) as caught:
        corral.load(SMOL, server=server.url).chat("Hi", n=0)
    assert caught.value.parameter == "n"
    for route, more in (("open", {}), ("generate", {"prompt": "Hi"})):
        body = {"settings": {"template": "a.jinja"}} | more
        answer = http.post(f"/_corral/{route}", json=body)
        assert (answer.status_code, "cannot be set" in answer.text) == (400, True)


def test_a_client_can_name_no_path(http):
    path = str(corral.pull(SMOL).path)
    for route, body in {
        **{route: {"model": path} for route in ("open", "show", "pull", "push", "fit")},
        "remove": {"models": [path]},
    }.items():
        assert "names no model" in http.post(f"/_corral/{route}", json=body).text
    body = {"model": "seer", "prompt": "Hi", "options": {"images": [path]}}
    assert http.post("/_corral/count", json=body).status_code == 400


def test_the_library_is_as_strict_with_a_server_as_without(server, smol):
    tags = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    unenforceable = {"name": "tag", "parameters": {"properties": {"tags": tags}}}
    served = corral.load(SMOL, server=server.url, keep_alive=math.inf)
    image = {"type": "image", "image": circle("red")}
    earlier_image = [
        {"role": "user", "content": [image]},
        {"role": "assistant", "content": "Red."},
        {"role": "user", "content": "Sure?"},
    ]
    for work in (
        lambda model: model.chat("Hi", tools=[unenforceable], max_tokens=1),
        lambda model: model.chat(earlier_image, max_tokens=1),
        lambda model: model.detokenize(["1"]),
    ):
        refusals = []
        for model in (smol, served):
            with pytest.raises(corral.InvalidRequest) as caught:
                work(model)
            refusals.append((type(caught.value), str(caught.value), caught.value.parameter))
        assert refusals[0] == refusals[1]
    with pytest.raises(corral.InvalidRequest, match="not valid JSON"):
        served.chat("Hi", schema={"const": math.inf})


def test_a_served_chat_is_cut_only_on_request_and_with_a_warning(server, caplog):
    turns = (("user", "word " * 9000), ("assistant", "Yes."), ("user", "Hi"))
    chat = [{"role": role, "content": text} for role, text in turns]
    with pytest.raises(corral.PromptTooLong):
        corral.load(SMOL, server=server.url).chat(chat)
    reply = corral.load(SMOL, server=server.url, truncate=True).chat(chat, max_tokens=1)
    assert (reply.usage.prompt_tokens < 100, "oldest" in caplog.text) == (True, True)


def test_a_servers_notices_are_logged_and_are_no_part_of_the_answer(caplog):
    lines = b'{"notices": ["Late."]}\n\n{"text": "Hi"}\n{"notices": ["Last."]}'
    with answering(200, lines, {"X-Corral-Notices": '["Early."]'}) as address:
        answer = asyncio.run(Client.at(address, None, Config()).ask("/_corral/generate", {}))
    assert (answer, caplog.messages[-3:]) == ({"text": "Hi"}, ["Early.", "Late.", "Last."])


@pytest.mark.parametrize(
    ("status", "content", "cause"),
    [
        (404, b"404 page not found", "may be Ollama"),
        (200, b"<html>", "is not Corral"),
        (200, b'{"version": "9.0", "model": null}', "runs Corral 9.0"),
        (502, b"Bad Gateway", "HTTP 502"),
    ],
)
def test_another_program_at_the_address_is_named(status, content, cause):
    with answering(status, content) as address, pytest.raises(corral.Unavailable, match=cause):
        corral.load("tiny", server=address)


def test_no_server():
    with pytest.raises(corral.Unavailable, match="corral serve"):
        corral.load("tiny", server=True)
    with pytest.raises(corral.Unavailable, match="Cannot reach"):
        corral.load("tiny", server=f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("box", "http://box:11434"),
        (" box:80 ", "http://box:80"),
        ("[::1]", "http://[::1]:11434"),
        ("HTTPS://box/corral/v1/", "https://box/corral"),
        *((bad, None) for bad in ("", "ftp://box", "box:port", "a b", "http://me:pw@box", "[")),
    ],
)
def test_addresses_as_people_write_them(written, url):
    if url:
        assert Client.at(written, None, Config()).url == url
    else:
        with pytest.raises(corral.InvalidSetting, match="server should be"):
            Client.at(written, None, Config())
