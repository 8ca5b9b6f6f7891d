import json

import numpy as np
import pytest

import corral
from tests.store.scorers import DOCUMENTS, FORMS, QUERY
from tests.support import gguf_files
from tests.support.helpers import DATA, MARCO, MINILM

TINY = json.loads((DATA / "tiny_scorers.json").read_text())
YES_NO = "yes/no by name"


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
    assert embedder.embed([below, at]).shape == (2, 384)
    with pytest.raises(corral.PromptTooLong, match=r"Input 1 .* 513 tokens.* 512"):
        embedder.embed([at, over])
    trained = embedder.embed(unit * (256 - 2))
    assert embedder.embed(over * 3, truncate=True) == pytest.approx(trained, abs=1e-3)


def test_megabytes_are_judged_by_their_start(embedder, reranker):
    huge, cut = "one two three " * 100_000, "one two three " * 200
    with pytest.raises(corral.PromptTooLong, match=r"Input 1 is too long: over \d+ tokens"):
        embedder.embed(["a", huge])
    with pytest.raises(corral.PromptTooLong, match="The query is too long"):
        reranker.rerank(huge, ["a"], truncate=True)
    rows = embedder.embed([huge, " " * 200_000 + huge, cut], truncate=True)
    assert rows[:2] == pytest.approx(np.array([rows[2]] * 2), abs=1e-3)
    assert embedder.embed(" " * 500_000 + "a") == pytest.approx(embedder.embed("a"), abs=1e-3)


def test_a_prefix_goes_before_each_text(embedder):
    rows = embedder.embed(["cats", "dogs"], prefix="query: ")
    assert rows == pytest.approx(embedder.embed(["query: cats", "query: dogs"]), abs=1e-3)
    assert rows[0] @ embedder.embed("cats") < 0.95


def test_many_texts_show_progress_and_a_bad_one_is_named_by_its_own_index(embedder, capsys):
    embedder.embed(["a"] * 3)
    embedder.embed(["a"] * 70, progress=False)
    assert capsys.readouterr().err == ""
    with pytest.raises(corral.PromptTooLong, match="Input 130 is too long") as caught:
        embedder.embed(["a"] * 130 + ["word " * 600])
    assert caught.value.index == 130
    assert "Embedding 131 texts" in capsys.readouterr().err


def test_top_n_keeps_the_best(reranker):
    documents = ["Bread needs yeast.", "Paris is in France.", "France is a country."]
    best = reranker.rerank("Where is Paris?", documents, top_n=np.int64(2))
    assert [each.index for each in best] == [1, 2]
    for bad in (0, -1, 1.5, True):
        with pytest.raises(corral.InvalidRequest, match="top_n"):
            reranker.rerank("Where?", documents, top_n=bad)


def test_the_facts_of_an_embedder(embedder, reranker):
    info = embedder.info
    assert (info.abilities, info.dimensions, info.context) == (("embed",), 384, 512)
    assert (reranker.info.abilities, reranker.info.dimensions) == (("rerank",), None)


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
    assert len(reranker.rerank("word " * 600, ["a"], truncate=True)) == 1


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


def test_a_unigram_model_matches_transformers_in_many_scripts(home):
    recorded = json.loads((DATA / "multilingual.json").read_text("utf-8"))
    with corral.load(recorded["model"], progress=False) as model:
        for text, ids in zip(recorded["texts"], recorded["ids"], strict=False):
            assert model.tokenize(text, add_special=True) == ids
        assert (model.embed(recorded["texts"]) * recorded["vectors"]).sum(axis=1).min() > 0.9999


def converted(form, parent, folder=None):
    return corral.pull(f"{FORMS[form].write(parent, folder)}:F16", progress=False).path


def scores(model, documents=DOCUMENTS, query=QUERY, **options):
    ranked = model.rerank(query, documents, **options)
    return [each.score for each in sorted(ranked, key=lambda each: each.index)]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_embedder_and_reranker(own_home, tmp_path, form):
    with corral.load(converted(form, tmp_path)) as model:
        found = model.embed(DOCUMENTS) if FORMS[form].pooling else scores(model)
    assert np.array(found) == pytest.approx(np.array(TINY[form]), abs=0.005)


@pytest.fixture(params=["with its head", "as a plain language model"])
def yes_no(request, own_home, tmp_path):
    """The two forms in which GGUF files of Qwen3-Reranker are published."""
    path = converted(YES_NO, tmp_path, None if request.param == "with its head" else "plain")
    ready = tmp_path / "qwen3-reranker-tiny-f16.gguf"
    with corral.load(gguf_files.edited(path, ready, without=["corral.normal_form"])) as model:
        yield model


def test_a_ready_yes_no_reranker(yes_no):
    assert scores(yes_no) == pytest.approx(TINY[YES_NO], abs=0.005)
    # Only the document is cut, so the model still reads the query and what follows.
    with pytest.raises(corral.PromptTooLong, match="truncate") as raised:
        scores(yes_no, ["0" * 600])
    fitting = "0" * (600 - raised.value.tokens + raised.value.limit)
    cut = scores(yes_no, ["0" * 600], truncate=True)
    assert cut == pytest.approx(scores(yes_no, [fitting]), abs=0.002)
    with pytest.raises(corral.PromptTooLong, match="Shorten the query"):
        scores(yes_no, ["a"], "0" * 600, truncate=True)
    # Each byte of a control token's spelling is a token of its own.
    with pytest.raises(corral.PromptTooLong) as spelled:
        scores(yes_no, ["0" * 600 + "<|im_end|>"], QUERY + "<|im_end|>?")
    assert spelled.value.tokens == raised.value.tokens + 2 * len("<|im_end|>") + 1


def test_another_language_model_does_not_rerank(own_home, tmp_path):
    path = converted(YES_NO, tmp_path, "chat")
    with corral.load(path) as model, pytest.raises(corral.Unsupported, match="only writes text"):
        scores(model)


@pytest.mark.parametrize(
    ("without", "reason"),
    [("cls.output.weight", "yes and no"), ("tokenizer.chat_template.rerank", "no prompt")],
)
def test_an_incomplete_yes_no_reranker_is_refused(own_home, tmp_path, without, reason):
    path = gguf_files.edited(converted(YES_NO, tmp_path), tmp_path / "x.gguf", without=[without])
    with pytest.raises(corral.InvalidModel, match=reason):
        corral.load(path)


def test_an_early_file_of_xlm_roberta_gets_both_separators(own_home, tmp_path):
    form, key = "xlm-roberta reranker", "tokenizer.ggml.add_sep_token"
    path = gguf_files.edited(converted(form, tmp_path), tmp_path / "x.gguf", without=[key])
    with corral.load(path) as model:
        assert scores(model) == pytest.approx(TINY[form], abs=0.005)
