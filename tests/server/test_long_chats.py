"""A chat that outgrows its model, from an app that never asks for truncation."""

import itertools
import re

import httpx2
import pytest

import corral
from corral.engine.client.prompts import Prompter
from corral.runtime.reply.rendering import lasting_cut
from tests.server.samples import STRICT, notices
from tests.support.helpers import copy_home, serving, succeeding
from tests.support.tiny import tiny_model

CHAT = "/v1/chat/completions"
SYSTEM = {"role": "system", "content": "Be brief."}


def chat_of(turns):
    messages = [SYSTEM]
    for at in range(turns):
        messages += [{"role": "user", "content": f"{at} " + "question " * 4}]
        messages += [{"role": "assistant", "content": "answer"}]
    return messages[:-1]


@pytest.fixture(scope="module")
def short(server_home, tmp_path_factory):
    """A client for `tiny`, which drops old turns, and `whole`, which is the same but does not."""
    folder = tmp_path_factory.mktemp("short")
    env = {"CORRAL_HOME": str(copy_home(server_home, folder / "home")), "CORRAL_CTX": "1024"}
    succeeding("cp", "tiny", "whole", env=env)
    succeeding("config", "tiny", "truncate=true", env=env)
    with serving(folder, env=env) as server, httpx2.Client(base_url=server.url) as http:
        http.timeout = 120
        yield http


@pytest.mark.parametrize("route", [CHAT, "/v1/messages", "/api/chat", "/v1/responses"])
def test_the_refusal_names_the_setting_that_drops_old_turns(short, route):
    ask = {"messages": chat_of(30), "max_tokens": 1}
    if route == "/api/chat":
        ask = {"messages": chat_of(30), "options": {"num_predict": 1}}
    elif route == "/v1/responses":
        ask = {"input": chat_of(30), "max_output_tokens": 1}
    refusal = short.post(route, json=ask | {"model": "whole"})
    assert (refusal.status_code, "setting truncate" in refusal.text) == (400, True)
    for headers in ({}, STRICT):
        answer = short.post(route, json=ask | {"model": "tiny"}, headers=headers)
        assert re.fullmatch(r"The chat's oldest \d+ messages .* 1024 tokens.", notices(answer))


def test_a_request_can_forbid_it_and_one_long_message_is_never_cut(short):
    ask = {"model": "tiny", "messages": chat_of(30), "truncate": False}
    assert short.post("/api/chat", json=ask).status_code == 400
    for earlier in ([], chat_of(2)[:3]):
        messages = [*earlier, {"role": "user", "content": "a" * 2000}]
        assert short.post(CHAT, json={"model": "tiny", "messages": messages}).status_code == 400


def test_most_turns_of_an_endless_chat_keep_their_cached_prefix(short):
    usages = [
        short.post(CHAT, json={"model": "tiny", "messages": chat_of(turns), "max_tokens": 8})
        for turns in range(14, 46)
    ]
    counts = [(u["prompt_tokens"], u["prompt_tokens_details"]) for u in map(usage_of, usages)]
    assert all(450 < prompt <= 1024 - 8 for prompt, _ in counts)
    assert sum(prompt - details["cached_tokens"] > 200 for prompt, details in counts) <= 9


def usage_of(answer):
    return answer.json()["usage"]


def test_an_agent_keeps_its_task_and_its_latest_calls(short):
    messages = [SYSTEM, {"role": "user", "content": "The task."}]
    for at in range(30):
        call = {"id": f"c{at}", "function": {"name": "look", "arguments": "{}"}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": f"c{at}", "content": f"Result {at}."}]
    answer = short.post(CHAT, json={"model": "tiny", "messages": messages, "max_tokens": 1})
    dropped = int(re.search(r"\d+", notices(answer))[0])
    kept = {"model": "whole", "messages": messages[:2] + messages[2 + dropped :]}
    counted = short.post(f"{CHAT}/input_tokens", json=kept).json()["input_tokens"]
    assert (dropped % 2, usage_of(answer)["prompt_tokens"]) == (0, counted)


def test_a_cut_lasts_and_keeps_half_of_what_fits():
    cuts = [lasting_cut(range(turns, 0, -1), turns - 40) for turns in range(41, 1041)]
    assert all(20 <= turns - cut <= 40 for turns, cut in enumerate(cuts, 41))
    assert (cuts == sorted(cuts), len(list(itertools.groupby(cuts))) < 70) == (True, True)


def test_the_library_logs_what_it_drops(home, tmp_path, caplog):
    with corral.load(tiny_model(tmp_path, "llama", layers=1), ctx=512, truncate=True) as model:
        assert model.chat(chat_of(30), max_tokens=1).usage.prompt_tokens < 512
    assert "messages were left out" in caplog.text


def test_a_prompt_that_is_too_long_is_rendered_once_for_many_replies(smol, monkeypatch):
    rendered, tokenize = [], Prompter._tokenize

    def counted(self, pieces, place):
        rendered.append(pieces)
        return tokenize(self, pieces, place)

    smol.chat("Hi", max_tokens=1)
    monkeypatch.setattr(Prompter, "_tokenize", counted)
    for ask in (smol.chat, smol.complete):
        with pytest.raises(corral.PromptTooLong):
            ask("word " * 9000, n=16)
    assert len(rendered) == 2
