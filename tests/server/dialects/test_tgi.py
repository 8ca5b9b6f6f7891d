from statistics import fmean

import huggingface_hub
import pytest
import text_generation
from text_generation.types import Grammar

from tests.server.samples import FUNCTION, PLACE, QUESTION, STRICT, WEATHER, Place
from tests.support.helpers import SMOL

START = "The capital of France is"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def tgi(server):
    return text_generation.Client(server.url, timeout=120)


@pytest.fixture
def hub(server):
    return huggingface_hub.InferenceClient(server.url, api_key="none")


def test_details_hold_real_tokens(tgi, http):
    answer = tgi.generate(START, max_new_tokens=4, decoder_input_details=True, top_n_tokens=2)
    details, own = answer.details, http.post("/tokenize", json={"inputs": START}).json()
    assert [token.id for token in details.prefill] == [token["id"] for token in own]
    assert "".join(token.text for token in details.tokens) == answer.generated_text
    assert [top[0].id for top in details.top_tokens] == [token.id for token in details.tokens]
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 4, None)


def test_a_stream_has_an_event_for_each_token(tgi, http):
    prompt = http.post("/apply-template", json={"messages": QUESTION}).json()["prompt"]
    grammar = Grammar(type="regex", value="파리 🥐")
    *events, last = tgi.generate_stream(prompt, max_new_tokens=30, grammar=grammar)
    assert "".join(event.token.text for event in events) == last.generated_text == "파리 🥐"
    assert (last.token.special, last.details.finish_reason) == (True, "eos_token")
    assert last.details.generated_tokens == len(events) + 1


def test_a_stop_sequence_stays_and_the_prompt_may_too(tgi):
    answer = tgi.generate("1, 2, 3,", stop_sequences=["5"], return_full_text=True)
    assert (answer.generated_text, answer.details.finish_reason) == (
        "1, 2, 3, 4, 5",
        "stop_sequence",
    )


def test_best_of_and_the_reported_seed(tgi):
    # Two tokens that are all but equally likely, so that rounding does not decide between them.
    drawn = {"do_sample": True, "top_k": 2, "temperature": 100}
    best = tgi.generate(START, **drawn, best_of=2, max_new_tokens=3).details
    (other,) = best.best_of_sequences
    assert fmean(t.logprob for t in best.tokens) >= fmean(t.logprob for t in other.tokens)
    again = tgi.generate(START, **drawn, seed=best.seed, max_new_tokens=1).details
    assert again.tokens[0].id == best.tokens[0].id


def test_truncate_keeps_the_last_tokens(tgi):
    answer = tgi.generate(START, truncate=2, decoder_input_details=True, max_new_tokens=1)
    assert [token.text for token in answer.details.prefill] == [" France", " is"]


def test_the_hubs_client(hub, http):
    plain = hub.text_generation(START, max_new_tokens=3, return_full_text=False)
    assert "".join(hub.text_generation(START, max_new_tokens=3, stream=True)) == plain
    grammar = {"type": "json", "value": PLACE}
    found = hub.text_generation(
        START, grammar=grammar, max_new_tokens=30, details=True, return_full_text=False
    )
    assert Place.model_validate_json(found.generated_text)
    chunks = hub.chat_completion(QUESTION, temperature=0, max_tokens=7, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    tools = [{"type": "function", "function": FUNCTION}]
    forced = {"type": "function", "function": {"name": "weather"}}
    called = hub.chat_completion(
        WEATHER, tools=tools, tool_choice=forced, max_tokens=30, temperature=0
    )
    assert Place.model_validate_json(called.choices[0].message.tool_calls[0].function.arguments)
    assert http.get("/info").json()["model_id"] == SMOL


def test_tokens_are_placed_in_the_text(http):
    text = "Héllo 🥐 world"
    tokens = http.post("/tokenize", json={"inputs": text}).json()
    assert "".join(text[token["start"] : token["stop"]] for token in tokens) == text


@pytest.mark.parametrize("method", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("ask", "cause"), [({"prompt": "word " * 9000}, "too long"), ({"watermark": True}, "watermark")]
)
def test_a_mistake(server, method, ask, cause):
    tgi = text_generation.Client(server.url, headers=STRICT, timeout=120)
    with pytest.raises(text_generation.errors.ValidationError, match=cause):
        list(getattr(tgi, method)(**{"prompt": START} | ask))
