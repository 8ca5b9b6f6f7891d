"""On an idle worker, a seeded request repeats to the last bit, wherever its prompt is cached."""

import random

import pytest

import corral
from tests.helpers import SMOL
from tests.tiny import KINDS, tiny_model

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


def test_a_real_chat_with_text_that_could_be_drafted():
    question = "Repeat this: " + "The quick brown fox jumps over the lazy dog. " * 8
    options = {"seed": 3, "temperature": 1.2, "max_tokens": 24}
    with corral.load(SMOL, slots=2) as model:
        scored = [model.chat(question, **options, logprobs=0) for _ in range(2)]
        model.chat("Hello", max_tokens=2)
        plain = model.chat(question, **options)
    assert [reply.usage.cached_tokens > 0 for reply in scored] == [False, True]
    assert (outcome(scored[0]), scored[0].text) == (outcome(scored[1]), plain.text)
