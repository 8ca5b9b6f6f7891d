import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import openai
import psutil
import pytest

from corral.runtime.workers import status_files
from tests.cluster.nodes import two_nodes
from tests.server.samples import QUESTION
from tests.support.helpers import SMOL, copy_home, failing, free_port, serving, wait_until

ASK = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 7}
ENDLESS = ASK | {"max_tokens": 3000, "stream": True, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def cluster(home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with two_nodes(copy_home(home, folder / "home")) as (address, env):
        yield address, env, folder


def busy(folder):
    return [status for status in status_files.loaded(folder / "home").values() if status.busy_slots]


def test_two_nodes_route_by_prefix_cancel_and_outlive_a_replica(cluster):
    address, env, folder = cluster
    flags = ("--ray", address, "--replicas", "2", "--model", SMOL, "--api-key", "key")
    flags += ("--api-key", "guest")
    with serving(folder, *flags, env=env) as server:
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0)
        chat = gpt.chat.completions
        assert httpx2.get(f"{server.url}/v1/models").status_code == 401
        refused = httpx2.get(f"{server.url}/api/ps", headers={"x-api-key": "key"})
        assert "/api/ps is about one machine" in refused.json()["error"]
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            gpt.responses.create(model=SMOL, input="a", previous_response_id="resp_1")

        # While one replica is busy, new conversations go to the other. The router hears of each
        # one's models and load a moment late.
        other = chat.create(**ENDLESS | {"messages": [{"role": "user", "content": "A story"}]})
        numbers = itertools.count()

        def goes_elsewhere():
            # Ray counts a request as running until just after its client has the reply.
            time.sleep(0.3)
            new = {"messages": [{"role": "user", "content": f"{next(numbers)}?"}], "max_tokens": 1}
            replica = chat.with_raw_response.create(**ASK | new).headers["x-corral-replica"]
            return replica != other.response.headers["x-corral-replica"]

        wait_until(goes_elsewhere)
        assert sum(goes_elsewhere() for _ in range(8)) >= 7
        first = chat.create(**ASK, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in first)
        own = first.response.headers["x-corral-replica"]
        assert "Paris" in text
        other.close()
        wait_until(lambda: not busy(folder))

        turns = [*QUESTION, {"role": "assistant", "content": text}]
        for number in range(6):
            follow_up = [*turns, {"role": "user", "content": f"And {number}?"}]
            raw = chat.with_raw_response.create(**ASK | {"messages": follow_up, "max_tokens": 1})
            assert raw.headers["x-corral-replica"] == own
            assert raw.parse().usage.prompt_tokens_details.cached_tokens > 37
        guest = gpt.with_options(api_key="guest").chat.completions
        assert guest.create(**ASK).usage.prompt_tokens_details.cached_tokens == 0

        wait_until(lambda: not busy(folder))
        doomed = chat.create(**ENDLESS)
        (status,) = wait_until(lambda: busy(folder))
        psutil.Process(status.pid).parent().kill()
        with pytest.raises(openai.APIError, match="replica that served this request has stopped"):
            list(doomed)
        for _ in range(3):
            assert "Paris" in chat.create(**ASK).choices[0].message.content
    assert server.process.returncode == 0
    wait_until(lambda: not status_files.loaded(folder / "home"))


def test_rays_own_command_deploys_the_application(cluster):
    (address, env, folder), port = cluster, free_port()
    ray_serve = Path(sys.executable).with_name("serve")
    start = [
        "start",
        "--address",
        address,
        "--http-port",
        str(port),
        "--proxy-location",
        "HeadOnly",
    ]
    run = ["run", "--address", address, "--non-blocking", "corral.cluster:app", f"model={SMOL}"]
    for arguments in (start, run):
        subprocess.run(
            [ray_serve, *arguments], check=True, cwd=folder, env=os.environ | env, timeout=300
        )
    gpt = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
    chunks = gpt.chat.completions.create(**ASK, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with gpt.chat.completions.create(**ENDLESS):
        wait_until(lambda: busy(folder))
    wait_until(lambda: not busy(folder))


def test_a_bad_count_of_replicas():
    assert "range such as 1-4" in failing("serve", "--ray", "local", "--replicas", "4-1")
