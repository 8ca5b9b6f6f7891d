import pytest

from tests.server.samples import QUESTION, events
from tests.support import gguf_files
from tests.support.helpers import MINILM, SMOL
from tests.support.tiny import tiny_model

ASK = {"prompt": "1, 2, 3,", "temperature": 0, "n_predict": 6}


def test_a_completion_plain_and_streamed(http):
    ask = ASK | {"stop": ["5"], "n_probs": 2, "seed": -1, "mirostat": 0}
    plain = http.post("/completion", json=ask).json()
    assert (plain["content"], plain["stop_type"], plain["stopping_word"]) == (" 4, ", "word", "5")
    assert [entry["id"] for entry in plain["completion_probabilities"]] == plain["tokens"]
    pieces = events(http.post("/completion", json=ask | {"stream": True}))
    assert "".join(piece["content"] for piece in pieces) == plain["content"]
    assert [piece["stop"] for piece in pieces[-2:]] == [False, True]
    assert pieces[-1]["timings"]["cache_n"] == plain["tokens_evaluated"] - 1


def test_each_form_of_prompt(http):
    ids = http.post("/tokenize", json={"content": "1, 2,"}).json()["tokens"]
    ask = ASK | {"response_fields": ["content", "timings/predicted_n"]}
    plain = http.post("/completion", json=ask).json()
    assert list(plain) == ask["response_fields"]
    assert http.post("/completion", json=ask | {"prompt": [*ids, " 3,"]}).json() == plain
    assert http.post("/completion", json=ask | {"prompt": [ids, ASK["prompt"]]}).json()[1] == plain
    assert http.post("/completion", json=ask | {"prompt": ["a", [*ids, " 3,"]]}).json()[1] == plain


def test_a_chat_reports_its_speed(http):
    ask = {"messages": QUESTION, "max_tokens": 3, "ignore_eos": True}
    plain = http.post("/chat/completions", json=ask).json()
    last = events(http.post("/chat/completions", json=ask | {"stream": True}))[-1]
    for timings in (plain["timings"], last["timings"]):
        assert timings["cache_n"] + timings["prompt_n"] == plain["usage"]["prompt_tokens"]
        assert (timings["predicted_n"], timings["predicted_per_second"] > 0) == (3, True)


def test_n_predict_0_only_reads(http):
    answer = http.post("/completion", json=ASK | {"n_predict": 0}).json()
    assert (answer["content"], answer["tokens_predicted"], answer["tokens_evaluated"]) == ("", 0, 8)


def test_a_grammar_and_a_banned_token(http):
    (yes,) = http.post("/tokenize", json={"content": " 4"}).json()["tokens"][1:]
    assert http.post("/completion", json=ASK | {"grammar": 'root ::= "x"'}).json()["content"] == "x"
    assert (
        "4"
        not in http.post("/completion", json=ASK | {"logit_bias": [[yes, False]]}).json()["content"]
    )


@pytest.mark.filterwarnings("ignore:deprecated")
def test_infill_and_suffix(http, gpt, llama, tmp_path):
    marks = {f"tokenizer.ggml.fim_{p}_token_id": at for at, p in enumerate(("pre", "suf", "mid"))}
    path = gguf_files.edited(tiny_model(tmp_path, "llama", layers=1), tmp_path / "f", numbers=marks)
    llama.create("coder", files={"a.gguf": llama.create_blob(path)}, parameters={"temperature": 0})
    ask = {"model": "coder", "input_prefix": "ab", "input_suffix": "c", "n_predict": 5}
    filled = http.post("/infill", json=ask).json()
    assert filled["tokens_evaluated"] == 6
    by_openai = gpt.completions.create(model="coder", prompt="ab", suffix="c", max_tokens=5)
    by_ollama = llama.generate("coder", "ab", "c", options={"num_predict": 5})
    assert filled["content"] == by_openai.choices[0].text == by_ollama.response
    assert ".Suffix" in llama.show("coder").template
    llama.delete("coder")


def test_tokens(http):
    pieces = http.post("/tokenize", json={"content": "a🥐", "with_pieces": True}).json()["tokens"]
    assert (pieces[0]["piece"], type(pieces[1]["piece"])) == ("a", list)
    ids = [piece["id"] for piece in pieces]
    assert http.post("/detokenize", json={"tokens": ids}).json()["content"] == "a🥐"
    plain = {"content": "<|im_end|>", "parse_special": False}
    assert len(http.post("/tokenize", json=plain).json()["tokens"]) > 1


def test_an_embedding_is_nested(http):
    (item,) = http.post("/embedding", json={"model": MINILM, "content": "A cat"}).json()
    assert sum(value**2 for value in item["embedding"][0]) == pytest.approx(1)


def test_props(http):
    props = http.get("/props").json()
    assert (props["model_path"], props["default_generation_settings"]["n_ctx"]) == (SMOL, 8192)
    assert "<|im_start|>" in props["chat_template"]


def test_an_overflow_has_both_counts(http):
    error = http.post("/completion", json={"prompt": [5] * 9000}).json()["error"]
    assert error["type"] == "exceed_context_size_error"
    assert (error["code"], error["n_prompt_tokens"], error["n_ctx"]) == (400, 9000, 8192)
