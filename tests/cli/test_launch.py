"""`corral launch`, with a stand-in for each agent that reads its settings as the real one does."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

from corral.library.remote import discovery
from tests.support.helpers import COMMAND, MINILM, SMOL, failing, succeeding
from tests.support.tiny import tiny_model

# It reports how it was started, and leaves with the status that it is sent.
AGENT = f"""#!{sys.executable} -IS
import json, os, sys
files = {{word: open(word).read() for word in sys.argv[1:] if word.endswith(".json")}}
print(json.dumps([sys.argv[1:], dict(os.environ), files]), flush=True)
sys.exit(int(sys.stdin.read() or 0))
"""
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture(autouse=True)
def _agents(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in ("claude", "codex", "opencode"):
        (folder / name).write_text(AGENT)
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def launched(server, *arguments, **options):
    done = succeeding("--server", server.url, "launch", *arguments, **options)
    assert "a context of only 8,192 tokens" in done.stderr
    return json.loads(done.stdout)


def test_claude(server):
    theirs = {"ANTHROPIC_API_KEY": "for-the-cloud", "CLAUDE_CODE_USE_BEDROCK": "1"}
    flags, env, files = launched(
        server, "claude", "--", "--server=x", "--help", env=theirs | {"CORRAL_API_KEY": "sesame"}
    )
    assert flags[2:] == ["--model", SMOL, "--server=x", "--help"]
    # Only these settings outrank a token in the user's own settings file.
    settings = json.loads(files[flags[1]])["env"]
    assert settings.items() <= env.items()
    assert (settings["ANTHROPIC_AUTH_TOKEN"], Path(flags[1]).exists()) == ("sesame", False)
    assert [env[name] for name in theirs] == ["", ""]
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "8192"
    reach = {"base_url": env["ANTHROPIC_BASE_URL"], "auth_token": env["ANTHROPIC_AUTH_TOKEN"]}
    with anthropic.Anthropic(**reach) as client:
        small = env["ANTHROPIC_DEFAULT_HAIKU_MODEL"]
        assert client.messages.create(model=small, messages=HELLO, max_tokens=1).content


def test_codex(server):
    flags, env, _ = launched(server, "codex", env={"CORRAL_API_KEY": "sesame"})
    config = tomllib.loads("\n".join(flags[1::2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model_context_window"], "sesame" in str(flags)) == (8192, False)
    assert env[provider["env_key"]] == "sesame"
    with openai.OpenAI(base_url=provider["base_url"], api_key="sesame") as client:
        assert client.responses.create(model=config["model"], input="Hi", max_output_tokens=1).id


def test_opencode(server):
    _, env, _ = launched(server, "opencode", env={"OPENCODE_CONFIG_CONTENT": '{"share": "manual"}'})
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    name, _, model = config["model"].partition("/")
    provider = config["provider"][name]
    assert config["enabled_providers"] == [name]
    assert (config["share"], provider["models"][model]["limit"]["context"]) == ("manual", 8192)
    with openai.OpenAI(base_url=provider["options"]["baseURL"], api_key="none") as client:
        assert client.chat.completions.create(model=model, messages=HELLO, max_tokens=1).choices


def test_a_server_is_started_and_outlasts_all_but_the_last_agent(own_home, tmp_path):
    succeeding("cp", tiny_model(tmp_path, "llama", layers=1), "tiny")
    command = [*COMMAND, "launch", "claude", "--model", "tiny"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first:
        url = json.loads(first.stdout.readline())[1]["ANTHROPIC_BASE_URL"]
        with subprocess.Popen(command, **pipes) as second:
            assert json.loads(second.stdout.readline())[1]["ANTHROPIC_BASE_URL"] == url
            first.communicate("7")
            assert (first.returncode, httpx2.get(f"{url}/health").status_code) == (7, 200)
            second.terminate()
            assert second.wait() == 143
    assert discovery.find(own_home) is None


def test_what_cannot_be_launched(server, tmp_path):
    assert "cannot chat" in failing("--server", server.url, "launch", "codex", "--model", MINILM)
    assert "Install Codex" in failing("launch", "codex", env={"PATH": str(tmp_path)})
