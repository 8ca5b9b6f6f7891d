"""A converted generator's ids, against those that `tokenizers` gives from the same file."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import example, given, settings
from tokenizers import Tokenizer

import corral
from corral.gguf.header import read_header
from corral.gguf.tokenizer import read_tokenizer
from corral.store.store import Store
from tests.store.checkpoints import METASPACE, PREPEND, REPLACE, byte_fallback, write_checkpoint
from tests.store.scorers import QWEN_TOKENIZER
from tests.support.helpers import SMOL, SMOLLM3, rendered
from tests.support.scripts import mixed_texts

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]</s> {% endfor %}["


def published(name):
    return json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_text("utf-8"))


def with_spaces(**stages):
    return lambda: byte_fallback(published(SMOL)) | stages


DEFINITIONS = {
    "SmolLM2": lambda: published(SMOL),
    "SmolLM3": lambda: published(SMOLLM3),
    "composed accents": lambda: {"version": "1.0", **QWEN_TOKENIZER},
    "a space before each stretch": with_spaces(
        normalizer={"type": "Sequence", "normalizers": [PREPEND, REPLACE]}
    ),
    **{
        f"prepends {scheme}": with_spaces(pre_tokenizer=METASPACE | {"prepend_scheme": scheme})
        for scheme in ("first", "always", "never")
    },
}


@pytest.fixture(scope="module", params=DEFINITIONS)
def pair(request, home, tmp_path_factory):
    """The model, its reference, and its file."""
    definition, root = DEFINITIONS[request.param](), tmp_path_factory.mktemp("ids")
    reference = Tokenizer.from_str(json.dumps(definition))
    config = {"vocab_size": reference.get_vocab_size(), "tie_word_embeddings": True}
    files = {"chat_template.jinja": TEMPLATE}
    folder = write_checkpoint(root / "m", config | {"hidden_size": 32}, definition, files)
    path = Store(root).pull(f"{folder}:F16").weights[0]
    with corral.load(path) as model:
        yield model, reference, read_tokenizer(read_header(path).metadata), request.param


@settings(max_examples=150)
@given(mixed_texts("<s>", "</s>", "<|im_end|>", "<think>"))
@example(" a</s> b</s> </s>c")
def test_ids(pair, text):
    model, reference, _, _ = pair
    assert model.tokenize(text, add_special=True) == reference.encode(text).ids


@settings(max_examples=50)
@given(mixed_texts())
def test_a_tokenizer_that_is_built_from_the_vocabulary(pair, text):
    """Embedders in third parties' files get it. No GGUF key tells `Metaspace` from `Prepend`."""
    _, reference, built, name = pair
    if name not in ("prepends first", "prepends always"):
        assert built.encode(text).ids == reference.encode(text, add_special_tokens=False).ids


def test_a_chats_ids_and_text(pair):
    model, reference, _, name = pair
    prompt = rendered(model, [{"role": "user", "content": "Hi there"}] * 2)
    opening = "<s>" * (model.tokenize("", add_special=True) != [])
    expected = reference.encode(opening + prompt.text, add_special_tokens=False).ids
    reply = model.chat(
        [{"role": "user", "content": "Hi there"}] * 2, max_tokens=1, prompt_logprobs=0
    )
    assert [token.id for token in reply.prompt_tokens] == expected
    keeps_space = name in ("a space before each stretch", "prepends always")
    assert model.detokenize(model.tokenize("Hi there")) == " " * keeps_space + "Hi there"
