import httpx2
import openai
import pytest

from tests.helpers import SMOL, corral_cli, is_gone, serving, wait_until, workers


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
        stream = story(server, 200)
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
