"""Prompts are scored as they are read, and what they share is read once."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

import corral
from corral.engine.client.worker import Worker
from corral.library.bench import prose
from tests.runtime.cache.test_draft_heads import with_head
from tests.support import draft_heads
from tests.support.helpers import SMOL, worker_of
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")
load = partial(corral.load, threads=1, progress=False)


def letters(count, seed=0):
    return "".join(random.Random(seed).choices("abcd", k=count))


def scored(model, prompt, **options):
    return model.complete(prompt, **{"max_tokens": 1, "prompt_logprobs": 2} | options)


def logprobs(tokens):
    return [token.logprob for token in tokens]


def assert_as_sampled(model, ids, tokens, every=37):
    """The engine's own sampler knows nothing of the hooks."""
    for at in (*range(len(ids) - len(tokens) + 1, len(ids), every), len(ids) - 1):
        options = {"logit_bias": {ids[at]: 100}, "max_tokens": 1, "cache": False}
        (sampled,) = model.complete(ids[:at], logprobs=1, **options).tokens
        token = tokens[at - len(ids)]
        assert token.id == sampled.id
        found, expected = ([t.logprob, t.alternatives[0].logprob] for t in (token, sampled))
        assert found == pytest.approx(expected, abs=0.05), at


@pytest.fixture
def reads(monkeypatch):
    """How many tokens the engine itself says that it read, for each call."""
    counts, call = [], Worker.call

    async def counted(self, path, body=None, listener=None, **options):
        at = len(counts)
        counts.extend([0] * (path == "/completion"))

        def listen(event):
            if progress := event.get("prompt_progress"):
                counts[at] = progress["processed"] - progress["cache"]
            return listener(event)

        return await call(self, path, body, listener and listen, **options)

    monkeypatch.setattr(Worker, "call", counted)
    return counts


def test_a_long_text_has_the_scores_of_transformers(hooked):
    with corral.load(f"{SMOL}:F16", progress=False, slots=2) as model:
        tokens = scored(model, prose(400 if hooked else 60, random.Random(0))).prompt_tokens
    ids = torch.tensor([token.id for token in tokens])
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
        expected = reference(ids[None]).logits[0, :-1].log_softmax(-1)
    assert tokens[0].logprob is None
    own = expected.gather(1, ids[1:, None])[:, 0].tolist()
    assert logprobs(tokens[1:]) == pytest.approx(own, abs=0.02)
    for token, row in zip(tokens[1:], expected, strict=True):
        assert logprobs(token.alternatives) == pytest.approx(row.topk(2).values.tolist(), abs=0.02)
        assert row[token.alternatives[0].id] > row.max() - 0.04


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35", "mamba2"])
def test_choices_read_their_context_once(tmp_path, kind, reads):
    context, choices = letters(900), [first + letters(9, first) for first in "abcd"]
    with load(tiny_model(tmp_path, kind)) as model:
        # A model that cannot rewind reads the last piece of a scored context once more.
        most = 1000 + 120 * bool(worker_of(model).plan.checkpoints)
        results = model.score(context, choices)
        assert 900 < sum(reads) < most
        for result in results:
            assert len(result.tokens) == 10
            assert result.logprob == pytest.approx(sum(logprobs(result.tokens)))
            assert_as_sampled(model, model.tokenize(context + result.text), result.tokens, 4)

        for seed, threads in ((1, 1), (2, 4)):
            reads.clear()
            prompts = [letters(900, seed) + choice for choice in choices]
            with ThreadPoolExecutor(threads) as pool:
                replies = list(pool.map(partial(scored, model, seed=1), prompts))
            assert 900 < sum(reads) < most + 240 * (threads > 1 and most > 1000)
            assert len(reads) < 40
            assert len({reply.prompt_tokens[:900] for reply in replies}) == 1
            assert_as_sampled(model, model.tokenize(prompts[-1]), replies[-1].prompt_tokens, 301)


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_scores_repeat_whatever_the_cache_holds(tmp_path, kind, reads):
    prompt = letters(300)
    with load(tiny_model(tmp_path, kind)) as model:
        first = scored(model, prompt).prompt_tokens
        model.complete(letters(200, 1), max_tokens=5)
        assert scored(model, prompt).prompt_tokens == first
        reads.clear()
        assert scored(model, prompt, cache=False).prompt_tokens == first
        assert sum(reads) >= 300


def test_a_prompt_that_was_read_is_read_again_for_its_scores(tmp_path, hooked):
    with load(tiny_model(tmp_path, "llama"), slots=1) as model:
        ids = model.tokenize(letters(150))
        model.complete(ids, max_tokens=20)
        assert_as_sampled(model, ids, scored(model, ids, prompt_logprobs=100).prompt_tokens)


@pytest.mark.parametrize(
    ("architecture", "make"), [("qwen35", draft_heads.with_mtp), ("llama", draft_heads.eagle3)]
)
def test_scoring_beside_replies_that_draft_and_callers_that_leave(tmp_path, architecture, make):
    async def run(path):
        async with await corral.aload(path, threads=1, progress=False) as model:
            writing = model.complete("abcd" * 20, max_tokens=600, temperature=0)
            writing, rng = asyncio.create_task(writing), random.Random(0)
            for seed in range(1, 9):
                left = asyncio.create_task(scored(model, letters(600, seed)))
                await asyncio.sleep(rng.random() / 20)
                left.cancel()
            kept = await asyncio.gather(*(scored(model, letters(300, seed)) for seed in (1, 9)))
            assert (await writing).usage.completion_tokens == 600
            return kept

    replies = asyncio.run(run(path := with_head(tmp_path, architecture, make)))
    with load(path, speculate=False) as model:
        for tokens in (reply.prompt_tokens for reply in replies):
            assert_as_sampled(model, [token.id for token in tokens], tokens)


def test_the_librarys_scores(smol):
    paris, cheese, nothing = smol.score("The capital of France is", [" Paris", " cheese", ""])
    assert paris.logprob > cheese.logprob + 5
    assert (paris.text, paris.is_greedy, cheese.is_greedy) == (" Paris", True, False)
    assert (nothing.logprob, nothing.tokens) == (0, ())
    assert smol.score("a", []) == []
    # The space belongs to the next token.
    (spaced,) = smol.score("The capital of France is ", ["Paris"])
    assert spaced.tokens == paris.tokens
    with pytest.raises(corral.InvalidRequest, match="longer context"):
        smol.score("", ["Paris"])
    with pytest.raises(corral.InvalidRequest, match="continuations should be a list"):
        smol.score("a", "Paris")
