"""What clients send as a matter of course, and what they read in the answers."""

import base64
import json

import cohere
import numpy as np
import openai
import pytest

from tests.server.dialects.test_apps import ASK, CHAT, MESSAGES, RESPONSES, prompt_of, with_result
from tests.server.samples import QUESTION, STRICT, notices
from tests.support.helpers import E5, MARCO, MINILM, SMOL, serving

CATS = "The cat sat on the mat and looked at the birds. " * 35


def vectors(http, route="/v1/embeddings", **body):
    answer = http.post(route, json={"model": MINILM} | body)
    assert answer.status_code == 200, answer.text
    found = answer.json()
    return np.array(found.get("embeddings") or [row["embedding"] for row in found["data"]]), answer


def test_two_korean_words_have_their_own_vectors(http):
    (apple, towel), _ = vectors(http, input=["사과", "수건"])
    assert apple @ towel == pytest.approx(0.78, abs=0.01)


def test_a_cut_is_at_the_models_own_length_and_is_told_unless_it_was_asked_for(http):
    unasked, told = vectors(http, "/api/embed", input=CATS)
    asked, silent = vectors(http, "/api/embed", input=CATS, truncate=True)
    assert (told.json()["prompt_eval_count"], unasked.tolist()) == (256, asked.tolist())
    assert ("limit of 256 tokens was cut" in notices(told), notices(silent)) == (True, "")
    _, whole = vectors(http, input=CATS)
    assert whole.json()["usage"]["prompt_tokens"] == 422
    assert "over 256 tokens was read whole" in notices(whole)


def test_another_tokenizers_ids_are_refused_and_the_models_own_are_not(http):
    for ids in ([[15339, 1917]], [90_000], [101], [[101, 7592]]):
        refusal = http.post("/v1/embeddings", json={"model": MINILM, "input": ids})
        assert refusal.status_code == 400
        assert "check_embedding_ctx_length=False" in refusal.text
    own, _ = vectors(http, input=[[101, 7592, 102]])
    assert own == pytest.approx(vectors(http, input="hello")[0], abs=1e-3)


@pytest.mark.parametrize("route", ["/v1/embeddings", "/api/embed"])
def test_a_query_or_a_document_gets_its_prefix(http, llama, route):
    llama.pull(E5)
    for given, prefix in (
        ({"input_type": "search_query"}, "query: "),
        ({"input_type": "document"}, "passage: "),
        ({"prompt_name": "query"}, "query: "),
    ):
        found, answer = vectors(http, route, model=E5, input="cats", **given)
        expected, _ = vectors(http, route, model=E5, input=f"{prefix}cats")
        assert (found, notices(answer)) == (pytest.approx(expected, abs=1e-3), "")
    llama.delete(E5)


def test_parts_of_characters_have_their_place_and_their_own_keys(gpt):
    prompt = "问题：天空是什么颜色？答案： blue"
    reply = gpt.completions.create(model=SMOL, prompt=prompt, max_tokens=0, echo=True, logprobs=5)
    found = reply.choices[0].logprobs
    assert (found.tokens[-1], found.text_offset[-1]) == (" blue", 14)
    assert all(len(top) >= 5 for top in found.top_logprobs[1:])
    parts = [token for token in found.tokens if token.startswith("bytes:\\x")]
    assert parts
    for token, offset in zip(found.tokens, found.text_offset, strict=True):
        assert token in parts or prompt.startswith(token, offset)


@pytest.mark.parametrize("route", ["/api/chat", CHAT, MESSAGES])
def test_half_an_emoji_in_an_old_turn(http, route):
    old = [{"role": "user", "content": "done \ud83d..."}, {"role": "assistant", "content": "Ok."}]
    body = ASK | {"messages": [*old, *QUESTION], "stream": False, "options": {"num_predict": 2}}
    assert http.post(route, content=json.dumps(body)).status_code == 200


def test_only_the_halves_are_replaced(http):
    text = "\ud83d \ude42 🙂 \ud83d🙂\ude42 \\ud83d \\\ud83d"
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"x": "cut \ud83d"})}}
    turns = [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": [call]}]
    body = ASK | {"messages": [*turns, {"role": "tool", "content": "ok"}]}
    prompt = http.post("/apply-template", content=json.dumps(body)).json()["prompt"]
    assert "\ufffd \ufffd 🙂 \ufffd🙂\ufffd \\ud83d \\\ufffd" in prompt
    assert "cut \ufffd" in prompt


def test_an_unreadable_file_beside_a_tools_result_does_not_end_the_chat(http):
    body = with_result({"type": "text", "text": "Opened a.pdf"})
    pdf = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQKJSVFT0Y="}
    body["messages"][-1]["content"].append({"type": "document", "source": pdf})
    assert "document content became a placeholder" in notices(http.post(MESSAGES, json=body))


def test_a_text_file_is_read(http):
    url = f"data:text/plain;base64,{base64.b64encode(b'The word is lantern.').decode()}"
    parts = [{"type": "text", "text": "Which?"}, {"type": "file", "file": {"file_data": url}}]
    prompt = prompt_of(http, messages=[{"role": "user", "content": parts}])
    assert "Which?\n\n<document>\nThe word is lantern." in prompt
    item = {"role": "user", "content": [{"type": "input_file", "file_data": url}]}
    body = {"model": "tiny", "input": [item], "max_output_tokens": 1}
    assert http.post(RESPONSES, json=body, headers=STRICT).status_code == 200


def test_values_that_ollama_takes(http):
    def text(**options):
        body = {"model": SMOL, "prompt": "Hi", "stream": False, "keep_alive": ""}
        body["options"] = {"num_predict": 6, "temperature": 0} | options
        return http.post("/api/generate", json=body, headers=STRICT).json()["response"]

    assert text(temperature=-0.5) == text(stop=[""]) == text(top_p=1.5, min_p=-1) == text()
    blank = ASK | {"stop": [""], "keep_alive": ""}
    assert http.post(CHAT, json=blank, headers=STRICT).status_code == 200


def test_coheres_client_reranks(server):
    client = cohere.ClientV2(api_key="none", base_url=server.url)
    documents = ["Bread needs yeast. " * 200, "Paris is the capital of France."]
    best, worst = client.rerank(model=MARCO, query="France's capital?", documents=documents).results
    assert (best.index, worst.index) == (1, 0)
    assert 0 < worst.relevance_score < 0.01 < 0.9 < best.relevance_score < 1


def test_vllms_tokenizer_routes(http):
    info = http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["model_max_length"]) == ("<|im_end|>", 8192)
    found = http.post("/tokenize", json={"prompt": "Hi<|im_end|>", "add_special_tokens": False})
    assert (found.json()["count"], found.json()["tokens"][-1]) == (2, 2)
    ids = http.post("/tokenize", json={"messages": QUESTION}).json()["tokens"]
    text = http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert text == prompt_of(http, model=SMOL)


@pytest.mark.parametrize(
    ("thinking", "kinds"),
    [
        ({"type": "between_tools"}, ["text"]),
        ({"type": "adaptive", "display": "updates"}, ["thinking"]),
        ({"type": "adaptive", "display": "titles"}, ["thinking"]),
    ],
)
def test_anthropics_newer_kinds_of_thinking(claude, thinking, kinds):
    ask = {"model": "thinker", "messages": QUESTION, "max_tokens": 3, "thinking": thinking}
    blocks = claude.beta.messages.create(**ask, extra_body={"temperature": 0}).content
    assert [block.type for block in blocks] == kinds
    assert not getattr(blocks[0], "thinking", "")


def test_lists_of_models_have_their_sizes(http, claude):
    models = {model["name"]: model["details"] for model in http.get("/api/tags").json()["models"]}
    details = models[f"{MINILM}:latest"]
    assert (details["context_length"], details["embedding_length"]) == (512, 384)
    assert {model.id: model.max_input_tokens for model in claude.models.list()}[SMOL] == 8192
    assert len(http.post("/api/show", json={"model": MINILM}).content) < 50_000


def test_a_silent_response_is_kept_alive_with_real_events(server_home, tmp_path):
    env = {"CORRAL_HOME": str(server_home), "CORRAL_HEARTBEAT": "0.02"}
    with serving(tmp_path, env=env) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        with client.responses.stream(model=SMOL, input=CATS, max_output_tokens=2) as stream:
            found = list(stream)
    kinds = [event.type for event in found]
    assert kinds[:4] == ["response.created", *["response.in_progress"] * 3]
    assert kinds.count("response.created") == 1
    assert [event.sequence_number for event in found] == list(range(len(found)))
