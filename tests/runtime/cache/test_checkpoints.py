"""Models that cannot rewind read no more than on the bare engine, under real templates."""

import random

import pytest

import corral
from tests.support.bare import bare_engine
from tests.support.helpers import rendered, worker_of
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")

FAMILIES = {
    "Qwen3.5-4B": "hybrid",
    "openai-gpt-oss-120b": "gemma3",
    "google-gemma-4-31B-it": "gemma3",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
}
LOOK = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": LOOK}]


def chats():
    """Each request in turn, and whether it is one that forks from the last."""
    rng = random.Random(0)

    def said(role, size, **fields):
        text = "".join(rng.choices("abcdefgh ", k=size - 2)).join("xx")
        return {"role": role, "content": text, **fields}

    def thought():
        return {"reasoning_content": said("", 100)["content"]}

    system = said("system", 1500)
    yield [system, said("user", 700)], False
    messages = [system, said("user", 700)]
    yield messages, True
    for turn in range(2):
        for step in range(3):
            call = {"id": f"call{turn}{step}abc", "type": "function"}
            call["function"] = {"name": "look", "arguments": "{}"}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call], **thought()})
            messages.append(said("tool", 200, tool_call_id=call["id"]))
            yield messages, False
        messages += [said("assistant", 100, **thought()), said("user", 100)]
        yield messages, True


def read_by_bare_engine(path, bias):
    with bare_engine(path) as http:
        for messages, forks in chats():
            body = {"messages": messages, "tools": TOOLS, "max_tokens": 1, "logit_bias": bias}
            reply = http.post("/v1/chat/completions", json=body).json()
            if forks:
                yield reply["timings"]["prompt_n"]


@pytest.mark.parametrize(("family", "kind"), FAMILIES.items())
def test_prompts_that_fork_are_read_from_a_checkpoint(templates, tmp_path_factory, family, kind):
    folder = tmp_path_factory.mktemp("m")
    path = tiny_model(folder, kind, template=(templates / f"{family}.jinja").read_text())
    read = []
    with corral.load(path) as model:
        # Random letters would break gpt-oss's format.
        opening = {model.tokenize("<|channel|>")[-1]: 100}
        for messages, forks in chats():
            usage = model.chat(messages, tools=TOOLS, max_tokens=1, logit_bias=opening).usage
            if forks:
                read.append(usage.prompt_tokens - usage.cached_tokens)
        prompt = [*rendered(model, messages, tools=TOOLS).tokens, 70]
        warm, cold = (
            model.complete(prompt, temperature=0, max_tokens=6, logprobs=0, cache=cache)
            for cache in (True, False)
        )
    assert warm.usage.cached_tokens > len(prompt) - 8
    assert [(t.id, t.logprob) for t in warm.tokens] == [
        (t.id, pytest.approx(t.logprob, abs=0.02)) for t in cold.tokens
    ]
    bare = list(read_by_bare_engine(path, opening))
    assert all(ours <= theirs + 64 for ours, theirs in zip(read, bare, strict=True))
    assert max(bare) < cold.usage.prompt_tokens - 1500


@pytest.mark.parametrize("kind", ["llama", "gemma3", "hybrid"])
def test_reasoning_is_not_read_again_for_the_answer(tmp_path, monkeypatch, templates, kind):
    path = tiny_model(tmp_path, kind, template=(templates / "Qwen3.5-4B.jinja").read_text())
    with corral.load(path, speculate=False) as model:
        worker, read = worker_of(model), []
        call = worker.call

        def counting(route, body=None, listener=None, **options):
            def listen(event):
                if progress := event.get("prompt_progress"):
                    read[-1] = progress["processed"] - progress["cache"]
                return listener(event)

            read.append(0)
            return call(route, body, listener and listen, **options)

        monkeypatch.setattr(worker, "call", counting)
        reply = model.chat("Hi", reasoning=1500, choices=["yes", "no"], seed=1)
    assert len(reply.reasoning) >= 1490
    assert reply.text in ("yes", "no")
    assert sum(read) < reply.usage.prompt_tokens + 64
