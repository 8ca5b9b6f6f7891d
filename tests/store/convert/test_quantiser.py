"""The K-quants, beside llama.cpp's own tool, and the process that makes them."""

import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import corral
from corral.core.errors import EngineError, InvalidModel
from corral.core.util.progress import silent
from corral.gguf.header import read_header
from corral.store.convert import quantiser, quantiser_child
from corral.store.convert.conversion import Conversion
from corral.store.sources.file_sets import Folder
from tests.engine.conftest import llama_server  # noqa: F401
from tests.store.checkpoints import GPT2, PROMPT, QWEN2, write_checkpoint

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 9}
# llama.cpp takes 80 layers with shared key heads for the 70B model.
DEEP = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
DEEP |= {"intermediate_size": 32, "num_hidden_layers": 80}


def tensors_of(path):
    return {
        tensor.name: (tensor.type, np.fromfile(path, "u1", tensor.size_bytes, offset=tensor.offset))
        for tensor in read_header(path).tensors
    }


def children():
    found = psutil.Process().children()
    return [
        p for p in found if quantiser_child.__file__ in (p.as_dict(["cmdline"])["cmdline"] or ())
    ]


@pytest.mark.parametrize(
    ("tag", "config"),
    [
        ("Q4_K_M", WIDE),
        ("Q4_K_M", WIDE | GPT2 | {"intermediate_size": 96}),
        ("Q4_K_M", DEEP),
        ("Q5_K_M", WIDE | QWEN2 | {"intermediate_size": 96}),
        ("Q6_K", WIDE | {"intermediate_size": 40, "tie_word_embeddings": True}),
    ],
)
def test_the_tensors_are_those_of_llama_quantize(store, tmp_path, llama_server, tag, config):  # noqa: F811
    folder, reference = write_checkpoint(tmp_path / "m", config), tmp_path / "reference.gguf"
    # Unlike sixty-fourths, these are not exact in F16.
    weights, random = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    noisy = {name: x + random.random(x.shape, np.float32) / 64 for name, x in weights.items()}
    save_file(noisy, folder / "model.safetensors")
    command = [llama_server.with_name("llama-quantize"), store.pull(f"{folder}:F16").weights[0]]
    subprocess.run([*command, reference, tag], check=True, capture_output=True)
    path = store.pull(f"{folder}:{tag}").weights[0]
    ours, theirs = tensors_of(path), tensors_of(reference)
    assert {name: x[0] for name, x in ours.items()} == {name: x[0] for name, x in theirs.items()}
    # Two compilers may round a block in different ways.
    assert min((ours[name][1] == theirs[name][1]).mean() for name in ours) > 0.98
    file_types = {read_header(each).metadata["general.file_type"] for each in (path, reference)}
    assert file_types == {gguf.LlamaFileType[f"MOSTLY_{tag}"]}
    assert children() == []


def test_sizes_are_known_without_the_quantiser_and_the_result_runs(own_home, tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path / "m", WIDE | {"intermediate_size": 96})
    with monkeypatch.context() as patch:
        patch.setattr(quantiser, "_COMMAND", ("no-such-program",))
        foreseen = Conversion(Folder(folder), None, tmp_path, silent).variants()
        assert corral.fit(f"{folder}:q4_k_m").quantisations.keys() == foreseen.keys()
    for tag, size_bytes in foreseen.items():
        path = corral.pull(f"{folder}:{tag}", progress=False).path
        assert sum(tensor.size_bytes for tensor in read_header(path).tensors) == size_bytes
    with corral.load(f"{folder}:Q4_K_M") as model:
        assert model.complete(PROMPT, max_tokens=4, ignore_eos=True).usage.completion_tokens == 4


def test_a_quantiser_that_is_killed_leaves_nothing(store, tmp_path, stored_files):
    def kill(step):
        for child in children() if step.label.startswith("Converting") else ():
            child.kill()

    with pytest.raises(EngineError, match=r"quantiser stopped .* Q8_0"):
        store.pull(f"{write_checkpoint(tmp_path / 'm', WIDE)}:Q4_K_M", progress=kill)
    assert stored_files() == []


def test_a_cancelled_conversion_ends_the_quantiser(store, tmp_path, stored_files):
    def cancel(step):
        if step.label.startswith("Converting"):
            assert children()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.pull(f"{write_checkpoint(tmp_path / 'm', WIDE)}:Q6_K", progress=cancel)
    assert (children(), stored_files()) == ([], [])


def test_a_wheel_without_the_quantiser_is_found_out_before_the_download(tmp_path, monkeypatch):
    stand_in = "import ctypes; ctypes.CDLL = lambda path: None; import runpy, sys; "
    stand_in += f"runpy.run_path({quantiser_child.__file__!r}, run_name='__main__')"
    monkeypatch.setattr(quantiser, "_COMMAND", (sys.executable, "-c", stand_in))
    source, fetched = Folder(write_checkpoint(tmp_path / "m", WIDE)), []
    fetch = source.fetch
    source.fetch = lambda names: fetched.extend(names) or fetch(names)
    with pytest.raises(InvalidModel, match="does not export its quantiser"):
        Conversion(source, "Q5_K_M", tmp_path, silent).write(tmp_path, silent)
    assert "config.json" in fetched
    assert "model.safetensors" not in fetched
