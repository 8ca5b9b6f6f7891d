"""llama-server's further samplers and limits, each shown to have its effect."""

import random

import pytest

from corral.runtime.reply.line_limits import LineLimits
from tests.server.samples import QUESTION, STRICT, events
from tests.support.helpers import wait_until

ASK = {"model": "tiny", "prompt": "abc", "n_predict": 40, "seed": 1, "temperature": 6, "min_p": 0}
XTC = {"xtc_probability": 1, "xtc_threshold": 0.02}
DRY = {"dry_multiplier": 20, "dry_allowed_length": 1, "dry_penalty_last_n": -1}


def complete(http, **change):
    answer = http.post("/completion", json=ASK | change, headers=STRICT)
    assert answer.status_code == 200, answer.text
    return answer.json()


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, DRY),
        (DRY | {"dry_multiplier": 1}, {"dry_base": 50}),
        (DRY, {"dry_allowed_length": 30}),
        (DRY, {"dry_penalty_last_n": 2}),
        (DRY | {"dry_sequence_breakers": []}, {"dry_sequence_breakers": list("abcdefghijklmnop")}),
        ({}, XTC),
        (XTC, {"xtc_threshold": 0.2}),
        ({}, {"top_n_sigma": 0.5}),
        ({}, {"dynatemp_range": 5}),
        ({"dynatemp_range": 5}, {"dynatemp_exponent": 20}),
        ({}, {"mirostat": 1}),
        ({}, {"mirostat": 2}),
        ({"mirostat": 2}, {"mirostat_tau": 1}),
        ({"mirostat": 2, "mirostat_tau": 2}, {"mirostat_eta": 5}),
        ({"top_p": 0.5}, {"samplers": ["temperature", "top_p"]}),
        ({"top_p": 0.5}, {"samplers": "tp"}),
    ],
)
def test_an_option_changes_a_seeded_reply(http, base, change):
    assert complete(http, **base)["content"] != complete(http, **base | change)["content"]


def test_dry_breaks_a_loop_in_a_chat(http):
    def pairs(**change):
        ask = {"model": "tiny", "messages": QUESTION, "max_tokens": 60, "temperature": 0} | change
        answer = http.post("/v1/chat/completions", json=ask, headers=STRICT).json()
        text = answer["choices"][0]["message"]["content"]
        return len({text[at : at + 2] for at in range(len(text) - 1)})

    assert pairs(**DRY) > 50 > pairs()


def test_mirostat_is_one_of_ollamas_options(llama):
    def text(**options):
        options |= {"seed": 1, "temperature": 6, "num_predict": 40}
        return llama.generate("tiny", "abc", options=options).response

    assert text(mirostat=2, mirostat_tau=1) != text()


def test_bias_by_text(http):
    for bias in ([["xy", 100]], {"xy": 100}):
        assert set(complete(http, logit_bias=bias)["content"]) <= {"x", "y"}
    assert set(complete(http, logit_bias=[["7", 100]])["content"]) == {"7"}
    usual = complete(http, temperature=0)["content"][0]
    assert usual not in complete(http, temperature=0, logit_bias=[[usual, False]])["content"]


def test_no_mix_of_extremes_stops_the_engine_or_escapes_a_grammar(http):
    extremes = {
        "temperature": (0, 100),
        "top_k": (0, 1),
        "dry_multiplier": (0.01, 100),
        "dry_base": (1, 100),
        "dry_allowed_length": (0, 65536),
        "dry_sequence_breakers": ([], ["", "é" * 40]),
        "xtc_probability": (1,),
        "xtc_threshold": (0, 1),
        "top_n_sigma": (1e-9, 100),
        "dynatemp_range": (1e-9, 100),
        "dynatemp_exponent": (0, 100),
        "mirostat": (0, 1, 2),
        "mirostat_tau": (0, 100),
        "mirostat_eta": (0, 100),
        "samplers": ([], "xtsd", "tsyx", "mpkdx"),
    }
    for seed in range(60):
        chance = random.Random(seed)
        mix = {
            name: chance.choice(each) for name, each in extremes.items() if chance.random() < 0.5
        }
        complete(http, **mix, n_predict=8)
        text = complete(http, **mix, grammar="root ::= [0-2]{6}")["content"]
        assert (len(text), text.isdigit()) == (6, True), mix


BLOCK = "a\n    b\n\tc\n  d\ne"


@pytest.mark.parametrize("cut", range(len(BLOCK)))
def test_the_indent_is_judged_wherever_tokens_end(cut):
    limits = LineLimits(min_indent=2)
    text = limits.feed(BLOCK[:cut])
    text += "" if limits.reached else limits.feed(BLOCK[cut:])
    assert (text, limits.reached) == ("a\n    b\n\t", True)


def test_time_ends_a_reply_only_at_a_line_break():
    limits, seen = LineLimits(max_seconds=1, clock=iter([5, 5.5, 7, 8]).__next__), []
    for piece in ("a", "\n", "b", "\n"):
        seen.append((limits.feed(piece), limits.reached))
    assert seen == [("a", False), ("\n", False), ("b", False), ("\n", True)]


def test_an_editors_limits_end_a_reply(http):
    block = complete(http, grammar='root ::= "a\\n  b\\nc\\n"', n_indent=2)
    assert (block["content"], block["stop_type"]) == ("a\n  b\n", "limit")
    timed = complete(http, grammar='root ::= [a-z]{400} "\\nb"', t_max_predict_ms=1, n_predict=500)
    assert (timed["content"][400:], timed["stop_type"]) == ("\n", "limit")


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_progress_covers_the_whole_prompt(http, route):
    text = route + "abc " * 400
    ask = {"messages": [{"role": "user", "content": text}]} if "chat" in route else {"prompt": text}
    ask |= {"model": "tiny", "max_tokens": 1, "stream": True}

    def reports(**change):
        found = events(http.post(route, json=ask | change, headers=STRICT))
        return [event["prompt_progress"] for event in found if "prompt_progress" in event]

    cold, warm = reports(return_progress=True), reports(return_progress=True)
    done, total = [report["processed"] for report in cold], cold[0]["total"]
    assert (done == sorted(set(done)), len(done) > 2, done[-1]) == (True, True, total)
    assert (cold[-1]["cache"] < 64, warm[-1]["cache"], reports()) == (True, total - 1, [])


def test_input_tokens(http):
    ask = {"model": "tiny", "messages": QUESTION, "max_tokens": 1}
    usage = http.post("/v1/chat/completions", json=ask).json()["usage"]
    counted = http.post("/chat/completions/input_tokens", json=ask).json()
    assert counted["input_tokens"] == usage["prompt_tokens"]


def test_slots_show_what_is_busy_and_cannot_be_changed(http):
    def busy():
        return sum(slot["is_processing"] for slot in http.get("/slots?model=tiny").json())

    endless = ASK | {"n_predict": -1, "stream": True, "ignore_eos": True}
    with http.stream("POST", "/completion", json=endless):
        wait_until(lambda: busy() == 1)
    wait_until(lambda: busy() == 0)
    assert http.post("/slots/0?action=erase").status_code == 404
