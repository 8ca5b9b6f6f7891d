"""A key is a caller: what it may do, and that it learns nothing of the others."""

import hashlib
import re
from pathlib import Path

import httpx2
import pytest

from corral.core.types.callers import Caller, caching_for
from corral.core.types.request import Regex
from corral.grammar import bind
from corral.library.remote import discovery
from corral.server.http.dialect import Dialect
from corral.server.http.routes import ROUTES
from tests.support.helpers import SMOL, copy_home, serving

KEYS = ("key-of-the-owner", "key-of-a-guest")
NOTES = "These are the notes of the day, which are only for me. " * 12
PAGE, NAMED = {"origin": "http://localhost:8888"}, {"origin": "http://localhost:3000"}


@pytest.fixture(scope="module")
def env(home, tmp_path_factory):
    own = copy_home(home, tmp_path_factory.mktemp("callers") / "home")
    return {"CORRAL_HOME": str(own), "CORRAL_ALLOW_ORIGINS": NAMED["origin"]}


@pytest.fixture(scope="module")
def shared(env, tmp_path_factory):
    keyed = env | {"CORRAL_API_KEY": ",".join(KEYS)}
    with serving(tmp_path_factory.mktemp("log"), "--model", SMOL, env=keyed) as running:
        yield running


def client(server, key):
    return httpx2.Client(base_url=server.url, headers={"x-api-key": key}, timeout=60)


@pytest.fixture
def owner(shared):
    with client(shared, KEYS[0]) as http:
        yield http


@pytest.fixture
def guest(shared):
    with client(shared, KEYS[1]) as http:
        yield http


def cached(http, prompt, **fields):
    answer = http.post("/completion", json={"prompt": prompt, "n_predict": 1, **fields})
    return answer.json()["timings"]["cache_n"]


def test_guessing_a_pin_works_only_with_its_own_key(owner, guest):
    def best_digits(http, start):
        counts = {digit: cached(http, f"{start}{digit} or not?") for digit in "0123456789"}
        return [digit for digit in "123456789" if counts[digit] > min(map(counts.get, "123456789"))]

    start = f"PIN. {NOTES} My PIN is "
    cached(owner, f"{start}739184")
    assert cached(guest, f"{start}739184") == 0
    cached(owner, f"Again. {start}739184")
    assert best_digits(guest, f"Again. {start}") == []
    assert cached(owner, f"{start}739184") > 100


def test_prefixes_on_the_disk_stay_with_their_key_in_any_order_of_keys(own_home, tmp_path):
    with serving(tmp_path, "--model", SMOL, env={"CORRAL_API_KEY": ",".join(KEYS)}) as server:
        cached(client(server, KEYS[0]), NOTES)
        client(server, KEYS[0]).post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1})
    with serving(tmp_path, "--model", SMOL, env={"CORRAL_API_KEY": ",".join(KEYS[::-1])}) as server:
        assert [cached(client(server, key), NOTES) > 0 for key in KEYS[::-1]] == [False, True]
    written = [*own_home.glob("cache/prefixes-*/*"), *own_home.glob("responses/*")]
    traces = [KEYS[0].encode(), hashlib.sha256(KEYS[0].encode()).hexdigest()[:32].encode()]
    assert len(written) > 2
    assert not any(trace in path.read_bytes() for path in written for trace in traces)


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


ONE = {"options": {"num_predict": 1}, "stream": False}
WRITERS = {
    "/v1/chat/completions": lambda text: chat(text) | {"max_tokens": 1},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/messages": lambda text: chat(text) | {"max_tokens": 1},
    "/api/chat": lambda text: chat(text) | ONE,
    "/api/generate": lambda text: {"prompt": text} | ONE,
    "/completion": lambda text: {"prompt": text, "n_predict": 1},
    "/generate": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 1}},
    "/generate_stream": lambda text: {"inputs": text, "parameters": {"max_new_tokens": 1}},
}


@pytest.mark.parametrize("path", WRITERS)
def test_every_route_takes_a_salt_and_can_keep_out_of_the_cache(guest, path):
    def hits(**fields):
        body = WRITERS[path](f"{path} {NOTES}")
        group = body.get("options", body.get("parameters", {})) if "cache_salt" in fields else None
        body = body | fields
        if group and fields["cache_salt"] == "bob":
            name = "options" if "options" in body else "parameters"
            body[name] = group | {"cache_salt": body.pop("cache_salt")}
        before = guest.get("/_corral/status").json()["tokens"]["cached"]
        answer = guest.post(path, json=body)
        assert (answer.status_code, answer.headers.get("x-corral-notices")) == (200, None)
        return guest.get("/_corral/status").json()["tokens"]["cached"] - before > 100

    assert [hits(cache=False), hits(), hits(cache=False)] == [False] * 3
    assert [hits(cache_salt=salt) for salt in ("ann", "bob", "bob")] == [False, False, True]
    assert hits()


def test_a_compiled_grammar_is_not_found_by_another_caller():
    def bound(caller):
        with caching_for(caller):
            return bind(Regex("739184"))

    assert bound(Caller("a")) is bound(Caller("a"))
    assert bound(Caller("a")) is not bound(Caller("b"))


def test_a_stored_response_and_its_items_are_their_keys(owner, guest):
    ask = {"input": "Hi", "max_output_tokens": 1}
    made = owner.post("/v1/responses", json=ask).json()
    path, references = f"/v1/responses/{made['id']}", [made["output"][0]["id"], f"{made['id']}_0"]
    hi = chat("Hi")["messages"]
    tries = [
        lambda http: http.get(path),
        lambda http: http.get(f"{path}/input_items"),
        lambda http: http.post("/v1/responses", json=ask | {"previous_response_id": made["id"]}),
        lambda http: http.post(
            "/responses/input_tokens", json={"input": [*hi, {"id": references[0]}]}
        ),
        lambda http: http.post("/responses/input_tokens", json={"input": [{"id": references[1]}]}),
        lambda http: http.delete(path),
    ]
    assert [attempt(guest).status_code for attempt in tries] == [404] * 6
    assert [attempt(owner).status_code for attempt in tries] == [200] * 6


def test_the_status_shows_a_key_only_its_own_requests(owner, guest):
    before = guest.get("/_corral/status").json()
    owner.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1, "merger_with_acme": 1})
    after = guest.get("/_corral/status").json()
    assert "merger_with_acme" in owner.get("/_corral/status").text
    assert (after["notices"], after["tokens"]) == (before["notices"], before["tokens"])


def test_a_route_must_declare_its_right():
    with pytest.raises(TypeError, match="right"):
        Dialect("new", print).route("GET", "/new")
    assert {route.right for route in ROUTES} == {"none", "use", "manage", "destroy"}
    changes = r"pull|push|create|copy|tag$|repackage|delete|remove|purge|blobs|unload|stop|metrics"
    for route in ROUTES:
        if re.search(changes, route.path) or (route.method, route.path[-5:]) == ("POST", "igure"):
            assert route.right in ("manage", "destroy"), route.path


@pytest.mark.parametrize("right", ["manage", "destroy"])
def test_rights_are_checked_on_every_route(owner, guest, right):
    for route in (route for route in ROUTES if route.right == right):
        path, tar = re.sub(r"{.*}", "absent", route.path), {"content-type": "application/x-tar"}
        refused = guest.request(route.method, path, headers=tar)
        assert refused.status_code == 403, path
        assert "owner's key" in refused.text or route.method == "HEAD"
        if right == "destroy":
            assert "allow_origins" in owner.request(route.method, path, headers=PAGE).text, path
    assert guest.get("/api/tags").json()["models"]


def test_a_guest_neither_unloads_nor_configures_on_the_way(owner, guest):
    before = owner.get("/_corral/status").json()["loaded"][0]["pid"]
    assert guest.post("/api/generate", json={"keep_alive": 0}).status_code == 403
    body = {"prompt": "Hi", "keep_alive": 0, "options": {"num_predict": 1, "num_thread": 1}}
    told = guest.post("/api/generate", json=body).headers["x-corral-notices"]
    assert re.findall(r"configures a model: (\w+)", told) == ["keep_alive", "threads"]
    cached(guest, "Hi")
    assert owner.get("/_corral/status").json()["loaded"][0]["pid"] == before


def test_the_programs_of_the_servers_own_user_are_the_owner(shared, env, owner):
    cached(owner, f"Mine. {NOTES}")
    with client(shared, discovery.find(Path(env["CORRAL_HOME"])).token) as local:
        assert (local.get("/metrics").status_code, cached(local, f"Mine. {NOTES}") > 0) == (
            200,
            True,
        )


def test_a_page_on_another_port_adds_models_but_destroys_none(own_home, tmp_path):
    with serving(tmp_path, env={"CORRAL_ALLOW_ORIGINS": NAMED["origin"]}) as server:

        def status(headers, method, path, **body):
            return httpx2.request(method, server.url + path, json=body, headers=headers).status_code

        def harms(headers):
            return [
                status(headers, "POST", "/api/copy", source=SMOL, destination="Mine:latest"),
                status(
                    headers, "POST", "/api/create", model="mine", stream=False, **{"from": SMOL}
                ),
                status(headers, "POST", f"/models/{SMOL}/repackage", target="mine"),
                status(headers, "POST", "/api/pull", model="mine", stream=False),
                status(headers, "DELETE", "/api/delete", model="mine"),
            ]

        for trusted in (NAMED, {"origin": server.url}, {}):
            assert status(PAGE, "POST", "/api/copy", source=SMOL, destination="mine") == 200
            assert harms(PAGE) == harms({"origin": "app://obsidian.md"}) == [403] * 5
            assert harms(trusted) == [200, 200, 201, 200, 200]
