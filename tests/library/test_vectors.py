import json

import numpy as np
import pytest

import corral
from tests import gguf_files
from tests.helpers import DATA, MARCO, MINILM


@pytest.fixture(scope="module")
def embedder(home):
    with corral.load(MINILM, progress=False) as model:
        yield model


@pytest.fixture(scope="module")
def reranker(home):
    with corral.load(MARCO, progress=False) as model:
        yield model


def test_embeddings_match_transformers_in_order_across_batches(embedder):
    recorded = json.loads((DATA / "embeddings.json").read_text())
    rows = embedder.embed(recorded["texts"][:3] * 50 + recorded["texts"])
    expected = np.array(recorded["vectors"][:3] * 50 + recorded["vectors"])
    assert rows.dtype == np.float32
    assert np.linalg.norm(rows, axis=1) == pytest.approx(1, abs=1e-5)
    assert ((rows * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)).min() > 0.999


def test_shapes_and_dimensions(embedder):
    whole, short = embedder.embed("hello"), embedder.embed(["hello", ""], dimensions=64)
    assert (whole.shape, short.shape, embedder.embed([]).shape) == ((384,), (2, 64), (0, 384))
    assert short[0] == pytest.approx(whole[:64] / np.linalg.norm(whole[:64]), abs=1e-3)
    with pytest.raises(corral.InvalidRequest, match="1 to 384"):
        embedder.embed("hello", dimensions=385)
    with pytest.raises(corral.InvalidRequest, match=r"texts\[1\]"):
        embedder.embed(["hello", None])


@pytest.mark.parametrize("unit", ["word ", "北", "🎉 "])
def test_long_text_is_cut_only_on_request(embedder, unit):
    below, at, over = (unit * (512 - 2 + step) for step in (-1, 0, 1))
    fitting = embedder.embed([below, at])
    with pytest.raises(corral.PromptTooLong, match=r"Input 1 .* 513 tokens.* 512"):
        embedder.embed([at, over])
    assert embedder.embed(over * 3, truncate=True) == pytest.approx(fitting[1], abs=1e-3)


def test_a_control_token_in_a_text_stays_text(embedder):
    assert embedder.embed("a [SEP] b") == pytest.approx(embedder.embed("a [ sep ] b"), abs=1e-3)


def test_rerank_scores_match_transformers(reranker):
    recorded = json.loads((DATA / "rerank.json").read_text())
    ranked = reranker.rerank(recorded["query"], recorded["documents"])
    expected = sorted(enumerate(recorded["scores"]), key=lambda pair: -pair[1])
    assert [(r.index, r.score) for r in ranked] == [
        (i, pytest.approx(s, abs=0.05)) for i, s in expected
    ]
    assert ranked[0].document == recorded["documents"][ranked[0].index]


def test_a_long_document_is_cut_only_on_request(reranker):
    with pytest.raises(corral.PromptTooLong, match="truncate"):
        reranker.rerank("words?", ["word " * 600])
    assert len(reranker.rerank("words?", ["word " * 600], truncate=True)) == 1
    with pytest.raises(corral.PromptTooLong, match="Shorten the query"):
        reranker.rerank("word " * 600, ["a"], truncate=True)


@pytest.mark.parametrize(
    ("without", "reason"),
    [(("cls.weight", "cls.bias"), "pooler"), (("corral.segment_offset",), "segments")],
)
def test_a_third_partys_bert_reranker_is_refused(reranker, tmp_path, without, reason):
    path = gguf_files.edited(corral.pull(MARCO).path, tmp_path / "theirs.gguf", without=without)
    with pytest.raises(corral.InvalidModel, match=reason):
        corral.load(path)


def test_the_mode_comes_from_the_model(smol, embedder, reranker):
    for call in (
        lambda: embedder.chat("Hi"),
        lambda: embedder.rerank("a", ["b"]),
        lambda: reranker.embed("Hi"),
        lambda: smol.embed("Hi"),
    ):
        with pytest.raises(corral.Unsupported, match="Choose a model that"):
            call()
