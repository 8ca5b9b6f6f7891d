"""Checkpoints that go to llama.cpp's own converter, against transformers on the same weights."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from sentence_transformers import SentenceTransformer

import corral
from corral.core.errors import InvalidModel
from corral.gguf.header import read_header
from corral.store.downloads import engine_source as source
from corral.store.sources.file_sets import Folder
from corral.store.store import Store
from tests.support.helpers import MINILM, SMOL
from tests.support.scripts import TEXTS

PROMPT = "The quick brown fox jumps over the lazy dog, and 12 more."
SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.fixture
def store(store, engine_source):
    """With the engine's source already fetched."""
    (tools := store.disk.root / "converter").mkdir(parents=True)
    (tools / source.VERSION).symlink_to(engine_source)
    return store


def saved(folder, config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    (model := auto.from_config(config).eval()).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(SMOL, name), folder / name)
    return model


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_same_logprobs(path, reference, tolerance):
    with corral.load(path) as model:
        tokens = model.complete(PROMPT, max_tokens=1, prompt_logprobs=0).prompt_tokens
    ids = torch.tensor([[token.id for token in tokens]])
    with torch.no_grad():
        expected = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    assert [t.logprob for t in tokens[1:]] == pytest.approx(expected.tolist(), abs=tolerance)


def test_an_architecture_that_only_the_engines_converter_knows(home, tmp_path):
    """It is fetched as it is for a user. The repository's own code is named, and never run."""
    reference = saved(folder := tmp_path / "m", transformers.SmolLM3Config(**SHAPE))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.A", "own.B"]})
    steps, store = [], Store(tmp_path / "home")
    model = store.pull(f"{folder}:F16", progress=steps.append)
    assert_same_logprobs(model.weights[0], reference, 0.03)
    converting = [step for step in steps if step.label == "Converting to F16"]
    assert (len(converting) > 10, converting[-1].done) == (True, converting[-1].total)
    assert not (tmp_path / "ran").exists()
    assert store.find(f"{folder}:F16") == model


def test_experts_in_a_k_quant_are_as_the_preview_says(home, store, tmp_path):
    config = transformers.Qwen3MoeConfig(**SHAPE, **EXPERTS, norm_topk_prob=True, head_dim=64)
    reference, previews = saved(folder := tmp_path / "m", config), []
    path = store.pull(f"{folder}:Q6_K", check=previews.append).weights[0]
    tensors, (foreseen,) = read_header(path).tensors, previews[0].weights
    assert [(t.name, t.shape, t.type) for t in tensors] == [
        (t.name, t.shape, t.type) for t in foreseen.tensors
    ]
    types = {tensor.name.removesuffix(".weight"): tensor.type for tensor in tensors}
    assert [types[f"blk.0.ffn_{part}"] for part in ("up_exps", "gate_inp")] == ["Q6_K", "F32"]
    sizes = previews[0].variants
    assert sizes["Q4_K_M"] < sizes["Q6_K"] < sizes["Q8_0"] < sizes["F16"]
    assert_same_logprobs(path, reference, 0.5)


def test_a_converter_that_trusts_remote_code_gets_to_run_none(store, tmp_path, monkeypatch):
    """Its Dream asks for that trust, and a cached repository has the code that is named."""
    saved(folder := tmp_path / "m", transformers.SmolLM3Config(**SHAPE))
    cached = tmp_path / "hub" / "models--acme--code"
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    for place in (folder, snapshot):
        (place / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass A: pass")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    change(folder / "config.json", architectures=["DreamModel"], model_type="acme")
    for code in ("own.A", "acme/code--own.A"):
        settings = {"tokenizer_class": "A", "auto_map": {"AutoTokenizer": [code, None]}}
        change(folder / "tokenizer_config.json", **settings)
        with pytest.raises(InvalidModel, match="its own code"):
            store.pull(str(folder))
        assert not (tmp_path / "ran").exists()


def test_gemmas_vision_tower_becomes_a_projector(home, store, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
        "vision_use_head": False,
    }
    text = SHAPE | {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 64}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    reference = saved(folder := tmp_path / "m", config, transformers.AutoModelForImageTextToText)
    # transformers starts this at zero, which would make every image the same.
    torch.nn.init.normal_(reference.model.multi_modal_projector.mm_input_projection_weight)
    reference.save_pretrained(folder)
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 4}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    stored, found = store.pull(f"{folder}:F16"), {}
    assert "vision" in stored.summary().abilities
    with corral.load(stored.weights[0], projector=stored.projector) as model:
        for colour in ("red", "blue"):
            Image.new("RGB", (56, 56), colour).save(path := tmp_path / f"{colour}.png")
            reply = model.chat("What?", images=[path], max_tokens=1, temperature=0, logprobs=0)
            found[colour] = reply.tokens[0].logprob
    assert abs(found["red"] - found["blue"]) > 0.01


def test_an_embedder_gets_its_pooling_and_its_tokenizer(home, store, tmp_path):
    config = transformers.DistilBertConfig(dim=64, hidden_dim=64, n_layers=2, n_heads=2)
    config.initializer_range = 0.2
    saved(folder := tmp_path / "m", config, transformers.AutoModel)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MINILM, name), folder / name)
    expected = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True)
    with corral.load(store.pull(str(folder)).weights[0]) as model:
        assert (model.embed(TEXTS) * expected).sum(axis=1).min() > 0.999


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["AcmeForCausalLM"]}, "'AcmeForCausalLM' not supported"),
        ({"architectures": ["RND1"]}, "a diffusion model"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_fetched(store, tmp_path, fetched, fields, cause):
    saved(folder := tmp_path / "m", transformers.Qwen3MoeConfig(**SHAPE, **EXPERTS))
    change(folder / "config.json", **fields)
    with pytest.raises(InvalidModel, match=cause):
        store.pull(str(folder))
    assert "model.safetensors" not in fetched


def test_without_the_extra_the_refusal_has_the_install_line(
    store, tmp_path, fetched, plain_install
):
    saved(folder := tmp_path / "m", transformers.SmolLM3Config(**SHAPE))
    with pytest.raises(InvalidModel, match=r"SmolLM3ForCausalLM.* pip install '\.\[convert\]'"):
        store.pull(str(folder))
    assert fetched == {"config.json"}


def test_pickled_weights_are_not_read(store, tmp_path):
    model = saved(folder := tmp_path / "m", transformers.SmolLM3Config(**SHAPE))
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    index = {"weight_map": dict.fromkeys(model.state_dict(), "pytorch_model.bin")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InvalidModel, match=r"pytorch_model\.bin"):
        store.pull(str(folder))


@pytest.fixture
def fetched(monkeypatch):
    names, fetch = set(), Folder.fetch
    monkeypatch.setattr(Folder, "fetch", lambda self, x: names.update(x) or fetch(self, x))
    return names
