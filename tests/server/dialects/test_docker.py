import html
import json

import pytest

from tests.server.samples import QUESTION, STRICT
from tests.support.helpers import SMOL, wait_until


def running(http):
    return {each["model_name"]: each for each in http.get("/engines/ps").json()}


def test_a_model_is_tagged_pushed_removed_and_pulled(http, registry):
    repository = f"{registry.host}/team/tiny"
    assert (
        http.post("/models/tiny/tag", params={"repo": repository, "tag": "v2"}).status_code == 201
    )
    entry = http.get(f"/models/{repository}:v2").json()
    assert set(entry["tags"]) == {"tiny:latest", f"{repository}:v2"}
    assert entry in http.get("/models").json()
    assert http.delete(f"/models/{entry['id']}").status_code == 409
    pushed = http.post(f"/models/{repository}:v2/push").text.splitlines()
    assert json.loads(html.unescape(pushed[-1]))["type"] == "success"
    assert http.delete(f"/models/{repository}:v2").json() == [{"Untagged": f"{repository}:v2"}]
    headers = {"accept": "application/json"}
    pulled = http.post("/models/create", json={"from": f"{repository}:v2"}, headers=headers)
    *steps, last = map(json.loads, pulled.text.splitlines())
    assert (last["type"], steps[-1]["layer"]["current"]) == ("success", steps[-1]["layer"]["size"])
    assert http.delete(f"/models/{repository}:v2").status_code == 200
    assert http.post("/models/create", json={"from": f"{repository}:v9"}).status_code == 404


@pytest.mark.parametrize("prefix", ["/engines", "/engines/llama.cpp", "/exp/vDD4.40/engines"])
def test_inference_under_each_prefix(http, prefix):
    ask = {"model": SMOL, "messages": QUESTION, "max_tokens": 1}
    assert http.post(f"{prefix}/v1/chat/completions", json=ask).json()["choices"]
    assert http.get(f"{prefix}/v1/models").json()["data"][0]["dmr"]["architecture"] == "llama"


def test_configure_takes_typed_settings_and_preloads(http):
    http.post("/models/tiny/repackage", json={"target": "ai/tuned"}).raise_for_status()
    settings = {"context-size": 512, "keep_alive": "60s"}
    assert (
        http.post("/engines/_configure", json={"model": "ai/tuned", **settings}).status_code == 202
    )
    wait_until(lambda: "ai/tuned" in running(http))
    assert http.get("/engines/_configure").json()[0]["Config"] == settings
    assert http.get("/props?model=ai/tuned").json()["default_generation_settings"]["n_ctx"] == 512
    unloaded = http.post("/engines/unload", json={"models": ["ai/tuned"]}).json()
    assert (unloaded, "ai/tuned" in running(http)) == ({"unloaded_runners": 1}, False)
    preload = {"json": {"model": "ai/tuned"}, "headers": {"x-preload-only": "true"}}
    http.post("/engines/v1/chat/completions", **preload).raise_for_status()
    assert running(http)["ai/tuned"]["mode"] == "completion"
    assert http.delete("/models/tuned").status_code == 200


def test_engine_flags_are_never_taken(http):
    body = {"model": "tiny", "runtime-flags": ["--log-file", "a"]}
    response = http.post("/engines/_configure", json=body, headers=STRICT)
    assert (response.status_code, response.text.split()[0]) == (400, "runtime-flags")
    assert (
        "runtime-flags" in http.post("/engines/_configure", json=body).headers["x-corral-notices"]
    )


def test_status_and_disk_use(http):
    assert http.get("/engines/status").json()["llama.cpp"].startswith("Running: ")
    assert http.get("/engines/df").json()["models_disk_usage"] > 10**8
