"""Cached, cloned and speculative replies equal cold ones, on each kind of model memory."""

import concurrent.futures
import random
import subprocess
import sys

import psutil
import pytest

import corral
from corral.library.options import completion_request
from tests import gguf_files
from tests.helpers import SMOL, wait_until, worker_of
from tests.tiny import tiny_model

KINDS = ["llama", "gemma3", "hybrid", "mamba"]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {kind: tiny_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(autouse=True)
def _slow_reading(own_home, monkeypatch):
    """A tiny model reads as fast as a disk, so by measurement it would often skip the cache."""
    monkeypatch.setattr("corral.runtime.cache.snapshots._DISK_BYTES_PER_SECOND", 1e15)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(40, 200), k=count)


def entries(home):
    return [p for p in home.glob("cache/prefixes-1/*") if not p.name.startswith("index.")]


def assert_as_cold(model, prompt, reply, **options):
    cold = model.complete(prompt, **GREEDY, logprobs=0, cache=False, **options)
    assert cold.usage.cached_tokens == 0
    assert [(t.id, t.logprob) for t in reply.tokens] == [
        (t.id, pytest.approx(t.logprob, abs=0.02)) for t in cold.tokens
    ]


def cached(model, prompt, **options):
    """How much of the prompt was reused, for a reply that is checked against a cold one."""
    reply = model.complete(prompt, **GREEDY, logprobs=0, **options)
    assert_as_cold(model, prompt, reply, **options)
    return reply.usage.cached_tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("before", "after"), [(3, 3), (1, 4), (4, 1)])
def test_a_prefix_outlives_a_restart_with_any_plan(paths, kind, before, after):
    with corral.load(paths[kind], slots=before, speculate=False) as model:
        for seed in range(before):
            model.complete(tokens(700, seed), **GREEDY)
    with corral.load(paths[kind], slots=after, ctx=2048, speculate=False) as model:
        assert cached(model, tokens(700, before - 1) + tokens(30, 99)) >= 690


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_wait_together_read_their_shared_start_once(paths, kind):
    prompts = [tokens(1100) + [number] * 20 for number in range(10, 18)]
    with corral.load(paths[kind], slots=4, speculate=False) as model:
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            child = worker_of(model).process
            resident = model._async._handle.runtime.pool.models[model._async._handle.spec.key]
            psutil.Process(child.pid).suspend()
            sent = [threads.submit(model.complete, p, **GREEDY, logprobs=0) for p in prompts]
            wait_until(lambda: resident.leases == 8)
            psutil.Process(child.pid).resume()
        replies = [reply.result() for reply in sent]
        leader, *followers = sorted(reply.usage.cached_tokens for reply in replies)
        # A restored sliding window goes back to its last checkpoint.
        assert (leader, followers) == (0, [pytest.approx(1100, abs=5)] * 7)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_as_cold(model, prompt, reply)


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_that_keeps_coming_back_is_kept_even_by_forgetful_memory(paths, kind):
    with corral.load(paths[kind], slots=2, speculate=False) as model:
        reused = [cached(model, tokens(300) + [number] * 100) for number in range(10, 14)]
    assert reused[2:] == pytest.approx([300, 300], abs=5)


@pytest.mark.parametrize("kind", KINDS)
def test_speculation_changes_no_reply(paths, kind):
    options, prompt = GREEDY | {"max_tokens": 150}, tokens(12) * 20
    with corral.load(paths[kind], slots=1) as model:
        assert worker_of(model).plan.speculates
        drafted = model.complete(prompt, **options)
        plain = model.complete(prompt, **options, logprobs=1)
        assert not worker_of(model).plan.speculates
    assert drafted.text == plain.text
    assert [len(token.alternatives) for token in plain.tokens] == [1] * 150


@pytest.mark.parametrize("draft", [None, f"{SMOL}:Q4_0"])
def test_drafts_are_taken_in_a_copy(draft):
    line = "The quick brown fox jumps over the lazy dog near the old river bank.\n"
    with corral.load(SMOL, slots=1, ctx=256, draft=draft, progress=False) as model:
        body = {"prompt": line * 4, "n_predict": 32, "temperature": 0}
        answer = model._wait(worker_of(model).call("/completion", body))
        assert answer["timings"]["draft_n_accepted"] > 16
        assert model.complete(line * 4, temperature=0, max_tokens=32).text == line * 2


def test_conversations_outnumber_the_slots_and_a_growing_context_keeps_them(paths):
    with corral.load(paths["llama"], slots=2, speculate=False) as model:
        for seed in range(5):
            model.complete(tokens(400, seed), **GREEDY)
        assert [cached(model, [*tokens(400, seed), 7]) >= 400 for seed in range(5)] == [True] * 5
        assert cached(model, tokens(400, 1) + tokens(4000, 9)) >= 400


def test_no_state_crosses_models_adapters_or_settings(paths, tmp_path):
    base, prompt = paths["llama"], tokens(300)
    adapter = gguf_files.adapter(base, tmp_path / "a.gguf", 1)
    twin = gguf_files.edited(base, tmp_path / "twin.gguf", numbers={"llama.rope.freq_base": 500.0})

    def reused(path=base, scales=None, **settings):
        with corral.load(path, slots=1, speculate=False, **settings) as model:
            return cached(model, prompt, adapters=scales)

    assert [reused(), reused(twin), reused(rope_base=500), reused(kv_type="f32")] == [0] * 4
    assert [reused(adapters=[adapter]), reused(scales={"a": 0.5}, adapters=[adapter])] == [0, 0]
    assert [reused(adapters=[adapter]), reused()] == [299, 299]
    gguf_files.adapter(base, adapter, 2)
    assert reused(adapters=[adapter]) == 0


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:9000] + b"\xff\xff" + data[9002:]]
)
def test_a_damaged_entry_is_a_miss(paths, own_home, damage):
    with corral.load(paths["llama"], slots=1) as model:
        model.complete(tokens(300), **GREEDY)
    (entry,) = entries(own_home)
    entry.write_bytes(damage(entry.read_bytes()))
    with corral.load(paths["llama"], slots=1, speculate=False) as model:
        assert cached(model, tokens(300)) == 0
    assert not entry.exists()


def test_a_request_or_the_setting_keeps_prompts_off_the_disk(paths, own_home, monkeypatch):
    with corral.load(paths["llama"], slots=1) as model:
        model.complete(tokens(1200), **GREEDY, cache=False)
        assert model.complete(tokens(20), **GREEDY).usage.cached_tokens == 0
    monkeypatch.setenv("CORRAL_CACHE_SIZE", "0")
    with corral.load(paths["llama"], slots=1) as model:
        assert [model.complete(tokens(1200), **GREEDY).usage.cached_tokens for _ in "12"] == [
            0,
            1199,
        ]
    assert not (own_home / "cache").exists()


def test_an_idle_worker_saves_and_so_does_a_program_that_just_ends(paths, own_home):
    with corral.load(paths["llama"], slots=1) as model:
        model.complete(tokens(300), **GREEDY)
        wait_until(lambda: entries(own_home))
    script = f"import corral; m = corral.load({SMOL!r}, slots=1); m.chat('Hi ' * 200, max_tokens=1)"
    subprocess.run([sys.executable, "-c", script], check=True)
    with corral.load(SMOL) as model:
        assert model.chat("Hi " * 200, max_tokens=1).usage.cached_tokens > 200


def test_a_long_prefill_lets_a_stream_go_on_and_stops_when_its_client_leaves(own_home):
    with corral.load(SMOL, slots=3) as model:
        handle = model._async._handle
        slots = handle.runtime.pool.models[handle.spec.key].slots
        request = completion_request(tokens(3500), {"max_tokens": 1})
        long = model._portal.submit(model._async._reply(request, {}))
        wait_until(lambda: slots.busy)
        assert model.complete("Once upon", **GREEDY).usage.completion_tokens == 6
        assert not long.done()
        long.cancel()
        wait_until(lambda: not slots.busy)
        assert max(len(slot.state) for slot in slots.all) < 3000


def test_a_repeatable_request_repeats_to_the_last_bit_whatever_else_runs(paths):
    def odds():
        reply = model.complete(tokens(700), seed=3, max_tokens=20, logprobs=0, repeatable=True)
        return [(token.id, token.logprob) for token in reply.tokens]

    with corral.load(paths["llama"], slots=4) as model:
        alone = odds()
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            for seed in range(9):
                threads.submit(model.complete, tokens(500 + 50 * seed), max_tokens=100)
            assert odds() == odds() == alone
