"""Each of Ollama's layouts, rewritten, must compute what the real Ollama computes from it."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import corral
from corral.gguf.header import Header, read_header
from corral.store.local import creation, imports
from corral.store.ollama.layouts.rewriting import Rewrite, read_any_layout
from corral.store.ollama.refusals import architecture_problem
from tests.store.ollama_models import (
    FAMILIES,
    PLAIN_LLAMA,
    Family,
    write_llava_projector,
    write_model,
)
from tests.store.real_ollama import put_in_store, running_ollama, state_of
from tests.support.tiny import KINDS, tiny_model

pytestmark = pytest.mark.usefixtures("empty_home")
TEMPLATE = "<|im_start|>{{ .Prompt }}<|im_end|>"
# Longer than the models' windows, and with a character that only byte tokens spell.
QUESTION = "the quick brown fox, 12345 times over the lazy dög"
# In nats. Both engines round their caches and their activations, but not in the same places.
TOLERANCE = 0.1


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with running_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def adopted(ollama, store, name, layers):
    put_in_store(ollama.models, name, {"template": TEMPLATE} | layers)
    before = state_of(ollama.models)
    (found,) = (f for f in imports.find_models(ollama.models) if f"/{name}:" in f.name)
    model = creation.adopt(store, found)
    assert state_of(ollama.models) == before
    headers = [("weights", model.weights[0]), ("projector", model.projector)]
    assert not Rewrite(name, [(r, read_header(path)) for r, path in headers if path]).is_needed
    return model


def noise(size, seed):
    """In blocks, since fine noise is the same grey all over once it is pooled."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def theirs(ollama, name, text, images=()):
    """The likeliest first letters of the reply, and the length of the prompt."""
    images = [base64.b64encode(image).decode() for image in images]
    answer = ollama.ask(
        "chat",
        model=name,
        messages=[{"role": "user", "content": text, "images": images}],
        options={"temperature": 0, "num_predict": 1, "num_thread": 1},
        logprobs=True,
        top_logprobs=4,
    )
    top = answer["logprobs"][0]["top_logprobs"]
    return {entry["token"]: entry["logprob"] for entry in top}, answer["prompt_eval_count"]


def distance(model, prompt, expected, **options):
    reply = model.chat(prompt, temperature=0, max_tokens=1, logprobs=20, **options)
    found = {token.text: token.logprob for token in reply.tokens[0].alternatives}
    worst = max(abs(found.get(text, -99) - value) for text, value in expected.items())
    return worst, reply.usage.prompt_tokens


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "embeddinggemma"])
def test_a_family_answers_as_in_ollama(ollama, store, tmp_path, name):
    ours, size = write_model(tmp_path / "m.gguf", name), FAMILIES[name].image_size
    assert bool(adopted(ollama, store, name, {"model": ours.read_bytes()}).projector) == bool(size)
    twin = write_model(tmp_path / "twin.gguf", name, real_ids=True)
    put_in_store(ollama.models, name, {"model": twin.read_bytes(), "template": TEMPLATE})
    with corral.load(name, slots=1, ctx=512, threads=1) as model:
        expected, count = theirs(ollama, name, QUESTION)
        assert distance(model, QUESTION, expected) == (pytest.approx(0, abs=TOLERANCE), count)
        if size:
            expected, _ = theirs(ollama, name, "x", [noise(size, 0)])
            # Ollama puts blank lines around Gemma 3's images.
            before, after = {"gemma3": ("\n\n", "\n\n"), "llama4": ("x", "")}.get(name, ("", ""))

            def showing(image):
                url = f"data:image/png;base64,{base64.b64encode(image).decode()}"
                parts = [{"type": "text", "text": text} for text in (before, after + "x")]
                parts.insert(1, {"type": "image_url", "image_url": {"url": url}})
                return [{"role": "user", "content": parts}]

            same, other = (distance(model, showing(noise(size, n)), expected) for n in (0, 1))
            assert same[0] < TOLERANCE < other[0]


def test_embeddinggemma_gives_ollamas_vector(ollama, store, tmp_path):
    content = write_model(tmp_path / "m.gguf", "embeddinggemma").read_bytes()
    assert adopted(ollama, store, "embedder", {"model": content}).summary().abilities == ("embed",)
    # Ollama 0.24 lets a token see only those before it, so the text has a single one.
    (expected,) = ollama.ask("embed", model="embedder", input="th")["embeddings"]
    with corral.load("embedder", threads=1) as model:
        same, other = (np.dot(vector, expected) for vector in model.embed(["th", "a"]))
    assert other < 0.9 < 0.999 < same


def test_a_first_llava_projector_sees(ollama, store, tmp_path):
    weights = write_model(tmp_path / "m.gguf", PLAIN_LLAMA).read_bytes()
    projector = write_llava_projector(tmp_path / "p.gguf").read_bytes()
    model = adopted(ollama, store, "llava", {"model": weights, "projector": projector})
    assert any(model.weights[0].samefile(blob) for blob in ollama.models.glob("blobs/*"))
    expected, _ = theirs(ollama, "llava", "x", [noise((16, 16), 0)])
    with corral.load("llava", slots=1, threads=1) as model:
        same, other = (distance(model, "x", expected, images=[noise((16, 16), n)]) for n in (0, 1))
    assert same[0] < TOLERANCE < other[0]


def test_an_old_llama3_splits_text_as_llama3_does(store, tmp_path, engine_source):
    real = engine_source / "models/ggml-vocab-llama-bpe.gguf"
    keys = {k: v for k, v in read_header(real).metadata.items() if k.startswith("tokenizer.ggml")}
    keys |= {"tokenizer.ggml.pre": None, "tokenizer.ggml.scores": None}
    old = write_model(tmp_path / "m.gguf", PLAIN_LLAMA, keys)
    creation.create(store, "llama3", store.get(str(old)))
    texts = real.with_suffix(".gguf.inp").read_text().split("\n__ggml_vocab_test__\n")
    expected = real.with_suffix(".gguf.out").read_text().split("\n")
    with corral.load("llama3", slots=1, threads=1) as model:
        found = [" ".join(map(str, model.tokenize(text))) for text in texts[:-1]]
    assert found == [line.strip() for line in expected[: len(found)]]


@pytest.mark.parametrize(
    ("family", "extra", "keys", "tensor"),
    [
        (
            Family("nemotron_h_moe", {}, {"blk.1.ffn_latent_in": [32, 64], "mtp.fc": [64, 64]}),
            {},
            {"nemotron_h_moe.moe_latent_size": 32},
            "blk.1.ffn_latent_down.weight",
        ),
        (
            Family("laguna", {"rope.swa.freq_base": 8.0}, {"blk.0.attn_g": [2, 64]}),
            {},
            {"laguna.rope.freq_base_swa": 8.0},
            "blk.0.attn_gate.weight",
        ),
        (
            Family("bert", {}, {}),
            {"tokenizer.ggml.precompiled_charsmap": list("AQL/")},
            {"tokenizer.ggml.precompiled_charsmap": [1, 2, 255]},
            "token_embd.weight",
        ),
    ],
    ids=["nemotron-3-super", "laguna", "snowflake-arctic-embed2"],
)
def test_the_header_of_a_family_that_has_no_tiny_model(
    store, tmp_path, family, extra, keys, tensor
):
    original = store.get(str(write_model(tmp_path / "m.gguf", family, extra)))
    header = read_header(creation.create(store, "m", original).weights[0])
    assert {key: header.metadata[key] for key in keys} == keys
    assert tensor in [each.name for each in header.tensors]
    assert not Rewrite("m", [("weights", header)]).is_needed


def test_llama_cpps_own_files_are_left_alone(tmp_path, engine_source):
    paths = [tiny_model(tmp_path, kind, layers=2) for kind in KINDS]
    paths += [engine_source / f"models/ggml-vocab-{name}.gguf" for name in ("gemma-4", "qwen35")]
    for path in paths:
        rewrite = Rewrite(path.name, [("weights", read_header(path))])
        assert (rewrite.is_needed, rewrite.problem) == (False, None), path


def test_no_architecture_of_the_engines_is_refused(engine_source):
    names = re.findall(
        r'LLM_ARCH_\w+, +"(\w[^"]*)"', (engine_source / "src/llama-arch.cpp").read_text()
    )
    assert len(names) > 100
    assert not [
        n for n in names if architecture_problem(Header({"general.architecture": n}, (), 0))
    ]


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    paths = [write_model(folder / name, name) for name in FAMILIES if name != "gemma3n"]
    return [read_any_layout(path, path.name) for path in paths]


@given(st.data(), st.sampled_from([None, 0, -1, 2**40, 1.5, "text", [], ["a"], [0, 0], True]))
def test_a_header_with_one_odd_value_is_planned_or_refused(headers, data, value):
    header = data.draw(st.sampled_from(headers))
    key = data.draw(st.sampled_from(sorted(header.metadata)))
    metadata = {k: v for k, v in (dict(header.metadata) | {key: value}).items() if v is not None}
    rewrite = Rewrite("m", [("weights", replace(header, metadata=metadata))])
    assert rewrite.problem or rewrite.headers()[0][1].tensors
