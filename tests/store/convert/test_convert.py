"""What a conversion writes and refuses. test_parity.py runs the results on the engine."""

import contextlib
import hashlib
import json
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from corral.core.errors import InvalidModel, ModelNotFound
from corral.core.util.progress import silent
from corral.gguf.header import read_header
from corral.store.convert.checkpoint import Unconvertible
from corral.store.convert.conversion import Conversion
from corral.store.convert.weights import Weights
from corral.store.sources.file_sets import Folder
from tests.store.checkpoints import (
    CONFIG,
    FORMS,
    GEMMA3,
    GPT2,
    QWEN2,
    QWEN3,
    TOKENIZER,
    TOKENS,
    added,
    byte_level,
    opens_with,
    write_checkpoint,
)
from tests.store.scorers import UNIGRAM, XLM_ROBERTA, framing, modules

pytestmark = pytest.mark.usefixtures("plain_install")


@pytest.fixture
def convert(store, tmp_path):
    def run(tag="", **changes):
        model = store.pull(f"{write_checkpoint(tmp_path / 'changed', **changes)}{tag}")
        return read_header(model.weights[0])

    return run


@pytest.mark.parametrize(
    ("tag", "matrices", "embeddings", "tolerance"),
    [("", "Q8_0", "Q8_0", 0.002), (":f16", "F16", "F16", 0), (":Q4_0", "Q4_0", "Q8_0", 0.04)],
)
def test_quantisations(store, tmp_path, tag, matrices, embeddings, tolerance):
    folder = write_checkpoint(tmp_path / "odd", {"intermediate_size": 40})
    reader = gguf.GGUFReader(store.pull(f"{folder}{tag}").weights[0])
    tensors = {tensor.name.removesuffix(".weight"): tensor for tensor in reader.tensors}
    names = ("blk.1.ffn_up", "token_embd", "output_norm", "blk.1.ffn_down")
    assert [tensors[n].tensor_type.name for n in names] == [matrices, embeddings, "F32", "F16"]
    stored = gguf.dequantize(tensors["blk.1.ffn_up"].data, tensors["blk.1.ffn_up"].tensor_type)
    original = load_file(folder / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
    assert np.abs(stored - original).max() <= tolerance


@pytest.mark.parametrize(
    ("form", "tag", "digest"),
    [
        ("biased", "Q8_0", "6a470d260ca9fa2b"),
        ("tied", "Q4_0", "8c867315e0fe2127"),
        ("yarn rope", "F16", "969a4d3da2c9ed69"),
        ("mistral", "Q4_0", "0f4788664f74117a"),
    ],
)
def test_the_files_of_the_converters_first_version_are_unchanged(
    store, tmp_path, form, tag, digest
):
    """Any other result needs a new CONVERTER_VERSION, and has every user convert again."""
    model = store.pull(f"{write_checkpoint(tmp_path / 'm', FORMS[form])}:{tag}")
    assert hashlib.sha256(model.weights[0].read_bytes()).hexdigest().startswith(digest)


def test_an_unknown_quantisation_lists_the_known(store, folder):
    with pytest.raises(ModelNotFound, match="only to Q8_0, F16, Q4_0, Q4_K_M, Q5_K_M, Q6_K"):
        store.pull(f"{folder}:Q3_K_M")


def test_shards_in_bf16_and_f16_convert_like_one_float32_file(store, folder):
    expected = store.pull(str(folder)).identity
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    where = {name: "a.safetensors" if "layers.0" in name else "b.safetensors" for name in tensors}
    first = {name: x.astype(np.float16) for name, x in tensors.items() if "layers.0" in name}
    save_file(first, folder / "a.safetensors")
    rest = {n: (x.view("u4") >> 16).astype("u2") for n, x in tensors.items() if n not in first}
    save_file(rest, folder / "b.safetensors")
    data = (folder / "b.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    index = data[8:end].replace(b'"U16"', b'"BF16"')
    (folder / "b.safetensors").write_bytes(struct.pack("<Q", len(index)) + index + data[end:])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    assert store.pull(str(folder)).identity == expected
    (folder / "a.safetensors").unlink()
    with pytest.raises(InvalidModel, match=r"lists a\.safetensors, which is missing"):
        store.pull(str(folder))


def test_memory_does_not_grow_with_a_tensor(store, folder, tmp_path):
    store.pull(str(folder))
    big = write_checkpoint(tmp_path / "big", {"intermediate_size": 1 << 16, "num_hidden_layers": 1})
    tracemalloc.start()
    try:
        store.pull(str(big))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (1 << 16) * CONFIG["hidden_size"] * 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(store, tmp_path, encoding):
    folder = write_checkpoint(tmp_path / "m", files={"chat_template.jinja": "one\ntwo"})
    expected = store.pull(str(folder)).identity
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert store.pull(str(folder)).identity == expected


NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "new"}]
OLD = {"tokenizer_config.json": {"chat_template": "old"}}


@pytest.mark.parametrize(
    ("files", "for_tools"),
    [
        ({"tokenizer_config.json": {"chat_template": "new"}}, None),
        ({"tokenizer_config.json": {"chat_template": NAMED}}, "tools"),
        (OLD | {"chat_template.json": {"chat_template": "new"}}, None),
        (
            OLD | {"chat_template.jinja": "new", "additional_chat_templates/tool_use.jinja": "t"},
            "t",
        ),
    ],
)
def test_the_chat_template_is_found_in_each_home(convert, files, for_tools):
    metadata = convert(files=files).metadata
    assert metadata["tokenizer.chat_template"] == "new"
    assert metadata.get("tokenizer.chat_template.tool_use") == for_tools


def test_sampling_defaults_and_further_endings(convert):
    generation = {"temperature": 1, "top_p": 0.5, "top_k": -1, "repetition_penalty": 1.25}
    files = {
        "generation_config.json": generation | {"eos_token_id": [1, 5, 6, 7]},
        "tokenizer_config.json": {"eos_token": {"content": TOKENS[5]}},
    }
    metadata = convert(files=files).metadata
    sampling = {k.split(".")[2]: x for k, x in metadata.items() if k.startswith("general.sampling")}
    assert sampling == {"temp": 1, "top_p": 0.5, "top_k": 0, "penalty_repeat": 1.25}
    assert [metadata[f"tokenizer.ggml.{k}_token_id"] for k in ("eos", "eot", "eom")] == [5, 6, 7]


FLAGGED = {"tokenizer_config.json": {"bos_token": "<s>", "add_bos_token": True}}
NESTED = {"type": "Sequence", "processors": [byte_level(), opens_with("<s>", 0)]}


@pytest.mark.parametrize(
    ("changes", "adds"),
    [({}, False), ({"files": FLAGGED}, True), ({"tokenizer": {"post_processor": NESTED}}, True)],
)
def test_an_opening_token_is_added_only_where_the_tokenizer_adds_it(convert, changes, adds):
    metadata = convert(**changes).metadata
    assert metadata["tokenizer.ggml.add_bos_token"] is adds
    assert metadata["tokenizer.ggml.add_eos_token"] is False


def test_added_tokens_infill_markers_and_spare_rows(convert):
    size = len(TOKENS)
    extra = [added(size + i, f"<fim_{x}>") for i, x in enumerate(("prefix", "middle", "suffix"))]
    extra += [added(size + 3, "<think>", special=False), added(size + 9, "<pad>", lstrip=True)]
    tokenizer = {"added_tokens": TOKENIZER["added_tokens"] + extra}
    metadata = convert(config={"vocab_size": size + 5}, tokenizer=tokenizer).metadata
    kinds = [gguf.TokenType(kind).name for kind in metadata["tokenizer.ggml.token_type"][-3:]]
    assert kinds == ["CONTROL", "USER_DEFINED", "UNUSED"]
    ids = [metadata[f"tokenizer.ggml.fim_{part}_token_id"] for part in ("pre", "mid", "suf")]
    assert ids == [size, size + 1, size + 2]


@pytest.mark.parametrize(
    ("config", "context"),
    [
        (FORMS["mistral"], 128),
        (QWEN2 | {"use_sliding_window": True}, 128),
        (QWEN2, 256),
        (GEMMA3, 256),
    ],
)
def test_a_window_that_the_engine_lacks_limits_the_context(convert, config, context):
    assert convert(config=config | {"sliding_window": 128}).get("context_length") == context


MISNAMED_PROMPT = modules("LogitScore", {"true_token_id": 5}) | {
    "config_sentence_transformers.json": {"prompts": {"legal": "x"}, "default_prompt_name": "lega"}
}
IRREGULAR = ["full_attention"] + ["sliding_attention"] * 6
STRETCHED_WINDOWS = {"rope_parameters": {"sliding_attention": {"type": "linear", "factor": 2}}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"config": {"architectures": ["MambaForCausalLM"]}}, "architecture is MambaForCausalLM"),
        ({"config": QWEN2 | {"head_dim": 32}}, "head counts"),
        ({"config": QWEN2 | {"is_causal": False}}, "is_causal is False"),
        ({"config": QWEN2 | FORMS["llama3 rope"]}, "no llama3 rotary scaling for qwen2"),
        ({"config": QWEN3 | {"attention_bias": True}}, "attention_bias is True"),
        ({"config": QWEN3 | {"architectures": ["Qwen3Model"]}}, "says how to pool"),
        ({"config": GEMMA3 | FORMS["yarn rope"]}, "no yarn rotary scaling for gemma3"),
        ({"config": GEMMA3 | {"attn_logit_softcapping": 50}}, "attn_logit_softcapping is 50"),
        ({"config": GEMMA3 | {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ({"config": GEMMA3 | {"layer_types": ["full_attention"]}}, "one entry for each layer"),
        ({"config": GEMMA3 | {"layer_types": IRREGULAR}}, "regular intervals"),
        ({"config": GEMMA3 | {"sliding_window": None}}, "no sliding_window"),
        ({"config": GEMMA3 | STRETCHED_WINDOWS}, "sliding layers have the rotary scaling linear"),
        ({"config": GPT2 | {"activation_function": "relu"}}, "activation_function is 'relu'"),
        ({"config": GPT2 | {"scale_attn_by_inverse_layer_idx": True}}, "inverse_layer_idx"),
        ({"files": modules("Pooling", {"pooling_mode": "mean"})}, "not pool by its last token"),
        ({"files": modules("LogitScore", {"true_token_id": 5})}, "engine's llama cannot be"),
        ({"config": QWEN3, "files": modules("LogitScore", {"true_token_id": 999})}, "token 999"),
        ({"config": QWEN3, "files": modules("LogitScore", {"true_token_id": 5})}, "for a query"),
        ({"config": QWEN3, "files": MISNAMED_PROMPT}, "'lega', is not one of its prompts"),
        ({"config": {"quantization_config": {"quant_method": "awq"}}}, "quantised, by awq"),
        ({"config": {"hidden_act": "relu"}}, "hidden_act is 'relu'"),
        ({"config": {"rope_scaling": {"type": "yarn", "mscale": 2}}}, "rope_scaling.mscale"),
        ({"config": {"num_key_value_heads": 3}}, "head counts"),
        ({"config": {"eos_token_id": None}}, "no token that ends"),
        ({"config": {"eos_token_id": [1, 5, 6, 7]}}, "4 end tokens"),
        ({"config": {"vocab_size": 10}}, "more tokens than the model's 10"),
        ({"files": {"config.json": CONFIG | {"num_hidden_layers": 9999}}}, "layers is 9999"),
        ({"files": {"config.json": CONFIG | {"num_hidden_layers": 3}}}, "lack model.layers.2"),
        ({"files": {"config.json": CONFIG | {"num_hidden_layers": 1}}}, "include model.layers.1"),
        ({"files": {"config.json": CONFIG | {"intermediate_size": 32}}}, "has shape"),
        ({"files": {"config.json": "{"}}, "config.json in .* is not JSON"),
        ({"files": {"tokenizer.json": "version https://git-lfs"}}, "git lfs pull"),
        ({"files": {"model.safetensors": "version https://git-lfs"}}, "git lfs pull"),
        ({"files": {"model.safetensors": ""}}, "not a whole safetensors file"),
        ({"files": {"model.safetensors": "<html>Not found"}}, "not a whole safetensors file"),
        ({"tokenizer": {"model": {"type": "Unigram", "vocab": []}}}, "Unigram"),
        ({"tokenizer": {"normalizer": {"type": "NFKC"}}}, "NFKC"),
        ({"tokenizer": {"pre_tokenizer": byte_level(use_regex=False)}}, "pre_tokenizer"),
        ({"tokenizer": {"pre_tokenizer": None}}, "pre_tokenizer"),
        ({"tokenizer": {"added_tokens": [added(0, "a")]}}, "'a' appears twice"),
        ({"tokenizer": {"added_tokens": [added(0, "<s>", special=False, rstrip=True)]}}, "rstrip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_converted_is_refused_by_name(convert, stored_files, changes, cause):
    with pytest.raises(InvalidModel, match=cause) as raised:
        convert(**changes)
    assert "\n" not in str(raised.value)
    assert stored_files() == []


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.float32("nan"), "value nan"), (np.float32(1e6), r"value 1e\+06"), (np.int8(1), "as I8")],
)
def test_weights_that_would_give_nonsense(store, folder, stored_files, value, cause):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = np.full(tensors["lm_head.weight"].shape, value)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InvalidModel, match=f"lm_head.weight .*{cause}"):
        store.pull(f"{folder}:F16")
    assert stored_files() == []


def test_cut_weights(store, folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InvalidModel, match="cut short"):
        store.pull(str(folder))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 70), st.sampled_from(b'0129-",[]{}\0'))
def test_a_damaged_index_gives_a_typed_error_or_whole_tensors(tmp_path_factory, at, byte):
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    save_file({"w": np.ones((12, 3), np.float32)}, path)
    data = bytearray(path.read_bytes())
    data[at] = byte
    path.write_bytes(data)
    with contextlib.suppress(InvalidModel, Unconvertible):
        weights = Weights([path], str)
        assert all(weights.whole(name).shape == shape for name, shape in weights.shapes.items())


BERT = {"architectures": ["BertModel"], "vocab_size": 4}
WORD_PIECE = {
    "normalizer": {"type": "BertNormalizer"},
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 0], "sep": ["[SEP]", 1]},
    "model": {"type": "WordPiece", "vocab": {"[CLS]": 0, "[SEP]": 1, "a": 2, "##a": 3}},
}
POOLING = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
BY_MAXIMUM = {"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": [POOLING], **BY_MAXIMUM}, "pools by max_tokens"),
        ({"modules.json": [{"path": "2_Dense", "type": "models.Dense"}]}, "Dense module"),
        ({"config.json": BERT | {"position_embedding_type": "relative_key"}}, "relative_key"),
        ({"config.json": {"architectures": ["BertForSequenceClassification"]}}, "gives 2 scores"),
    ],
)
def test_a_bert_that_the_engine_would_get_wrong(convert, files, cause):
    with pytest.raises(InvalidModel, match=cause):
        convert(files={"config.json": BERT, "tokenizer.json": WORD_PIECE} | files)


def unigram(**changes):
    return {"model": UNIGRAM["model"] | changes}


def mapped(text):
    return {"normalizer": {"type": "Precompiled", "precompiled_charsmap": text}}


SPLIT_FIRST = [{"type": "WhitespaceSplit"}, UNIGRAM["pre_tokenizer"]]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer": unigram(unk_id=None)}, "no token for unknown text"),
        ({"tokenizer": unigram(unk_id=999)}, "no token for unknown text"),
        ({"tokenizer": unigram(vocab=[["a", -1]] * 9)}, "'a' appears twice"),
        ({"tokenizer": unigram(vocab=[["a", "low"]])}, "'low'"),
        ({"tokenizer": {"normalizer": {"type": "Strip"}}}, "damaged: missing field"),
        ({"tokenizer": mapped("é")}, "precompiled_charsmap .* is damaged"),
        ({"tokenizer": mapped("/wAAAAAAAAAA")}, "precompiled_charsmap .* is damaged"),
        ({"config": {"pad_token_id": 257}}, "no positions"),
        (
            {
                "config": {
                    "architectures": ["XLMRobertaForSequenceClassification"],
                    "id2label": {"0": "score"},
                },
                "tokenizer": {"post_processor": framing("<s> $A </s>", "$A $B", {})},
            },
            "joins two texts",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_xlm_roberta_that_the_engine_would_get_wrong(convert, changes, cause):
    config, tokenizer = (changes.get(part, {}) for part in ("config", "tokenizer"))
    with pytest.raises(InvalidModel, match=cause):
        convert(
            config=XLM_ROBERTA | config, tokenizer=UNIGRAM | tokenizer, files=changes.get("files")
        )


@settings(max_examples=60)
@given(st.data())
def test_any_damage_to_a_setting_gives_a_typed_error_or_a_plan(tmp_path_factory, data):
    config, tokenizer = data.draw(
        st.sampled_from([(GEMMA3, {}), (GPT2, {}), (QWEN3, {}), (XLM_ROBERTA, UNIGRAM)])
    )
    folder = write_checkpoint(tmp_path_factory.mktemp("damaged"), config, tokenizer)
    path = folder / data.draw(st.sampled_from(["config.json", "tokenizer.json"]))
    place = whole = json.loads(path.read_text("utf-8"))
    while True:
        key = data.draw(st.sampled_from(list(place) if type(place) is dict else range(len(place))))
        if not (place[key] and isinstance(place[key], dict | list) and data.draw(st.booleans())):
            break
        place = place[key]
    place[key] = data.draw(st.sampled_from([None, 0, -1, 1, 3, 1e99, "", "x", [], {}, [[]], True]))
    path.write_text(json.dumps(whole), "utf-8")
    with contextlib.suppress(InvalidModel):
        assert Conversion(Folder(folder), None, folder, silent).headers()["weights"].tensors
