"""No request holds up the rest."""

import asyncio
import contextlib
import os
import signal
import time
from dataclasses import replace
from functools import partial

import pytest

import corral
from corral.core.util.units import GIB, KIB
from corral.engine.builds.starting import start_worker
from corral.planner.fit import fit
from corral.planner.plan import StateSize
from corral.runtime.cache.costs import Costs, Rate
from corral.runtime.workers.needs import Needs
from corral.store.local import creation
from corral.store.local.package import Package
from tests.runtime.traffic import X, until
from tests.support.tiny import layout_of, write_model


@pytest.fixture
def tight(monkeypatch):
    """A machine with no memory to spare, so a worker has 512 tokens until it needs more."""
    monkeypatch.setattr("corral.planner.defaults.CONTEXT", 512)
    monkeypatch.setattr("corral.planner.defaults.KV_SHARE_OF_RAM", 0)


class Clock:
    ahead_seconds = 0

    def __call__(self):
        return time.monotonic() + self.ahead_seconds

    def advance(self, minutes):
        self.ahead_seconds += 60 * minutes


@pytest.fixture
def clock(monkeypatch):
    """The one by which a worker finds that nobody wants what it was started for."""
    monkeypatch.setattr(
        "corral.runtime.workers.loader.Needs", partial(Needs, clock=(clock := Clock()))
    )
    return clock


def test_logprobs_and_a_second_model_do_not_wait_for_a_stream(scene, hooked):
    async def test(client):
        first, second = client.spec(0), client.spec(1)
        async with client.stream(first):
            asked = [client.ask(first, logprobs=1), client.ask(first), client.ask(second)]
            scored, *others = await asyncio.gather(*asked)
        assert [token.logprob < 0 for token in scored.tokens] == [True] * 4
        assert [reply.usage.completion_tokens for reply in others] == [4, 4]
        assert client.pool.loads == 2

    scene(test)


def test_a_repeatable_request_pauses_a_stream_and_is_the_same_as_alone(scene):
    async def test(client):
        spec, options = client.spec(), {"repeatable": True, "seed": 1, "logprobs": 0}
        alone = await client.ask(spec, "some text " * 60, **options)
        async with client.stream(spec):
            assert (await client.ask(spec, "some text " * 60, **options)).tokens == alone.tokens

    scene(test)


@pytest.mark.parametrize("options", [{}, {"logprobs": 0}], ids=["plain", "logprobs"])
def test_a_longer_prompt_replaces_the_worker_under_a_stream(scene, tight, options):
    async def test(client):
        spec = client.spec(slots=2)
        async with client.stream(spec, **options):
            reply = await client.ask(spec, [70] * 5000)
            assert client.loaded(spec).worker.plan.context > 5000
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5000, 4)

    scene(test)


@pytest.mark.parametrize("options", [{}, {"logprobs": 0}], ids=["plain", "logprobs"])
def test_replies_that_outgrow_the_cache_together_all_finish_whole(scene, tight, options):
    async def test(client):
        spec, more = client.spec(slots=3), {"max_tokens": 700, "logit_bias": X}
        asked = (client.ask(spec, [70 + n] * 200, **more, **options) for n in range(4))
        for reply in await asyncio.gather(*asked):
            assert (reply.text, reply.usage.completion_tokens) == ("x" * 700, 700)
            assert len(reply.tokens) == 700 * len(options)
        assert client.loaded(spec).worker.plan.tokens <= 2048

    scene(test)


def test_a_reply_of_tokens_that_have_no_text_still_ends(scene, tight):
    async def test(client):
        reply = await client.ask(client.spec(), max_tokens=None, logit_bias={1: 100})
        assert (reply.text, reply.finish_reason) == ("", "length")

    scene(test)


def test_a_growing_context_keeps_what_was_read(scene, tight, free_moves):
    async def test(client):
        spec = client.spec()
        await client.ask(spec, [70] * 400)
        assert (await client.ask(spec, [70] * 400 + [71] * 400)).usage.cached_tokens == 400
        await client.ask(spec)
        assert client.pool.loads == 2

    scene(test)


def test_slots_that_were_given_up_for_a_long_prompt_come_back(scene, monkeypatch, clock):
    def fewer_slots(parts, settings, context, machine):
        plan = fit(parts, settings, context, machine)
        sizes = {"context": 8192, "tokens": 8192, "slots": 1}
        return replace(plan, **sizes) if context > 4096 else replace(plan, context=4096)

    monkeypatch.setattr("corral.runtime.workers.loader.fit", fewer_slots)

    async def test(client):
        spec = client.spec()
        await client.ask(spec, [70] * 4200)
        await client.ask(spec)
        assert client.loaded(spec).worker.plan.slots == 1
        clock.advance(minutes=10)
        await client.ask(replace(spec, context=8192))
        assert client.pool.loads == 2
        clock.advance(minutes=10)
        await client.ask(spec)
        assert client.loaded(spec).worker.plan.slots == 8

    scene(test)


def test_per_request_options_restart_a_worker_once_and_never_under_a_stream(scene, clock, caplog):
    async def test(client):
        plain, small, large = (client.spec(options={"batch": n} if n else {}) for n in (0, 64, 128))
        async with client.stream(plain):
            await client.ask(small)
        assert (client.pool.loads, "batch=64 runs without" in caplog.text) == (1, True)
        for spec in [small, large, plain] * 2:
            await client.ask(spec)
        assert (client.pool.loads, client.loaded(plain).worker.plan.batch) == (2, 64)
        clock.advance(minutes=10)
        await client.ask(plain)
        assert client.loaded(plain).worker.plan.batch == 512

    scene(test)


def test_a_slow_load_delays_no_other_model(scene, monkeypatch, paths):
    start = start_worker

    async def test(client):
        begun, go_on = asyncio.Event(), asyncio.Event()

        async def slow(engines, engine, launch):
            if launch.files.weights == paths[0]:
                begun.set()
                await go_on.wait()
            return await start(engines, engine, launch)

        monkeypatch.setattr("corral.runtime.workers.loader.start_worker", slow)
        waiting = asyncio.create_task(client.ask(client.spec(0)))
        await begun.wait()
        assert (await client.ask(client.spec(1))).usage.completion_tokens == 4
        go_on.set()
        assert (await waiting).usage.completion_tokens == 4

    scene(test)


def test_a_drain_that_nobody_waits_for_is_called_off(scene):
    async def test(client):
        first, second = client.spec(0), client.spec(1)
        async with client.stream(first):
            rival = asyncio.create_task(client.ask(second))
            await until(lambda: client.loaded(first).draining)
            latecomer = asyncio.create_task(client.ask(first))
            await asyncio.sleep(0.05)
            assert not latecomer.done()
            rival.cancel()
            assert (await latecomer).usage.completion_tokens == 4
        assert client.pool.loads == 1

    scene(test, max_models=1)


def test_models_that_differ_in_their_defaults_share_a_worker(scene, paths):
    async def test(client):
        store, runtime = client.runtime.store, client.runtime
        base = store.get(str(paths[0]))
        packages = {"terse": Package(settings={"max_tokens": 2}), "pirate": Package(system="Arr")}
        terse, pirate = (
            runtime.models.spec_for(creation.create(store, name, base, package), apart=False)
            for name, package in packages.items()
        )
        async with client.stream(pirate):
            assert (await client.ask(terse, max_tokens=None)).usage.completion_tokens == 2
            assert {model.spec.name for model in runtime.status().models} == {
                terse.name,
                pirate.name,
            }
            await runtime.unload(terse.name)
            assert [model.spec.name for model in runtime.status().models] == [pirate.name]
        await runtime.unload(pirate.name)
        assert (client.pool.loads, client.pool.models) == (1, {})

    scene(test)


def test_a_client_that_keeps_retrying_does_not_keep_a_frozen_worker_alive(scene):
    async def test(client):
        spec = client.spec()
        await client.ask(spec)
        os.kill(client.loaded(spec).worker.process.pid, signal.SIGSTOP)
        troubles, reply = set(), None
        while not reply:
            with contextlib.suppress(TimeoutError):
                reply = await asyncio.wait_for(client.ask(spec), 0.2)
            troubles.update(client.runtime.status().troubles)
            await asyncio.sleep(0.3)
        assert (client.pool.crash_count, "no progress" in troubles.pop()) == (1, True)

    scene(test, stall_timeout=30)


def test_the_queue_counts_each_of_n_replies(scene):
    async def test(client):
        spec = client.spec(slots=1)
        async with client.stream(spec):
            waiting = asyncio.create_task(client.ask(spec, n=3))
            await until(lambda: client.loaded(spec).scheduler.waiting == 3)
            assert client.runtime.admissions.queued == 3
            with pytest.raises(corral.Unavailable, match="queue is full"):
                await client.ask(spec, n=2)
        await waiting

    scene(test, max_queue=4)


@pytest.fixture
def gpu_speeds(monkeypatch):
    """9,000 tokens/s of prefill, 200 of decode, and 3 GiB/s for 128 KiB a token."""

    class OnAGpu(Costs):
        def __init__(self, size):
            super().__init__(StateSize(token_bytes=128 * KIB))
            super().note_decode(200, 1)

        def note_prefill(self, tokens, seconds):
            super().note_prefill(9000, 1)

        def note_decode(self, tokens, seconds):
            pass

    add = Rate.add
    monkeypatch.setattr("corral.runtime.cache.kv_cache.Costs", OnAGpu)
    monkeypatch.setattr(
        Rate,
        "add",
        lambda self, amount, seconds: add(
            self, *((amount, seconds) if amount == 9000 else (3 * GIB, 1))
        ),
    )


def test_at_a_gpus_speed_prefixes_and_conversations_are_reused(scene, gpu_speeds, hooked):
    async def test(client):
        spec = client.spec(slots=4)
        await client.ask(spec, [60] * 100)
        asked = (client.ask(spec, [70] * 1900 + [80 + n] * 20) for n in range(8))
        reused = sorted(reply.usage.cached_tokens for reply in await asyncio.gather(*asked))
        assert reused == [0] + [1900] * 7
        for turn in range(2):
            replies = [await client.ask(spec, [90 + n] * 1000 + [7] * turn) for n in range(8)]
        assert [reply.usage.cached_tokens for reply in replies] == [1000] * 8
        await client.runtime.unload(spec.name)
        await client.ask(spec, [60] * 100)
        assert (await client.ask(spec, [97] * 1000 + [8])).usage.cached_tokens == 1000

    scene(test)


def test_a_reply_with_invalid_utf_8_is_the_same_however_often_it_is_resumed(scene, tight, tmp_path):
    layout = layout_of("llama")
    # Byte-level BPE spells these two bytes as themselves: one opens a character, one goes on.
    path = write_model(tmp_path / "bytes.gguf", layout, letters="abcdefgÃ©")

    async def test(client):
        client.paths = [path]
        options = {"max_tokens": 900, "temperature": 0}
        steps = await client.ask(client.spec(speculate=False), "abc", **options)
        whole = await client.ask(client.spec(speculate=False, ctx=1024), "abc", **options)
        assert {"\ufffd", "é"} <= set(whole.text[:200])
        assert steps.text == whole.text

    scene(test)
