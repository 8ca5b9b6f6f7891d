"""The pool and its supervision, with real workers on tiny models."""

import asyncio
import concurrent.futures
import json
import logging
import os
import signal
import time

import pytest

import corral
from corral.engine.builds.starting import start_worker
from corral.engine.process.process import OutOfMemory
from corral.planner import defaults
from tests.support.helpers import ENDLESS, SMOL, corral_cli, is_gone, wait_until, worker_of, workers
from tests.support.tiny import tiny_model

SHORT = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [tiny_model(tmp_path_factory.mktemp("tiny"), "llama") for _ in range(3)]


@pytest.fixture
def load(own_home, paths):
    opened = []

    def open_model(number=0, **settings):
        opened.append(corral.load(paths[number], **settings))
        return opened[-1]

    yield open_model
    for model in opened:
        model.__exit__(True)


def pool_of(model):
    return model._async._handle.runtime.pool


def loaded(model):
    return {resident.spec.name for resident in list(pool_of(model).models.values())}


def hold(model):
    """A reply that runs until its worker is sent SIGCONT."""
    stream = model.stream_complete("a", max_tokens=1500, ignore_eos=True)
    next(stream)
    os.kill(worker_of(model).process.pid, signal.SIGSTOP)
    return stream, worker_of(model).process.pid


def test_a_fixed_context_is_the_limit(load):
    model = load(ctx=256)
    with pytest.raises(corral.PromptTooLong, match=r"256 tokens.* 256"):
        model.complete([70] * 256)
    reply = model.complete([70] * 250, ignore_eos=True)
    assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 256)


def test_requests_that_each_fit_all_finish(load):
    model = load(ctx=512, slots=2)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        replies = threads.map(lambda n: model.complete([70 + n] * 500, **SHORT), range(6))
        assert [reply.usage.completion_tokens for reply in replies] == [4] * 6


def test_a_model_loads_once_however_many_ask(own_home, paths):
    async def main():
        models = await asyncio.gather(*(corral.aload(paths[0]) for _ in range(8)))
        loads = models[0]._handle.runtime.pool.loads
        await asyncio.gather(*(model.close() for model in models))
        return loads

    assert asyncio.run(main()) == 1


def test_the_least_recently_used_goes_when_memory_is_short(load, paths, monkeypatch):
    size = corral.fit(paths[0], slots=1, ctx=512).ram_bytes
    monkeypatch.setenv("CORRAL_MEMORY_LIMIT", str(int(size * 2.5) + defaults.MARGIN_BYTES))
    first, _ = load(0, slots=1, ctx=512), load(1, slots=1, ctx=512)
    first.complete("a", **SHORT)
    third = load(2, slots=1, ctx=512)
    assert loaded(first) == {first.name, third.name}


def test_with_room_for_one_the_other_waits_and_nothing_is_cut_or_starved(load, monkeypatch):
    monkeypatch.setenv("CORRAL_MAX_MODELS", "1")
    other, busy = load(1), load(0)
    stream, pid = hold(busy)
    order = []
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        threads.submit(lambda: order.append(other.complete("a", **SHORT) and "other"))
        wait_until(lambda: all(r.draining for r in pool_of(busy).models.values()))
        threads.submit(lambda: order.append(busy.complete("a", **SHORT) and "latecomer"))
        os.kill(pid, signal.SIGCONT)
        assert list(stream)[-1].usage.completion_tokens == 1500
    assert order == ["other", "latecomer"]


def test_keep_alive_counts_from_a_requests_end(load):
    model = load(keep_alive="1s")
    stream, pid = hold(model)
    time.sleep(1.5)
    os.kill(pid, signal.SIGCONT)
    assert list(stream)[-1].finish_reason == "length"
    wait_until(lambda: not loaded(model))
    assert model.complete("a", **SHORT).usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("fault", "cause"), [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "hung")]
)
def test_a_dead_or_hung_worker_fails_only_what_it_was_running(load, monkeypatch, fault, cause):
    monkeypatch.setenv("CORRAL_STALL_TIMEOUT", "20")
    model = load(slots=1)
    stream, pid = hold(model)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        queued = [threads.submit(model.complete, "a", **SHORT) for _ in range(2)]
        wait_until(lambda: sum(r.leases for r in pool_of(model).models.values()) == 3)
        os.kill(pid, fault)
        if fault == signal.SIGSTOP:
            assert "no progress" in wait_until(pool_of(model).troubles)[0]
        with pytest.raises(corral.EngineError, match=cause):
            list(stream)
        assert [reply.result().usage.completion_tokens for reply in queued] == [4, 4]
    assert worker_of(model).process.pid != pid


def test_repeated_crashes_back_off_until_a_reply_gets_through(load):
    model = load()
    pool = pool_of(model)

    def crash():
        model.tokenize("a")
        os.kill(worker_of(model).process.pid, signal.SIGKILL)
        wait_until(lambda: not pool.models)
        return next(iter(pool.crashes.values())).streak

    assert [crash() for _ in range(3)] == [1, 2, 3]
    assert "keeps crashing" in pool.troubles()[0]
    model.complete("a", **SHORT)
    assert crash() == 1


def test_a_load_that_runs_out_of_memory_is_planned_again_smaller(own_home, monkeypatch, caplog):
    start, tried = start_worker, []

    async def short_of_memory(engines, engine, launch):
        tried.append(launch.plan.ram_bytes)
        if len(tried) == 1:
            raise OutOfMemory("injected")
        return await start(engines, engine, launch)

    monkeypatch.setattr("corral.runtime.workers.loader.start_worker", short_of_memory)
    with caplog.at_level(logging.WARNING), corral.load(SMOL) as model:
        assert model.complete("a", **SHORT).usage.completion_tokens == 4
    assert tried[1] < tried[0]
    assert "smaller plan" in caplog.text


def test_ps_stop_and_config_reach_a_running_program(load, paths, own_home):
    (own_home / "config.toml").write_text("# mine\nnative = true\n")
    model = load()
    (child,) = [w for w in workers() if w.pid == worker_of(model).process.pid]
    (row,) = json.loads(corral_cli("ps", "--json").stdout)
    assert (row["model"], row["pid"], row["context"]) == (model.name, child.pid, 16384)
    assert model.name in corral_cli("ps").stdout

    assert corral_cli("stop", paths[0]).returncode == 0
    wait_until(lambda: is_gone(child))
    assert "not loaded" in corral_cli("stop", paths[0]).stderr

    changes = ("CTX=1k", "slots=3", "max_tokens=2", "keep-alive=1h", 'stop=["a","b"]')
    assert corral_cli("config", paths[0], *changes).returncode == 0
    shown = json.loads(corral_cli("config", paths[0], "stop=", "--json").stdout)
    assert shown == {"ctx": "1k", "slots": 3, "max_tokens": 2, "keep_alive": "1h"}
    assert (own_home / "config.toml").read_text().startswith("# mine\nnative = true\n")
    assert load().complete("a", **ENDLESS | {"max_tokens": None}).usage.completion_tokens == 2
    (row,) = json.loads(corral_cli("ps", "--json").stdout)
    assert (row["context"], row["slots"]) == (1024, 3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("slotz=1", "Did you mean slots"),
        ("slots=0", "slots should be"),
        ("kv_type=q3", "kv_type"),
        ("port=1", "holds for all"),
        ("projector=none.gguf", "does not exist"),
    ],
)
def test_config_refuses_by_name_and_writes_nothing(own_home, paths, change, cause):
    done = corral_cli("config", paths[0], "ctx=64", change)
    assert done.returncode == 1
    assert cause in done.stderr
    assert not (own_home / "config.toml").exists()
