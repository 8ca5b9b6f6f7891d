"""What is refused must be refused for the right reason, and cheaply."""

import asyncio
import json
import resource
import threading

import httpx2
import pytest

from benchmarks.bad_input import Probe
from corral.core.configuration.config import Config
from corral.engine.builds import forecast
from corral.engine.builds.engines import Engines
from corral.engine.gpu.devices import Devices
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.runtime import Runtime
from corral.server.http.app import App
from corral.server.service import Service
from corral.store.local.disk import Disk
from tests.runtime.cache.test_prefix_cache import files, put, run
from tests.server.bad_bodies import CHAT, COSTLY, HELLO, HERE, OVER_LIMIT, asking, listed
from tests.support.helpers import MINILM, SMOL, serving, succeeding, workers
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def probe(server):
    return Probe(server)


@pytest.mark.parametrize("name", OVER_LIMIT | COSTLY)
def test_a_refusal_names_its_cause_and_takes_little_memory(probe, name):
    kind = (OVER_LIMIT | COSTLY)[name]
    cost = probe.send(kind.route, kind.build(kind.count + (name in OVER_LIMIT)))
    assert cost.status in (400, 413, 422)
    assert kind.cause in cost.answer
    assert cost.is_small, cost


@pytest.mark.parametrize(
    ("route", "field", "item", "count"),
    [(CHAT, "messages", HELLO, 10**6), ("/v1/completions", "prompt", 1, 8 * 10**6)],
)
def test_a_huge_list_is_refused_before_it_is_parsed(probe, route, field, item, count):
    cost = probe.send(route, listed({field: HERE}, item)(count))
    assert (cost.status, "which is the limit" in cost.answer) == (400, True)
    assert cost.growth_bytes < cost.body_bytes


@pytest.mark.parametrize(
    ("route", "fields", "place"),
    [
        ("/v1/embeddings", {"input": ["a", "b", None]}, "input.2"),
        ("/v1/embeddings", {"input": [[1], [2, None]]}, "input.1.1"),
        ("/api/embed", {"input": ["a", None]}, "input.1"),
        ("/embedding", {"content": [1, 2, 3, None]}, "content.3"),
        ("/v1/rerank", {"query": "a", "documents": ["a", "b", 3]}, "documents.2"),
    ],
)
def test_the_first_bad_item_of_a_list_is_named(http, route, fields, place):
    response = http.post(route, json={"model": MINILM, **fields})
    assert (response.status_code, f"{place} " in response.text) == (400, True), response.text


def test_json_inside_a_string_is_counted_too(http):
    huge = json.dumps({"a": [[]] * 400_000})
    call = {"id": "a", "type": "function", "function": {"name": "a", "arguments": huge}}
    messages = [
        HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "b"},
    ]
    assert "The JSON in tool_calls holds" in http.post(CHAT, json={"messages": messages}).text
    ask = {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": huge}}}
    assert "The JSON in grammar holds" in http.post("/generate", json=ask).text


def test_a_refusal_does_not_echo_a_huge_value(http):
    huge = "1" * 1_000_000
    for route, fields in [
        (CHAT, asking("a", model=huge)),
        (CHAT, asking("a", **{huge: 1})),
        (CHAT, {"messages": [{"role": huge, "content": "a"}]}),
        (CHAT, asking("a", tool_choice={"type": "function", "function": {"name": huge}})),
        ("/api/generate", {"model": SMOL, "prompt": "a", "keep_alive": f"{huge}x"}),
    ]:
        response = http.post(route, json=fields)
        assert response.status_code in (400, 404)
        assert len(response.content) < 5000


def test_listings_leave_the_event_loop_free(home, monkeypatch):
    threads, entries = [], Disk.entries

    def noted(self):
        threads.append(threading.current_thread())
        return entries(self)

    async def list_all():
        transport = httpx2.ASGITransport(App(Service(Runtime(Config(home)))))
        async with httpx2.AsyncClient(transport=transport, base_url="http://a") as client:
            for route, headers in [
                ("/v1/models", {}),
                ("/v1/models", {"anthropic-version": "2023-06-01"}),
                ("/api/tags", {}),
                ("/models", {}),
                ("/engines/v1/models", {}),
                ("/engines/_configure", {}),
                ("/engines/df", {}),
            ]:
                threads.clear()
                assert (await client.get(route, headers=headers)).status_code == 200
                assert threads, route
                assert threading.current_thread() not in threads, route

    monkeypatch.setattr(Disk, "entries", noted)
    asyncio.run(list_all())


def test_engine_probes_leave_the_event_loop_free(home, tmp_path, monkeypatch):
    threads = {}

    def watch(owner, name):
        def noted(*arguments, **options):
            threads.setdefault(name, set()).add(threading.current_thread())
            return probe(*arguments, **options)

        probe = getattr(owner, name)
        monkeypatch.setattr(owner, name, noted)

    async def load(runtime):
        try:
            model = await runtime.models.obtain(str(tiny_model(tmp_path, "llama", layers=1)))
            await runtime.load(runtime.models.spec_for(model))
        finally:
            await runtime.close()

    probes = {"chain": Engines, "describe_cpu": forecast, "gpus": Devices}
    for name, owner in probes.items():
        watch(owner, name)
    asyncio.run(load(Runtime(Config(home))))
    assert threads.keys() == probes.keys()
    assert not any(threading.current_thread() in used for used in threads.values()), threads


def test_a_server_outlives_a_typo_in_its_settings_and_a_full_disk(own_home, tmp_path):
    (config := own_home / "config.toml").write_text("max_tokens = 3")
    with (
        serving(tmp_path, "--model", tiny_model(tmp_path, "llama", layers=1)) as server,
        httpx2.Client(base_url=server.url, timeout=60) as http,
    ):
        for content, tokens in [("max_tokns = 5", 3), ("max_tokens = = 5", 3), ("max_tokens=4", 4)]:
            config.write_text(content)
            for _ in range(2):
                answer = http.post(CHAT, json=asking("Hi")).json()
                assert answer["usage"]["completion_tokens"] == tokens
        warnings = [line for line in server.log.read_text().splitlines() if "last good" in line]
        assert len(warnings) == 2
        assert "line 1: max_tokns is not supported. Did you mean max_tokens?" in warnings[0]

        # The ids of a character's several tokens can only be read from a saved slot.
        ask = {"prompt": "a", "grammar": 'root ::= "éa"', "n_probs": 1, "n_predict": 8}
        (worker,) = workers(server.process.pid)
        usual = worker.rlimit(resource.RLIMIT_FSIZE)
        for room_bytes in (0, 64):
            worker.rlimit(resource.RLIMIT_FSIZE, (room_bytes, usual[1]))
            refused = http.post("/completion", json=ask)
            assert (refused.status_code, "disk may be full" in refused.text) == (507, True)
            assert str(own_home) not in refused.text
        worker.rlimit(resource.RLIMIT_FSIZE, usual)
        assert http.post("/completion", json=ask).json()["content"] == "éa"


def test_a_lowered_cache_size_holds_from_a_servers_start_or_a_load(own_home, tmp_path):
    cache = PrefixCache(own_home, 1000)
    for start in range(4):
        put(cache, run(start))
    with serving(tmp_path, env={"CORRAL_CACHE_SIZE": "250"}):
        assert len(files(cache)) == 2
    tiny = tiny_model(tmp_path, "llama", layers=1)
    succeeding("run", tiny, "Hi", "--max-tokens", 1, env={"CORRAL_CACHE_SIZE": "0"})
    assert not files(cache)
