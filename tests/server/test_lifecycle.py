import json

import httpx2
import openai
import pytest

from corral.store.oci.names import Digest
from tests.server.samples import QUESTION
from tests.support.helpers import (
    SMOL,
    corral_cli,
    is_gone,
    serving,
    succeeding,
    wait_until,
    workers,
)
from tests.support.tiny import tiny_model


def story(server, tokens):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    stream = client.chat.completions.create(
        model=SMOL,
        messages=[{"role": "user", "content": "Tell a story"}],
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    next(stream)
    return stream


def test_sigterm_refuses_new_work_and_drains(own_home, tmp_path):
    with serving(tmp_path) as server:
        stream = story(server, 40)
        (child,) = workers(server.process.pid)
        child.suspend()
        server.process.terminate()
        wait_until(lambda: httpx2.get(f"{server.url}/health").status_code == 503)
        body = {"model": SMOL, "messages": [{"role": "user", "content": "Hi"}]}
        assert httpx2.post(f"{server.url}/v1/chat/completions", json=body).status_code == 503
        child.resume()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait() == 0
        assert is_gone(child)


def test_what_outlasts_the_drain_gets_an_error_event(own_home, tmp_path):
    with serving(tmp_path, env={"CORRAL_DRAIN_TIMEOUT": "0"}) as server:
        stream = story(server, 3000)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)


def test_a_taken_port(server, own_home):
    done = corral_cli("serve", "--port", server.url.rpartition(":")[2])
    assert done.returncode == 1
    assert "is taken" in done.stderr


CHAT = {"messages": QUESTION, "stream": True}
# For each stream: its request, its heartbeat, and what marks its error.
STREAMS = {
    "/v1/chat/completions": (CHAT, ": keep-alive", '"server_error"'),
    "/v1/responses": ({"input": "a", "stream": True}, "response.in_progress", '"response.failed"'),
    "/v1/messages": (CHAT, "event: ping", '"api_error"'),
    "/api/chat": (CHAT, '"content":""},"done":false', '{"error":"'),
    "/generate_stream": ({"inputs": "a"}, ": keep-alive", '"error_type":"generation"'),
    "/completion": ({"prompt": "a", "stream": True}, ": keep-alive", '"code":500'),
}


def test_each_stream_beats_in_a_silence_and_ends_with_its_own_error(own_home, tmp_path):
    path, env = tiny_model(tmp_path, "llama", layers=1), {"CORRAL_HEARTBEAT": "0.05"}
    with serving(tmp_path, "--model", path, env=env) as server:
        for route, (body, heartbeat, error) in STREAMS.items():
            with httpx2.stream("POST", server.url + route, json=body, timeout=60) as response:
                lines = filter(None, response.iter_lines())
                # Only a request that has begun to write dies with its worker.
                for _ in range(12):
                    next(line for line in lines if heartbeat not in line and "ping" not in line)
                (child,) = workers(server.process.pid)
                child.suspend()
                assert any(heartbeat in line for line in lines)
                child.kill()
                assert error in list(lines)[-1]
            httpx2.post(
                f"{server.url}/completion", json={"prompt": "a", "n_predict": 1}, timeout=60
            )
        assert "corral_worker_crashes_total 6.0" in httpx2.get(f"{server.url}/metrics").text


def test_the_log_has_ids_and_no_prompts(server, http):
    ask = {"prompt": "A secret", "n_predict": 2}
    response = http.post("/completion", json=ask, headers={"x-request-id": "mine-1"})
    assert response.headers["x-request-id"] == "mine-1"
    wait_until(lambda: "mine-1 POST /completion 200" in server.log.read_text())
    assert "secret" not in server.log.read_text()
    metrics = http.get("/metrics").text
    for name in ("time_to_first_token_seconds_count", "cached_tokens_total", "model_ram_bytes"):
        assert f'corral_{name}{{model="{SMOL}"}}' in metrics


def test_the_command_line_uses_the_homes_server(server, server_home):
    env, before = {"CORRAL_HOME": str(server_home)}, server.log.read_text().count("/_corral/gen")
    done = succeeding("run", "tiny", "a", "--max-tokens", "3", "--logprobs", "2", env=env)
    assert [len(token["alternatives"]) for token in json.loads(done.stdout)["tokens"]] == [2] * 3
    assert server.log.read_text().count("/_corral/gen") == before + 1
    refused = corral_cli("run", SMOL, "word " * 9000, env=env)
    assert (refused.returncode, "9031 tokens" in refused.stderr) == (1, True)


def test_ollamas_models_and_variables_are_taken_over(own_home, tmp_path):
    def blob(content):
        digest = Digest.of(content)
        (root / "blobs" / f"sha256-{digest.hex}").write_bytes(content)
        return {"digest": digest, "size": len(content)}

    root = tmp_path / "ollama"
    (root / "blobs").mkdir(parents=True)
    (folder := root / "manifests/registry.ollama.ai/library/kept").mkdir(parents=True)
    weights = blob(tiny_model(tmp_path, "llama", layers=1).read_bytes())
    manifest = {
        "schemaVersion": 2,
        "config": blob(b"{}") | {"mediaType": "application/vnd.docker.container.image.v1+json"},
        "layers": [weights | {"mediaType": "application/vnd.ollama.image.model"}],
    }
    (folder / "latest").write_text(json.dumps(manifest))
    env = {"OLLAMA_MODELS": str(root), "OLLAMA_ORIGINS": "https://*.example"}
    for expected in (200, 404):
        with serving(tmp_path, env=env) as server:
            ask = {"json": {"model": "kept"}, "headers": {"origin": "https://app.example"}}
            assert (
                httpx2.request("DELETE", f"{server.url}/api/delete", **ask).status_code == expected
            )
