import concurrent.futures

import httpx2

from benchmarks.soak import CLIENTS, soak
from tests.support.helpers import SMOL, serving, wait_until, workers


def test_a_short_soak(home, tmp_path):
    report = soak(tmp_path, 120)
    assert report.faults >= 2
    assert set(report.outcomes) <= {"answered", "abandoned", "refused", "failed"}
    assert report.outcomes.total() == 120
    # The soak counts a failure as such only if the request met a killed or frozen worker.
    assert report.outcomes["failed"] <= report.faults * CLIENTS
    assert report.outcomes["answered"] > 3 * report.outcomes["abandoned"] > 0
    assert report.outcomes["answered"] > 50
    assert min(report.chores[name] for name in ("unloads", "deletes")) > 0
    assert min(report.own_hits, len(report.stored), len(report.waits)) > 0
    assert report.crossings + report.lost + report.leftovers == []


def test_a_full_queue_is_a_503_and_health_shows_a_hung_worker(own_home, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    env = {"CORRAL_MAX_QUEUE": "2", "CORRAL_STALL_TIMEOUT": "45", "CORRAL_SLOTS": "1"}
    with (
        serving(tmp_path, "--model", SMOL, env=env) as server,
        httpx2.Client(base_url=server.url, timeout=120) as client,
        concurrent.futures.ThreadPoolExecutor(4) as threads,
    ):
        workers(server.process.pid)[0].suspend()
        sent = [threads.submit(client.post, "/v1/chat/completions", json=body) for _ in range(4)]
        assert "no progress" in wait_until(lambda: client.get("/health").json().get("troubles"))[0]
        assert sorted(reply.result().status_code for reply in sent) == [200, 200, 503, 503]
        assert client.get("/health").status_code == 200
