"""Cached, cloned and speculative replies equal cold ones, on each kind of model memory."""

import concurrent.futures
import contextlib
import random
import sqlite3
import subprocess
import sys
import threading

import psutil
import pytest

import corral
from corral.library.options import completion_request
from corral.runtime.cache.prefix_cache import PrefixCache
from tests.support import gguf_files
from tests.support.helpers import SMOL, loaded_of, wait_until, worker_of
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")

KINDS = ["llama", "gemma3", "hybrid", "mamba"]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {kind: tiny_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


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
def test_requests_that_wait_together_read_their_shared_start_once(paths, kind, hooked):
    prompts = [tokens(1100) + [number] * 20 for number in range(10, 18)]
    with corral.load(paths[kind], slots=4, speculate=False) as model:
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            child = worker_of(model).process
            loaded = loaded_of(model)
            psutil.Process(child.pid).suspend()
            sent = [threads.submit(model.complete, p, **GREEDY, logprobs=0) for p in prompts]
            wait_until(lambda: loaded.leases == 8)
            psutil.Process(child.pid).resume()
        replies = [reply.result() for reply in sent]
        leader, *followers = sorted(reply.usage.cached_tokens for reply in replies)
        # A restored sliding window goes back to its last checkpoint.
        assert (leader, followers) == (0, [pytest.approx(1100, abs=5)] * 7)
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_as_cold(model, prompt, reply)


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_that_keeps_coming_back_is_kept_even_by_a_model_that_cannot_rewind(paths, kind):
    with corral.load(paths[kind], slots=2, speculate=False) as model:
        reused = [cached(model, tokens(300) + [number] * 100) for number in range(10, 14)]
    assert reused[2:] == pytest.approx([300, 300], abs=5)


@pytest.mark.parametrize("kind", KINDS)
def test_speculation_changes_no_reply_and_no_logprob(paths, kind, hooked):
    # With two letters, the reply soon repeats itself.
    letters = dict.fromkeys(range(100, 102), 100)
    options, prompt = (
        GREEDY | {"max_tokens": 150, "logit_bias": letters},
        [100] * 30 + [101] * 30 + [100, 101] * 20,
    )
    with corral.load(paths[kind], slots=1, speculate=False) as model:
        plain = model.complete(prompt, **options, logprobs=1)
    with corral.load(paths[kind], slots=1) as model:
        worker = worker_of(model)
        assert (worker.plan.speculates, worker.engine.has_hook("drafts")) == (True, hooked)
        body = {"prompt": prompt, "n_predict": 150, "logit_bias": [*letters.items()]}
        drafts = model._wait(worker.call("/completion", body | {"temperature": 0}))["timings"]
        assert drafts["draft_n"] > 0
        assert model.complete(prompt, **options, cache=False).text == plain.text
        scored = model.complete(prompt, **options, logprobs=1)
        assert worker_of(model) is worker
    assert (scored.text, scored.usage.completion_tokens) == (plain.text, 150)
    assert [(t.id, t.logprob, len(t.alternatives)) for t in scored.tokens] == [
        (t.id, pytest.approx(t.logprob, abs=0.05), 1) for t in plain.tokens
    ]


def test_a_copy_has_a_true_logprob_for_every_token(hooked):
    line = "The quick brown fox jumps over the lazy dog near the old river bank.\n"
    replies = []
    for speculate in (False, True):
        with corral.load(SMOL, slots=1, ctx=256, speculate=speculate) as model:
            options = {"temperature": 0, "max_tokens": 80, "logprobs": 2}
            chunks = [chunk for chunk in model.stream_complete(line * 4, **options) if chunk.tokens]
        replies.append([token for chunk in chunks for token in chunk.tokens])
        assert max(len(chunk.tokens) for chunk in chunks) <= 32
    plain, drafted = replies
    assert [(t.id, t.logprob, t.logprob < 0, len(t.alternatives)) for t in drafted] == [
        (t.id, pytest.approx(t.logprob, abs=0.1), True, 2) for t in plain
    ]


@pytest.mark.parametrize("draft", [None, f"{SMOL}:Q4_0"])
def test_drafts_are_taken_in_a_copy(draft):
    line = "The quick brown fox jumps over the lazy dog near the old river bank.\n"
    with corral.load(SMOL, slots=1, ctx=256, draft=draft, progress=False) as model:
        body = {"prompt": line * 4, "n_predict": 32, "temperature": 0}
        answer = model._wait(worker_of(model).call("/completion", body))
        assert answer["timings"]["draft_n_accepted"] > 16
        assert model.complete(line * 4, temperature=0, max_tokens=32).text == line * 2


def test_conversations_outnumber_the_slots(paths, hooked):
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
        cache = loaded_of(model).cache
        slots = cache.scheduler
        request = completion_request(tokens(3500), {"max_tokens": 1})
        long = model._loop.submit(model._async._reply(request, {}))
        wait_until(lambda: slots.busy)
        assert model.complete("Once upon", **GREEDY).usage.completion_tokens == 6
        assert not long.done()
        long.cancel()
        wait_until(lambda: not slots.busy)
        assert max(slot.length for slot in cache.slots) < 3000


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


def test_a_prefix_is_shared_from_a_busy_slot_with_no_snapshot(paths, monkeypatch):
    monkeypatch.setenv("CORRAL_CACHE_SIZE", "0")
    monkeypatch.setenv("CORRAL_CACHE_RAM", "0")
    with corral.load(paths["llama"], slots=2) as model:
        stream = model.stream_complete(tokens(900), ignore_eos=True)
        next(stream)
        assert cached(model, tokens(700) + [7] * 30) == 700
        assert loaded_of(model).scheduler.busy == 1
        stream.close()


def test_a_draft_model_survives_shared_and_restored_prompts():
    line = "The quick brown fox jumps over the lazy dog near the old river bank.\n"
    with corral.load(SMOL, slots=1, ctx=512, draft=f"{SMOL}:Q4_0", progress=False) as model:
        texts = [line * 8, "Something else. " * 8, line * 9]
        *_, last = (model.complete(text, temperature=0, max_tokens=16) for text in texts)
    assert (last.text, last.usage.cached_tokens > 120) == (line, True)


def test_snapshots_stay_in_ram_within_the_plan_when_the_disk_is_off(paths, own_home, monkeypatch):
    monkeypatch.setenv("CORRAL_CACHE_SIZE", "0")
    monkeypatch.setenv("CORRAL_CACHE_RAM", "1MiB")
    with corral.load(paths["llama"], slots=1, speculate=False) as model:
        ram = loaded_of(model).cache.snapshots.ram
        for seed in range(6):
            model.complete(tokens(400, seed), **GREEDY)
            assert ram.size_bytes <= worker_of(model).plan.snapshot_bytes == 2**20
        assert cached(model, [*tokens(400, 4), 7]) == 400
        assert cached(model, [*tokens(400, 0), 7]) == 0
    assert ram.size_bytes == 0
    assert not (own_home / "cache").exists()


def test_no_request_waits_for_the_disk(paths, own_home, monkeypatch):
    unblocked, add = threading.Event(), PrefixCache.add
    monkeypatch.setattr(PrefixCache, "add", lambda *a, **k: unblocked.wait() and add(*a, **k))
    monkeypatch.setenv("CORRAL_CACHE_RAM", "1MiB")
    with corral.load(paths["llama"], slots=1, speculate=False) as model:
        try:
            for seed in range(6):
                model.complete(tokens(400, seed), **GREEDY)
            assert cached(model, [*tokens(400, 0), 7]) == 400
            assert not entries(own_home)
        finally:
            unblocked.set()
    assert len(entries(own_home)) == 6


@pytest.mark.parametrize(("slots", "reused"), [(1, 300), (8, 0)])
def test_an_entry_of_a_worker_with_split_caches_is_used_or_is_a_miss(
    paths, own_home, slots, reused
):
    """With one slot its file is the same as today's. With more, the engine would refuse it."""
    with corral.load(paths["llama"], slots=1) as model:
        model.complete(tokens(300), **GREEDY)
    with contextlib.closing(sqlite3.connect(own_home / "cache/prefixes-1/index.sqlite")) as index:
        index.executescript(f"UPDATE entries SET slots = {slots}")
    with corral.load(paths["llama"], slots=2, speculate=False) as model:
        assert cached(model, [*tokens(300), 7]) == reused
        model.complete(tokens(300), **GREEDY)
    with corral.load(paths["llama"], slots=2, speculate=False) as model:
        assert cached(model, [*tokens(300), 8]) == 300


@pytest.mark.parametrize("kind", KINDS)
def test_random_traffic_through_a_tight_cache_equals_cold(paths, kind, hooked, monkeypatch):
    """Shares, saves, restores, parking and cancellations, all at once."""
    monkeypatch.setattr("corral.planner.defaults.CONTEXT", 512)
    monkeypatch.setattr("corral.planner.defaults.KV_SHARE_OF_RAM", 0)
    rng = random.Random(1)
    prompts = [
        tokens(rng.choice([20, 150]), rng.randrange(2))
        + tokens(rng.randrange(1, 200), rng.randrange(4))
        for _ in range(48)
    ]

    def ask(prompt):
        if len(prompt) % 5:
            return model.complete(prompt, **GREEDY, logprobs=0)
        with contextlib.closing(model.stream_complete(prompt, max_tokens=60)) as stream:
            next(stream)
        return None

    with corral.load(paths[kind], slots=4) as model:
        assert worker_of(model).plan.tokens == 512 or kind == "mamba"
        with concurrent.futures.ThreadPoolExecutor(6) as threads:
            replies = list(threads.map(ask, prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            if reply:
                # The same tokens are scored, since among so many a near tie may fall either way.
                whole = prompt + [token.id for token in reply.tokens]
                for at, token in enumerate(reply.tokens[:3], len(prompt)):
                    forced = {"logit_bias": {token.id: 100}, "max_tokens": 1, "cache": False}
                    (cold,) = model.complete(whole[:at], logprobs=0, **forced).tokens
                    assert token.logprob == pytest.approx(cold.logprob, abs=0.02)
    assert sum(reply.usage.cached_tokens for reply in replies if reply) > 500
