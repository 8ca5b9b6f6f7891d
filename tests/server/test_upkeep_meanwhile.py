"""A server goes on while its store is large, is pruned, or has no room left."""

import asyncio
import gc
import json
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import httpx2
import ollama
import pytest

from corral.core.configuration.config import Config
from corral.runtime.runtime import Runtime
from corral.server.http.app import App
from corral.server.service import Service
from corral.store.local import creation, disk
from corral.store.references import parse_name
from corral.store.store import Store
from tests.store.scorers import FORMS
from tests.support import helpers
from tests.support.helpers import ENDLESS, SMOL, program, serving, succeeding, wait_until, workers
from tests.support.tiny import tiny_model


async def exchange(app, method, path, body):
    """The status and the parts of the answer, with no client's work on the loop."""
    unread, sent = asyncio.Queue(), []
    unread.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message.get("status") or message["body"])

    scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
    await app(scope, unread.get, send)
    return sent


def test_the_event_loop_turns_with_5000_models_and_50000_texts(own_home, tmp_path):
    """Lag is counted in this process's CPU time, which the machine's load does not change."""
    store = Store(own_home)
    model = store.pull(str(FORMS["xlm-roberta embedder"].write(tmp_path)))
    for name in map("acme/model-{}".format, range(5000)):
        path = store.disk._manifest_path(parse_name(name).key)
        path.write_bytes(replace(model.manifest, name=name).encode())
    many = {"model": "acme/model-1", "input": ["a"] * 50_000}
    requests = [
        ("POST", "/v1/embeddings", many | {"input": "The first request imports much."}),
        ("POST", "/v1/embeddings", {"model": "acme/modle-77", "input": "a"}),
        ("GET", "/api/tags", {}),
        ("GET", "/_corral/models", {}),
        ("POST", "/v1/embeddings", many),
    ]
    bodies = [json.dumps(body).encode() for *_, body in requests]

    async def main():
        app, found = App(Service(runtime := Runtime(Config(own_home), bounded=True))), []
        for (method, path, _), body in zip(requests, bodies, strict=True):
            task, lag = asyncio.create_task(exchange(app, method, path, body)), 0
            while not task.done():
                before = time.process_time()
                await asyncio.sleep(0.002)
                lag = max(lag, time.process_time() - before)
            found.append((task.result(), lag))
        await runtime.close()
        return found[1:]

    gc.collect()
    gc.freeze()
    try:
        answers, lags = zip(*asyncio.run(main()), strict=True)
    finally:
        gc.unfreeze()
    assert [answer[0] for answer in answers] == [404, 200, 200, 200]
    assert b"Did you mean acme/model-77?" in answers[0][1]
    assert [row["index"] for row in json.loads(b"".join(answers[3][1:]))["data"]] == [
        *range(50_000)
    ]
    assert max(lags) < 0.15, lags


def test_an_upload_outlasts_a_prune_for_a_day(own_home, tmp_path, monkeypatch):
    with serving(tmp_path) as server:
        llama = ollama.Client(server.url)
        used, unused = (llama.create_blob(tiny_model(tmp_path, k)) for k in ("llama", "gemma3"))
        succeeding("prune")
        llama.create("made", files={"m.gguf": used})
        llama.delete("made")
    store = Store(own_home)
    assert [store.disk.blob_path(each).exists() for each in (used, unused)] == [False, True]
    monkeypatch.setattr(disk, "_UPLOAD_SECONDS", 0)
    store.disk.prune()
    assert list(own_home.glob(f"models/blobs/*{unused[7:]}*")) == []


@pytest.fixture
def weights(own_home):
    """A file that no other model names, and that no other test's worker holds."""
    store = Store(own_home)
    store.unlist([model for model in store.models() if model.name != SMOL])
    path = store.get(SMOL).weights[0]
    Path(shutil.copy2(path, own_home)).replace(path)
    return path


def test_a_delete_goes_on_after_its_caller_has_left(weights, tmp_path):
    body = {"model": SMOL, "prompt": "Hi", "stream": True}
    with serving(tmp_path) as server, httpx2.Client(base_url=server.url, timeout=60) as http:
        with http.stream("POST", "/v1/completions", json=body | ENDLESS) as running:
            next(lines := running.iter_lines())
            with pytest.raises(httpx2.TimeoutException):
                http.request("DELETE", "/api/delete", json={"model": SMOL}, timeout=0.5)
            wait_until(lambda: not http.get("/api/tags").json()["models"])
            assert http.post("/v1/completions", json=body).status_code == 404
            assert not any('"error"' in next(lines) for _ in range(200))
        wait_until(lambda: not workers(server.process.pid) and not weights.exists())


def test_a_model_that_another_process_removes_is_unloaded_and_deleted(weights, tmp_path):
    with serving(tmp_path, "--model", SMOL) as server:
        succeeding("rm", SMOL)
        wait_until(lambda: not workers(server.process.pid) and not weights.exists())


# It mounts a small disk where only the server sees it, moves the home there, and fills it.
ON_A_FULL_DISK = """
mount -t tmpfs -o size=64m none "$CORRAL_HOME" && cp -a "$FROM/." "$CORRAL_HOME" && mkdir "$TMPDIR"
cat /dev/zero > "$CORRAL_HOME/filler" 2> /dev/null
exec "$@"
"""


def test_a_full_disk_still_serves_its_models(tmp_path, monkeypatch):
    if subprocess.run([program("unshare"), "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    store = Store(stock := tmp_path / "stock")
    creation.create(store, "mine", store.get(str(tiny_model(tmp_path, "llama"))))
    (full := tmp_path / "full").mkdir()
    env = {"FROM": str(stock), "CORRAL_HOME": str(full), "TMPDIR": str(full / "tmp")}
    command = ["unshare", "-rm", "sh", "-c", ON_A_FULL_DISK, "sh", *helpers.COMMAND]
    monkeypatch.setattr(helpers, "COMMAND", command)
    with serving(tmp_path, "--model", "mine", env=env) as server:
        body = {"input": "Hi " * 50, "max_output_tokens": 3}
        answer = httpx2.post(f"{server.url}/v1/responses", json=body, timeout=60).json()
    assert (answer["usage"]["output_tokens"], answer["store"]) == (3, False)
