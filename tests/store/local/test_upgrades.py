"""Conversions as the last release stored them, which lack the model's own tokenizer."""

import shutil

import pytest

import corral
from corral.core.util.progress import silent
from corral.gguf import keys
from corral.gguf.header import read_header
from corral.store.local import creation
from corral.store.local.upgrades import upgrade_all
from corral.store.sources.file_sets import conversion_recipes
from corral.store.store import Store
from tests.store.checkpoints import METASPACE, byte_fallback, write_checkpoint
from tests.store.convert.test_tokenizers import published
from tests.store.scorers import FORMS
from tests.support.helpers import MINILM, SMOL


@pytest.fixture
def as_released(own_home, monkeypatch):
    store = Store(own_home)

    def pull(reference):
        if stored := store.find(str(reference)):
            store.remove(stored)
        with monkeypatch.context() as patch:
            patch.setattr(
                "corral.store.convert.builtin.converter.preprocessing_metadata", lambda *_: {}
            )
            patch.setattr(
                "corral.store.convert.conversion.conversion_recipes",
                lambda *given: (r := conversion_recipes(*given))._replace(
                    builtin=r.without_prompts
                ),
            )
            return store.pull(str(reference))

    return store, pull


def test_an_embedder_and_its_copies_gain_what_a_new_pull_would_have(as_released, monkeypatch):
    store, pull = as_released
    old = pull(MINILM)
    creation.create(store, "mine", old)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with corral.load("mine") as model:
        assert model.embed("사과") @ model.embed("수건") == pytest.approx(0.78, abs=0.01)
    (new,) = store.get(MINILM).weights
    assert store.get("mine").weights == (new,)
    assert not old.weights[0].exists()
    assert read_header(new).metadata[keys.MAX_SEQ_LENGTH] == 256
    upgrade_all(store, silent)
    assert store.get(MINILM).weights == (new,)


def test_a_generator_stops_prepending_its_space_after_special_tokens(as_released, tmp_path):
    store, pull = as_released
    definition = byte_fallback(published(SMOL))
    definition["pre_tokenizer"] = METASPACE | {"prepend_scheme": "first"}
    config = {"vocab_size": len(definition["model"]["vocab"])}
    pull(folder := write_checkpoint(tmp_path / "m", config, definition))
    upgrade_all(store, silent)
    with corral.load(store.get(str(folder)).weights[0]) as model:
        assert model.tokenize("</s>a") == [1, definition["model"]["vocab"]["a"]]


def test_it_still_runs_where_its_source_has_gone(as_released, tmp_path):
    store, pull = as_released
    folder = FORMS["xlm-roberta embedder"].write(tmp_path)
    (folder / "config_sentence_transformers.json").write_text("{}")
    old = pull(folder)
    assert store.find(str(folder)) == old
    shutil.rmtree(folder)
    with corral.load(folder) as model:
        assert model.embed("a").shape == (64,)
    assert store.get(str(folder)).weights == old.weights
