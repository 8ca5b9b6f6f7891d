"""Converted models, run on the engine, against `tokenizers` and values recorded by transformers."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import corral
from corral.gguf.header import read_header
from corral.gguf.pre_tokenizers import PRE_TOKENIZERS
from corral.store.store import Store
from tests.store.checkpoints import (
    FAMILIES,
    FORMS,
    GEMMA3,
    PROMPT,
    REPLACE,
    added,
    byte_level,
    opens_with,
    write_checkpoint,
)
from tests.support.helpers import DATA

GREEDY, GPT2, NEXT_TOKENS = (
    json.loads((DATA / f"{name}.json").read_text("utf-8"))
    for name in ("greedy", "gpt2", "families")
)
TEXTS = [
    "def f(x):\n\tif x >= 10:\r\n        return {'a': x ** 2}  # it's done\n\n\n",
    "3.14159 1234567890 1,000,000 2024-01-02 ٣٤ ½ x2",
    "🙂 👩‍👩‍👧 🇫🇷 ok✨",
    "你好，世界。日本語のテキスト 한국어",
    "Naïve café, Ünïcödé; Привет! I'LL say we've  two   spaces, camelCase/path ",
]


@pytest.fixture(scope="module")
def definition():
    return json.loads(Path(hf_hub_download(GREEDY["model"], "tokenizer.json")).read_text("utf-8"))


@pytest.fixture(scope="module")
def exact(home):
    with corral.load(f"{GREEDY['model']}:F16") as model:
        yield model


def assert_same_ids(model, definition):
    reference = Tokenizer.from_str(json.dumps(definition))
    for text in TEXTS:
        assert model.tokenize(text, add_special=True) == list(reference.encode(text).ids), text


def load_with(definition, tmp_path, store):
    config = {"vocab_size": len(definition["model"]["vocab"]), "tie_word_embeddings": True}
    folder = write_checkpoint(tmp_path / "m", config | {"hidden_size": 32}, definition)
    return corral.load(store.pull(f"{folder}:F16").weights[0])


def test_greedy_text(exact):
    for kind, generate in (("completions", exact.complete), ("chats", exact.chat)):
        for case in GREEDY[kind]:
            reply = generate(case["prompt"], temperature=0, max_tokens=case["max_tokens"])
            assert reply.text == case["text"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_llama(home, store, tmp_path, form):
    folder = write_checkpoint(tmp_path / "m", FORMS[form])
    with corral.load(store.pull(f"{folder}:F16").weights[0]) as model:
        for case in GREEDY["forms"][form]:
            prompt = PROMPT[: case["prompt_characters"]]
            reply = model.complete(prompt, temperature=0, max_tokens=case["max_tokens"])
            assert reply.text == case["text"]


@pytest.mark.parametrize("form", FAMILIES)
def test_each_form_of_the_other_families(home, plain_install, store, tmp_path, form):
    folder = write_checkpoint(tmp_path / "m", FAMILIES[form])
    with corral.load(store.pull(f"{folder}:F16").weights[0]) as model:
        for case in NEXT_TOKENS[form]:
            reply = model.complete(PROMPT[: case["prompt_characters"]], max_tokens=1, logprobs=10)
            found = {token.id: token.logprob for token in reply.tokens[0].alternatives}
            assert [found.get(id) for id in case["ids"]] == pytest.approx(
                case["logprobs"], abs=0.03
            )


def test_gpt2(home):
    with corral.load(f"{GPT2['model']}:F16") as model:
        for case in GPT2["completions"]:
            reply = model.complete(case["prompt"], temperature=0, max_tokens=case["max_tokens"])
            assert reply.text == case["text"]
        for case in GPT2["prompts"]:
            tokens = model.complete(case["text"], max_tokens=1, prompt_logprobs=0).prompt_tokens
            assert [token.id for token in tokens] == case["ids"]
            expected = pytest.approx(case["logprobs"][1:], abs=0.05)
            assert [token.logprob for token in tokens[1:]] == expected


def test_gemmas_vocabulary(home, store, tmp_path, engine_source):
    """Gemma 4 kept the pieces of Gemma 3. The commonest will do, with the first added ones."""
    real = read_header(engine_source / "models" / "ggml-vocab-gemma-4.gguf").metadata
    tokens = real["tokenizer.ggml.tokens"]
    tokens = [*tokens[:6000], *(token for token in tokens[6000:240_000] if len(token) == 1)]
    vocab = {token: index for index, token in enumerate(tokens)}
    pairs = (merge.split(" ") for merge in real["tokenizer.ggml.merges"])
    merges = [pair for pair in pairs if all(token in vocab for token in (*pair, "".join(pair)))]
    runs = [token for token in tokens if token != "▁" and set(token) in ({"▁"}, {"\n"})]
    definition = {
        "version": "1.0",
        "added_tokens": [added(vocab[token], token) for token in ("<eos>", "<bos>")]
        + [added(vocab[token], token, special=False) for token in runs],
        "normalizer": REPLACE,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "post_processor": opens_with("<bos>", vocab["<bos>"]),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True},
    }
    folder = write_checkpoint(tmp_path / "m", GEMMA3 | {"vocab_size": len(vocab)}, definition)
    with corral.load(store.pull(str(folder)).weights[0]) as model:
        assert_same_ids(model, definition)
        assert [model.detokenize(model.tokenize(text)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("rule", PRE_TOKENIZERS, ids=PRE_TOKENIZERS.values())
def test_each_pre_tokenizer_splits_as_its_patterns_do(home, store, tmp_path, definition, rule):
    patterns, ignore_merges = rule
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    # SmolLM2 has no token that spans one of its own splits, and only such tokens tell rules apart.
    joins = [["1", "2"], ["12", "3"], ["123", "4"], ["Ġ", "1"], [":", "Ċ"], ["/", "path"]]
    joins += [["'", "LL"], ["el", "Case"]]
    vocab = dict(definition["model"]["vocab"])
    for token in (*map("".join, joins), "Ġspaces,", "Ġcamel"):
        vocab.setdefault(token, len(vocab))
    merges = definition["model"]["merges"] + [" ".join(pair) for pair in joins]
    changed = definition | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, byte_level(False)]},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": ignore_merges},
    }
    with load_with(changed, tmp_path, store) as model:
        assert_same_ids(model, changed)


def test_a_cross_encoder_has_its_pooler_and_a_second_segment(home):
    model = Store(home).pull("cross-encoder/ms-marco-MiniLM-L6-v2")
    header = read_header(model.weights[0])
    tensors = {tensor.name: tensor for tensor in header.tensors}
    offset = header.metadata["corral.segment_offset"]
    assert tensors["token_embd.weight"].shape == (384, 2 * offset)
    assert tensors["token_embd.weight"].type == "F16"
    assert {"cls.weight", "cls.bias", "cls.output.weight"} <= tensors.keys()
    assert all(" " in token for token in header.metadata["tokenizer.ggml.tokens"][offset:])


def test_a_vision_model_gets_a_projector_that_fits_it(home):
    model = Store(home).pull("HuggingFaceTB/SmolVLM-256M-Instruct")
    text, projector = read_header(model.weights[0]), read_header(model.projector)
    assert projector.get("vision.projection_dim") == text.get("embedding_length")
    assert {tensor.type for tensor in projector.tensors} == {"F16", "F32"}
