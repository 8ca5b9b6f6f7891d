"""How a notice reaches the caller and the operator, and what is refused all the same."""

import json
import logging

import httpx2
import pytest
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.parser import text_string_to_metric_families

import corral
from corral.core.checks.notices import Notices
from corral.server.notices import NoticeLog, as_headers
from tests.server.samples import PLACE, QUESTION, STRICT, notices
from tests.support.helpers import FRANCE, MINILM, copy_home, serving

CHAT = "/v1/chat/completions"
ASK = {"model": "tiny", "messages": QUESTION, "max_tokens": 1}
BRIEF = {"model": "tiny", "options": {"num_predict": 1}}
ROUTES = {
    CHAT: ASK,
    "/engines/v1/chat/completions": ASK,
    "/v1/completions": {"model": "tiny", "prompt": "a", "max_tokens": 1},
    "/v1/responses": {"model": "tiny", "input": "a", "max_output_tokens": 1},
    "/v1/messages": ASK,
    "/api/chat": BRIEF | {"messages": QUESTION},
    "/api/generate": BRIEF | {"prompt": "a"},
    "/completion": {"model": "tiny", "prompt": "a", "n_predict": 1},
    "/": {"inputs": "a", "parameters": {"max_new_tokens": 1}},
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_dialect_names_an_unknown_field(http, route):
    for stream in (False, True):
        ask = ROUTES[route] | {"stream": stream}
        assert "x-corral-notices" not in http.post(route, json=ask | {"warp": None}).headers
        assert notices(http.post(route, json=ask | {"warp": 9})) == "Ignored as unsupported: warp."
    refusal = http.post(route, json=ask | {"warp": 9}, headers=STRICT)
    assert (refusal.is_client_error, "warp is not supported" in refusal.text) == (True, True)


def test_routes_that_generate_nothing_do_so_too(http):
    assert "warp" in notices(http.post("/api/embed", json={"model": MINILM, "warp": 9}))
    assert "warp" in notices(http.post("/api/show", json={"model": MINILM, "warp": 9}))


def test_a_notice_has_the_fields_path_and_a_likely_spelling(http):
    ask = ASK | {"temprature": 0, "stream_options": {"warp": 9}, "modalities": ["audio"]}
    assert notices(http.post(CHAT, json=ask)) == (
        "Ignored as unsupported: temprature (did you mean temperature?), stream_options.warp, "
        "modalities."
    )


@pytest.mark.parametrize(
    ("route", "change", "cause"),
    [
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"dry_multiplier": -1}, "dry_multiplier"),
        (CHAT, {"samplers": ["top_k", "top-k"]}, "once"),
        (CHAT, {"messages": [{"role": "user", "content": [{"text": 1}]}, *QUESTION]}, "content"),
        (CHAT, {"response_format": {"type": "json", "schema": {"contains": {}}}}, "contains"),
        (CHAT, {"grammar": "root ::= missing"}, "missing"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"guided_json": PLACE}, "guided_json"),
        (CHAT, {"function_call": {"name": "weather"}}, "function_call"),
        ("/api/chat", {"tool_choice": "required"}, "tool_choice"),
        ("/api/chat", {"response_format": {"type": "json_object"}}, "response_format"),
        ("/api/chat", {"options": {"grammar": 'root ::= "a"'}}, "options.grammar"),
        ("/api/chat", {"options": {"top_k": "few"}}, "top_k"),
    ],
)
def test_a_wrong_value_or_a_guarantee_that_cannot_be_kept_is_refused(http, route, change, cause):
    refusal = http.post(route, json=ROUTES[route] | change)
    assert (refusal.status_code, cause in refusal.text) == (400, True), refusal.text


def test_a_notice_is_logged_once_and_counted_each_time(http, server):
    def counted():
        families = text_string_to_metric_families(http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        labels = {"route": CHAT, "kind": "field"}
        return sum(s.value for s in samples if s[:2] == ("corral_notices_total", labels))

    before = counted()
    for _ in range(3):
        http.post(CHAT, json=ASK | {"logged_once": 1})
    assert (counted() - before, server.log.read_text().count("logged_once")) == (3, 1)


def test_odd_names_and_many_of_them_stay_within_one_header(http, server):
    odd = {"a\r\nx-other: 1": 1, "\x1b[2J": 1, "größe": 1}
    answer = http.post(CHAT, json=ASK | odd | {f"field{at}" * 30: 1 for at in range(3000)})
    assert "a??x-other: 1, ?[2J, größe" in notices(answer)
    assert ("x-other" in answer.headers, "\x1b" in server.log.read_text()) == (False, False)
    assert len(answer.headers["x-corral-notices"]) <= 2048


def test_a_header_that_is_full_says_so():
    (header,) = as_headers([f"{at} " + "é" * 200 for at in range(9)]).values()
    assert (len(header) <= 2048, "more notices" in json.loads(header)[-1]) == (True, True)


def test_recent_notices_are_counted_and_bounded(caplog):
    caplog.set_level(logging.ERROR, "corral.server")
    log = NoticeLog(Counter("notices", "", ["route", "kind"], registry=CollectorRegistry()))
    for message in [*map(str, range(2000)), "1998"]:
        (given := Notices()).add("tool", message)
        unsent = log.unsent("", CHAT, given)
        assert (unsent(), unsent()) == ([message], [])
    newest, second, *rest = log.recent("")
    assert (newest["message"], newest["route"], newest["count"]) == ("1998", CHAT, 2)
    assert (second["message"], len(rest)) == ("1999", 98)


@pytest.fixture(scope="module")
def strict_server(server_home, tmp_path_factory):
    """Its streams open with a heartbeat, before the model has loaded."""
    folder = tmp_path_factory.mktemp("strict")
    env = {"CORRAL_HOME": str(folder / "home"), "CORRAL_STRICT": "on", "CORRAL_HEARTBEAT": "0.001"}
    copy_home(server_home, folder / "home")
    with (
        serving(folder, env=env) as server,
        httpx2.Client(base_url=server.url, timeout=120) as http,
    ):
        yield http


def test_the_setting_refuses_and_the_header_outranks_it(strict_server):
    def ask(**headers):
        return strict_server.post(CHAT, json=ASK | {"warp": 9}, headers=headers)

    assert ask().status_code == 400
    assert "warp" in notices(ask(**{"X-Corral-Strict": "False"}))
    assert "true or false" in ask(**{"X-Corral-Strict": "perhaps"}).text


def test_a_notice_that_comes_after_the_headers_is_in_the_stream(strict_server):
    def lines(route, body):
        chat = [{"role": "user", "content": "a" * 40_000}, *QUESTION]
        body = body | {"model": "tiny", "truncate": True, "truncation": "auto", "stream": True}
        body |= {"input" if route == "/v1/responses" else "messages": chat}
        answer = strict_server.post(route, json=body, headers={"x-corral-strict": "false"})
        assert "left out" not in notices(answer)
        return answer.text.splitlines()

    (late,) = (each for each in lines("/api/chat", BRIEF) if "left out" in each)
    assert (len(json.loads(late)["notices"]), json.loads(late)["message"]["content"]) == (1, "")
    (late,) = (each for each in lines("/v1/responses", {"max_output_tokens": 1}) if "left" in each)
    assert late.startswith(": notices [\"The chat's oldest")


def test_the_library_stays_strict(smol, http):
    unique = {"properties": {"x": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(corral.Unsupported, match="uniqueItems"):
        smol.chat(FRANCE, tools=[{"name": "tag", "parameters": unique}])
    with pytest.raises(corral.Unsupported, match="warp"):
        smol.chat([QUESTION[0] | {"warp": 9}])
    with pytest.raises(corral.Unsupported, match="cannot see"):
        smol.chat([QUESTION[0] | {"images": [b"a"]}, {"role": "assistant", "content": "No."}] * 2)
    through_server = {"model": "tiny", "prompt": [QUESTION[0] | {"warp": 9}]}
    assert http.post("/_corral/generate", json=through_server).status_code == 400
