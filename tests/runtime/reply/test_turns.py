"""No caller holds up the rest, with its slots, its queue, an unload or a removal."""

import asyncio
from dataclasses import replace

import pytest

import corral
from corral.core.checks import notices
from corral.core.types.callers import Caller
from corral.engine.client import slot_files
from corral.runtime.cache import scheduler
from corral.store.local import creation
from tests.runtime.traffic import X, until
from tests.store.scorers import FORMS
from tests.support.helpers import MINILM
from tests.support.tiny import tiny_model


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(scheduler, "TURN_SECONDS", 0.02)
    monkeypatch.setattr(scheduler, "_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(scheduler, "_REVIEW_SECONDS", 0.005)


def of(spec, name):
    return replace(spec, caller=Caller(name, has_peers=True))


@pytest.mark.parametrize(
    "options", [{}, {"logprobs": 0}, {"cache": False}, {"repeatable": True}], ids=str
)
def test_a_newcomer_has_a_turn_when_every_slot_writes_without_end(scene, options):
    async def test(client):
        spec = client.spec(slots=2)
        async with client.stream(spec, **options), client.stream(spec, **options):
            for newcomer in (spec, of(spec, "other")):
                assert (await client.ask(newcomer, max_tokens=1)).usage.completion_tokens == 1
            async with client.stream(spec):
                pass

    scene(test)


@pytest.mark.parametrize("options", [{"logprobs": 0}, {}], ids=str)
@pytest.mark.parametrize("kind", ["llama", "gemma3", "hybrid"])
def test_a_repeatable_reply_that_paused_is_the_same_as_alone(
    scene, tmp_path, monkeypatch, kind, options
):
    monkeypatch.setattr(scheduler, "TURN_SECONDS", 0)
    monkeypatch.setattr(scheduler, "_REVIEW_SECONDS", 0)

    async def test(client):
        client.paths = [tiny_model(tmp_path, kind)]
        spec, given = (
            client.spec(slots=2),
            options | {"repeatable": True, "seed": 1, "max_tokens": 400},
        )
        alone, events, turns = await client.ask(spec, "some text " * 60, **given), [], 0
        task = asyncio.create_task(client.ask(spec, "some text " * 60, events, **given))
        await until(lambda: len(events) > 1)
        while not task.done():
            await client.ask(of(spec, "other"), f"{turns} other " * 20, max_tokens=1)
            turns += 1
        assert (turns > 2, task.result().text, task.result().tokens) == (
            True,
            alone.text,
            alone.tokens,
        )

    scene(test)


@pytest.mark.parametrize("strict", [False, True])
def test_a_repeatable_reply_that_cannot_pause_lets_others_in_and_says_so(scene, strict):
    async def test(client):
        spec, events = client.spec(slots=2), []
        endless = {"regex": "x+", "logit_bias": X, "max_tokens": None, "repeatable": True}
        with notices.collecting(notices.Notices(strict=strict)) as told:
            task = asyncio.create_task(client.ask(spec, "a", events, ignore_eos=None, **endless))
        await until(lambda: len(events) > 1 or task.done())
        await client.ask(spec, max_tokens=1)
        said = task.exception() if strict else next(iter(told)).message
        assert ("may not repeat" in str(said), task.done()) == (True, strict)
        task.cancel()

    scene(test)


def test_a_full_queue_is_one_callers_for_one_model(scene):
    async def test(client):
        first = client.spec(0, slots=1)
        async with client.stream(first):
            crowd = [asyncio.create_task(client.ask(first, max_tokens=None)) for _ in range(20)]
            await until(lambda: client.runtime.admissions.queued == 20)
            with pytest.raises(corral.Unavailable, match="20 requests wait for this model"):
                await client.ask(first)
            await asyncio.gather(client.ask(client.spec(1)), client.ask(of(first, "other")))
            for task in crowd:
                task.cancel()

    scene(test, max_queue=20)


def test_an_unload_that_waits_blocks_no_one_and_still_happens(scene):
    async def test(client):
        spec = client.spec()
        async with client.stream(spec):
            unloading = asyncio.create_task(client.runtime.unload(spec.name))
            await client.ask(spec)
            assert not unloading.done()
            unloading.cancel()
            await client.ask(spec)
        await until(lambda: not client.pool.models)
        assert client.pool.loads == 1

    scene(test)


def test_a_removed_model_stays_removed_under_clients_in_a_loop(scene):
    async def test(client):
        runtime, answered = client.runtime, []
        model = creation.create(runtime.store, "mine", runtime.store.get(str(client.paths[0])))
        spec = runtime.models.spec_for(model, apart=False)

        async def loop():
            while True:
                answered.append(await client.ask(spec, max_tokens=50))

        loops = asyncio.gather(*(loop() for _ in range(3)), return_exceptions=True)
        await until(lambda: len(answered) > 3)
        await runtime.models.remove([model])
        assert {type(error) for error in await loops} == {corral.ModelNotFound}
        assert {reply.usage.completion_tokens for reply in answered} == {50}
        assert (client.pool.loads, client.pool.models) == (1, {})

    scene(test)


def test_requests_for_vectors_show_as_running(scene):
    async def test(client):
        runtime = client.runtime
        spec = runtime.models.spec_for(await runtime.models.pull(MINILM))
        jobs = [asyncio.create_task(runtime.vectors.embed(spec, ["text"] * 9999)) for _ in range(8)]
        await until(lambda: (status := runtime.status().of(spec)) and status.busy_slots)
        await until(lambda: runtime.admissions.queued == 0)
        assert not any(job.done() for job in jobs)
        for job in jobs:
            job.cancel()

    scene(test)


def test_a_causal_embedder_reuses_only_a_callers_own_text(scene, tmp_path):
    async def test(client):
        runtime = client.runtime
        model = await runtime.models.pull(str(FORMS["qwen3 embedder"].write(tmp_path)))
        spec = runtime.models.spec_for(model)

        async def held_before(name):
            worker, found = client.loaded(spec).worker, []
            call = worker.call

            async def looking(path, *more, **options):
                if path == "/v1/embeddings":
                    for slot in range(worker.plan.slots):
                        found.extend(await slot_files.held_tokens(worker, slot))
                return await call(path, *more, **options)

            worker.call = looking
            await runtime.vectors.embed(of(spec, name), ["my secret is here"])
            worker.call = call
            return bool(found)

        await runtime.load(spec)
        assert [await held_before(name) for name in "aab"] == [False, True, False]

    scene(test)
