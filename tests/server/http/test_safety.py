import json
import socket
import ssl

import httpx2
import openai
import psutil
import pytest
import trustme

import corral
from corral.core.errors import InvalidModel
from corral.server.http.problems import Problem
from tests.server.samples import QUESTION, STRICT, notices
from tests.support.helpers import SMOL, failing, serving, succeeding, wait_until
from tests.support.tiny import tiny_model


def test_keys_and_tls(own_home, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trusting := ssl.create_default_context())
    flags = ("--api-key", "one", "--api-key", "two", "--tls-cert", pem)
    with (
        serving(tmp_path, *flags) as server,
        httpx2.Client(base_url=server.url, verify=trusting) as http,
    ):
        for headers in ({"authorization": "Bearer one"}, {"x-api-key": "two", "host": "a.example"}):
            assert http.get("/api/tags", headers=headers).status_code == 200
        for headers in ({}, {"authorization": "Bearer three"}, {"authorization": b"Bearer \xff"}):
            for path in ("/api/tags", "/metrics", "/openapi.json", "/_corral/status", "/nothing"):
                assert http.get(path, headers=headers).status_code == 401
        assert http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert http.post("/", json={"inputs": "a"}).status_code == 401
        assert http.get("/health").status_code == 200
        # The home's own command line needs neither the key nor the authority.
        assert succeeding("tokenize", SMOL, "a").stdout.split()
        assert "/tokenize 200" in server.log.read_text()


def test_a_bind_beyond_loopback_needs_a_key(own_home):
    assert "--no-auth" in failing("serve", "--host", "0.0.0.0", "--port", "0")
    assert "--api-key" in failing("serve", "--port", "0", env={"OLLAMA_HOST": "0.0.0.0"})


def test_a_certificate_that_is_none(own_home, tmp_path):
    (tmp_path / "a.pem").write_text("Hello")
    assert "PEM" in failing("serve", "--port", "0", "--tls-cert", tmp_path / "a.pem")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "rebound.example:11434"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://localhost.other.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "host.docker.internal:11434"}, 200),
        ({"host": "[::1]:11434"}, 200),
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "vscode-webview://abc"}, 200),
    ],
)
def test_hosts_and_origins(http, headers, status):
    response = http.get("/api/tags", headers=headers)
    allowed = headers.get("origin") if status == 200 else None
    assert response.status_code == status
    assert response.headers.get("access-control-allow-origin") == allowed


def test_a_remote_caller_cannot_name_a_path(home, http, gpt, tmp_path):
    path = str(corral.pull(SMOL).path)
    with pytest.raises(openai.NotFoundError):
        gpt.chat.completions.create(model=path, messages=QUESTION)
    for route, body in {
        "/api/show": {"model": path},
        "/api/pull": {"model": path},
        "/api/create": {"model": "a", "from": path},
        "/api/copy": {"source": path, "destination": "a"},
        "/models/create": {"from": path},
        "/_corral/fit": {"model": path},
        "/engines/_configure": {"model": SMOL, "speculative": {"draft_model": path}},
    }.items():
        assert "names no model" in http.post(route, json=body).text
    for key in ("template", "adapters", "projector", "draft"):
        ask = {"model": SMOL, "prompt": "a", "options": {key: path, "num_predict": 1}}
        assert http.post("/api/generate", json=ask, headers=STRICT).status_code == 400
        assert f"unsupported: options.{key}" in notices(http.post("/api/generate", json=ask))


def test_a_remote_caller_sees_no_path(own_home, tmp_path):
    (folder := tmp_path / "my secrets").mkdir()
    path = tiny_model(folder, "llama", layers=1)
    with serving(tmp_path, "--model", path) as server, httpx2.Client(base_url=server.url) as http:
        routes = "/v1/models /api/tags /api/ps /models /engines/ps /props /info /metrics"
        answers = [http.get(route) for route in (*routes.split(), "/_corral/status")]
        answers += [
            http.post("/api/show", json={"model": "tiny-llama:latest"}),
            http.post("/v1/embeddings", json={"input": "a"}),
            http.post("/completion", json={"prompt": "a", "n_predict": 1}),
        ]
        path.unlink()
        answers.append(http.post("/completion", json={"prompt": "a"}))
    for answer in answers:
        assert "tiny-llama" in answer.text
        assert "secrets" not in answer.text
        assert str(tmp_path) not in answer.text


def test_paths_leave_an_error_and_addresses_stay():
    error = InvalidModel(r"/data/a/b.gguf, 'C:\m\c.gguf' and https://host/d/e of owner/repo/f")
    assert Problem.of(error).message == "b.gguf, 'c.gguf' and https://host/d/e of owner/repo/f"


def test_limits(own_home, tmp_path):
    env = {"CORRAL_MAX_BODY": "4MiB", "CORRAL_CLIENT_TIMEOUT": "0.3"}

    def connect(path, length, body):
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", httpx2.URL(server.url).port))
        link.sendall(
            f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n{body}".encode()
        )
        return link

    with serving(tmp_path, "--model", tiny_model(tmp_path, "llama", layers=1), env=env) as server:
        assert httpx2.post(f"{server.url}/api/chat", content=b" " * 5_000_000).status_code == 413
        with connect("/api/chat", 100, "{") as link:
            assert b" 408 " in link.recv(100)
        # The answer is far larger than the sockets' buffers.
        body = json.dumps({"inputs": "a " * 65_000})
        with connect("/tokenize", len(body), body) as link:
            wait_until(lambda: "/tokenize 200" in server.log.read_text())
            ours, own = link.getsockname(), psutil.Process(server.process.pid)
            wait_until(lambda: all(c.raddr != ours for c in own.net_connections()))
