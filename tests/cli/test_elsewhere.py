"""The commands, acting on a server that has another home, a key and TLS."""

import json
import time

import pytest
import trustme

from corral.cli import target
from corral.core.errors import InvalidRequest
from tests.store.hub_server import serving_hub
from tests.support.helpers import copy_home, failing, serving, succeeding
from tests.support.tiny import tiny_model


@pytest.fixture(autouse=True)
def _no_flag(monkeypatch):
    monkeypatch.setattr(target, "_flag", None)


@pytest.fixture
def elsewhere(home, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    pair.write_to_path(tmp_path / "pair.pem")
    env = {"CORRAL_HOME": str(copy_home(home, tmp_path / "there")), "CORRAL_API_KEY": "sesame"}
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("acme/tiny", {"t-Q4_0.gguf": tiny_model(tmp_path, "llama").read_bytes()})
        with serving(tmp_path, "--tls-cert", tmp_path / "pair.pem", env=env) as server:
            monkeypatch.setenv("CORRAL_HOME", str(tmp_path / "here"))
            yield server


def test_a_day_on_another_machine(elsewhere, tmp_path, monkeypatch):
    def reported(*arguments):
        return json.loads(succeeding(*arguments, "--json").stdout)

    assert "SSL_CERT_FILE" in failing("--server", elsewhere.url, "ps")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert "needs an API key" in failing("ps", "--server", elsewhere.url)
    succeeding("config", f"server={elsewhere.url}", "api_key=sesame")

    assert [each["reference"] for each in reported("search", "tiny")] == ["acme/tiny"]
    assert "acme/tiny fits" in succeeding("fit", "acme/tiny", "--ctx", "1k").stdout
    assert "acme/tiny is ready" in succeeding("pull", "acme/tiny").stderr
    succeeding("cp", "acme/tiny", "mine")
    assert "nothing" in failing("rm", "mine", "nothing")
    succeeding("rm", "acme/tiny")
    assert {"mine", "acme/tiny"} & {each["name"] for each in reported("ls")} == {"mine"}
    shown = reported("show", "mine")
    assert ("<|im_start|>" in shown["template"], str(tmp_path) in str(shown)) == (True, False)

    # The server pulls what it lacks.
    done = succeeding("run", "acme/tiny", "a", "--max-tokens=3", "--keepalive=2h", "--verbose")
    assert (len(done.stdout.strip()), "3 written" in done.stderr) == (3, True)
    (loaded,) = reported("ps")
    assert 6000 < loaded["expires_at"] - time.time() <= 7200
    succeeding("stop")
    assert "is not loaded" in failing("stop", "acme/tiny")
    assert "corral config MODEL ctx=" in failing("run", "mine", "a", "--ctx=512")
    assert "cannot act on the server" in failing("prune")
    assert reported("list", "--server=local") == []
    assert not (tmp_path / "here/models/blobs").exists()


def test_each_command_obeys_the_server_or_refuses_it(monkeypatch):
    monkeypatch.setenv("CORRAL_SERVER", "http://127.0.0.1:1")
    for command in ("create", "import", "df", "prune", "verify", "engine"):
        with pytest.raises(InvalidRequest, match="--server local"):
            target.choose(None, command)
        target.choose("local", command)
    for command in ("serve", "service", "config"):
        target.choose(None, command)
        with pytest.raises(InvalidRequest, match="takes no --server"):
            target.choose("127.0.0.1:1", command)
    assert "server should be" in failing("--server", "", "rm", "mine")


def test_ollama_host_is_named_where_it_is_not_used(tmp_path):
    env = {"OLLAMA_HOST": "gpu-box:11434", "CORRAL_HOME": str(tmp_path)}
    for command in ("list", "ps"):
        told = succeeding(command, env=env).stderr
        assert ("OLLAMA_HOST is not used" in told, "--server gpu-box:11434" in told) == (True, True)
    assert succeeding("--server", "local", "ps", env=env).stderr == ""


@pytest.mark.parametrize("host", ["0.0.0.0", ":8080", "::", "[::1]:1", "http://LocalHost:11434/"])
def test_an_ollama_host_that_is_this_machine_is_no_news(host, monkeypatch, capsys):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert target.server.__wrapped__() is None
    assert capsys.readouterr().err == ""
