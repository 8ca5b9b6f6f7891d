"""On an idle worker, a seeded request repeats to the last bit, wherever its prompt is cached."""

import concurrent.futures
import random
import time
from dataclasses import replace

import pytest

import corral
from corral.runtime.cache import slots
from tests.support.helpers import DATA, SMOL
from tests.support.tiny import KINDS, tiny_model, tiny_projector

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")
SEEDED = {"seed": 7, "temperature": 1.5, "max_tokens": 8, "ignore_eos": True, "logprobs": 0}


def tokens(count, seed=0):
    return random.Random(seed).choices(range(40, 200), k=count)


def outcome(reply):
    return [(token.id, token.logprob) for token in reply.tokens]


@pytest.mark.parametrize("kind", KINDS)
def test_cold_then_from_a_slot_a_snapshot_and_the_disk(tmp_path, kind):
    path, prompts = tiny_model(tmp_path, kind), [tokens(count, count) for count in (9, 150, 700)]

    def crowd(model):
        for seed in range(3):
            model.complete(tokens(90 + seed, seed), max_tokens=3)

    with corral.load(path, slots=3) as model:
        crowd(model)
        first = []
        for prompt in prompts:
            first.append(outcome(model.complete(prompt, **SEEDED)))
            again = model.complete(prompt, **SEEDED)
            assert outcome(again) == first[-1]
        assert again.usage.cached_tokens > 690
        for prompt, expected in zip(prompts, first, strict=True):
            crowd(model)
            assert outcome(model.complete(prompt, **SEEDED)) == expected
    with corral.load(path, slots=3) as model:
        restored = model.complete(prompts[-1], **SEEDED)
        assert (outcome(restored), restored.usage.cached_tokens > 690) == (first[-1], True)


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_reply_in_several_steps(tmp_path, kind, hooked):
    path = tiny_model(tmp_path, kind, template=(DATA / "thinking.jinja").read_text())
    options = SEEDED | {"ignore_eos": None, "max_tokens": 40, "reasoning": 6, "regex": "[a-z]{8}"}
    with corral.load(path, slots=2) as model:
        model.chat("Something else. " * 9, max_tokens=3)
        cold, cached = (model.chat("A question. " * 20, **options) for _ in range(2))
    assert (len(cold.text), cached.usage.cached_tokens > 200) == (8, True)
    assert (cached.reasoning, outcome(cached)) == (cold.reasoning, outcome(cold))


class Overruns:
    """Decides when the engine notices that a call was cut short, and records the model's odds."""

    def __init__(self, monkeypatch):
        self.stream, self.cuts, self.odds = slots.stream_completion, {}, []
        monkeypatch.setattr(slots, "stream_completion", self.call)

    async def call(self, target, prompt, controls, state, listen):
        """It notices late the first time, and from then on at once."""
        key = tuple(prompt.tokens), controls.max_tokens

        def record(state):
            self.odds.append((state.cached_tokens, state.logprobs))
            if not (goes_on := listen(state)):
                self.cuts[key] = state.generated_tokens
                time.sleep(0.05)
            return goes_on

        most = self.cuts.get(key, controls.max_tokens)
        scored = replace(controls, max_tokens=most, logprobs=controls.logprobs or 0)
        await self.stream(target, prompt, scored, state, record if most else listen)
        # Corral cannot tell that the engine has stopped.
        state.may_overrun |= most < controls.max_tokens


def tool(name):
    parameters = {"properties": {"city": {"enum": ["aberdeen", "bergen"]}}, "required": ["city"]}
    return {"name": name, "parameters": {"type": "object"} | parameters}


CALL = {"tools": [tool("weather"), tool("time")], "tool_choice": "required", "reasoning": False}
BUDGET = {"reasoning": 6, "regex": "[a-z]{8}"}
CUTS = {
    "budget": ("llama", BUDGET),
    "image": ("llama", BUDGET | {"images": [b"P6 32 32 255 " + bytes(3 * 32 * 32)]}),
    **{f"call, {kind}": (kind, CALL) for kind in ("llama", "gemma3", "hybrid")},
}


@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("cut", CUTS)
def test_however_far_the_engine_runs_past_a_cut(tmp_path, monkeypatch, cut, repeatable):
    kind, options = CUTS[cut]
    options = options | {"seed": 7, "max_tokens": 60, "repeatable": repeatable}
    path = tiny_model(tmp_path, kind, template=(DATA / "thinking.jinja").read_text())
    projector = tiny_projector(tmp_path) if "images" in options else None
    with corral.load(path, projector=projector, slots=2) as model:
        engine = Overruns(monkeypatch)
        model.chat("A question. " * 20, **options)
        late, engine.odds = engine.odds, []
        model.chat("A question. " * 20, **options)
    assert (bool(engine.cuts), any(logprobs for _, logprobs in late)) == (True, True)
    assert engine.odds == late


def test_a_call_whose_id_is_in_the_prompt(tmp_path, templates):
    template = (templates / "Mistral-Small-3.2-24B-Instruct-2506.jinja").read_text()
    with corral.load(tiny_model(tmp_path, "llama", template=template)) as model:

        def calls(question, **options):
            return model.chat(question, **CALL, parallel_tool_calls=False, **options).tool_calls

        assert calls("Where?", seed=7) == calls("Where?", seed=7)
        assert calls("Where?", repeatable=True, seed=1) == calls("Where?", repeatable=True, seed=1)
        others = [calls("Where?"), calls("Where?"), calls("Where?", seed=7), calls("When?", seed=7)]
    assert len({call.id for (call,) in others}) == 4


def test_a_real_chat_with_text_that_could_be_drafted():
    question = "Repeat this: " + "The quick brown fox jumps over the lazy dog. " * 8
    options = {"seed": 3, "temperature": 1.2, "max_tokens": 24}
    with corral.load(SMOL, slots=2) as model:
        scored = [model.chat(question, **options, logprobs=0) for _ in range(2)]
        model.chat("Hello", max_tokens=2)
        plain = model.chat(question, **options)
    assert [reply.usage.cached_tokens > 0 for reply in scored] == [False, True]
    assert (outcome(scored[0]), scored[0].text) == (outcome(scored[1]), plain.text)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "hybrid"])
def test_seeded_requests_among_others_are_still_right(tmp_path, kind):
    greedy = SEEDED | {"temperature": 0, "max_tokens": 4}
    prompts = [tokens(300) + tokens(40 * at, at) for at in range(6)]
    with corral.load(tiny_model(tmp_path, kind), slots=3) as model:
        cold = [model.complete(each, **greedy | {"seed": None}, cache=False) for each in prompts]

        def ask(number):
            reply = model.complete(prompts[number % 6], **greedy | {"seed": number % 4 or None})
            expected = outcome(cold[number % 6])
            assert outcome(reply) == [(id, pytest.approx(p, abs=0.02)) for id, p in expected]

        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            list(threads.map(ask, range(24)))
