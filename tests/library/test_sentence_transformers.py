"""Trained embedders and rerankers, against sentence-transformers and `tokenizers`."""

import json

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

import corral
from corral.gguf import keys
from tests.store.scorers import FORMS
from tests.support import gguf_files
from tests.support.helpers import E5, MARCO, MINILM, MULTILINGUAL
from tests.support.scripts import LONG, SENTENCES, TEXTS, mixed_texts

OWN_KEYS = [keys.TOKENIZER_JSON, keys.MAX_SEQ_LENGTH, keys.PROMPTS]


@pytest.fixture(scope="module", params=[MINILM, E5, MULTILINGUAL])
def name(request):
    return request.param


@pytest.fixture(scope="module", params=["converted", "a third party's"])
def embedder(home, name, request, tmp_path_factory):
    path = corral.pull(name, progress=False).path
    if request.param != "converted":
        theirs = tmp_path_factory.mktemp("theirs") / f"{name.partition('/')[2]}-f16.gguf"
        path = gguf_files.edited(path, theirs, without=OWN_KEYS)
    with corral.load(path, progress=False) as model:
        yield model


@pytest.fixture(scope="module")
def reference(name):
    return SentenceTransformer(name, device="cpu")


@pytest.fixture(scope="module")
def tokenizer(name):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def test_vectors_agree_in_every_script(embedder, reference):
    texts = TEXTS + LONG
    expected = reference.encode(texts, normalize_embeddings=True)
    cosines = (embedder.embed(texts, truncate=True) * expected).sum(axis=1)
    assert {text[:30]: x for text, x in zip(texts, cosines, strict=True) if x < 0.999} == {}


@settings(max_examples=150)
@given(mixed_texts())
def test_ids_are_those_of_the_models_tokenizer(embedder, tokenizer, text):
    assert embedder.tokenize(text, add_special=True) == tokenizer.encode(text).ids


def test_a_query_and_a_document_get_the_models_own_prefix(embedder, name):
    for kind, prefix in (("query", "query: "), ("document", "passage: ")):
        expected = embedder.embed(prefix * (name == E5) + "cats")
        assert embedder.embed("cats", input_type=kind) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(corral.InvalidRequest, match="Choose one of: query, document"):
        embedder.embed("cats", input_type="querry")


def test_scores_agree_in_every_script(home):
    documents, reference = TEXTS + LONG, CrossEncoder(MARCO, device="cpu")
    with corral.load(MARCO, progress=False) as model:
        for query in ("What did they buy?", SENTENCES["Korean"], LONG[0]):
            ranked = model.rerank(query, documents, truncate=True)
            found = [each.score for each in sorted(ranked, key=lambda each: each.index)]
            expected = reference.predict([(query, document) for document in documents])
            assert np.array(found) == pytest.approx(expected, abs=0.02)


def test_a_models_own_prompts_length_and_letter_case(own_home, tmp_path):
    folder = FORMS["xlm-roberta embedder"].write(tmp_path)
    prompts = {"query": "ask ", "passage": "text ", "Law": "the law "}
    files = {
        "config_sentence_transformers": {"prompts": prompts, "default_prompt_name": "passage"},
        "sentence_bert_config": {"max_seq_length": 12, "do_lower_case": True},
    }
    for file, content in files.items():
        (folder / f"{file}.json").write_text(json.dumps(content))
    with corral.load(folder, progress=False) as model:
        for kind, prefix in {None: "text ", "document": "text ", **prompts}.items():
            expected = model.embed(f"{prefix}cats", prefix="")
            assert model.embed("CATS", input_type=kind) == pytest.approx(expected, abs=1e-3)
        cut, whole = (model.embed("a" * 50, prefix="", truncate=cuts) for cuts in (True, False))
        assert len(model.tokenize("a" * 9, add_special=True)) == 12
        assert cut == pytest.approx(model.embed("a" * 9, prefix=""), abs=1e-3)
        assert cut != pytest.approx(whole, abs=1e-2)
        with pytest.raises(corral.InvalidRequest, match="cannot go with a prefix"):
            model.embed("cats", input_type="query", prefix="ask ")
