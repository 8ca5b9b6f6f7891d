import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.core.errors import InvalidModel, ModelNotFound, StorageError
from corral.store.oci.names import Reference
from corral.store.references import (
    OLLAMA_HOST,
    HubReference,
    RegistryReference,
    parse_name,
    parse_reference,
)
from corral.store.sources.gguf_files import tag_of
from tests.store.checkpoints import write_checkpoint


def in_a_process(home, code):
    start = "import os, pathlib, sys; from corral.store.store import Store;"
    script = f"{start} store = Store(pathlib.Path(sys.argv[1])); {code}"
    return subprocess.run([sys.executable, "-c", script, home]).returncode


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a/b", HubReference("a/b")),
        (" A/b-1.5:q4_0\r\n", HubReference("A/b-1.5", tag="Q4_0")),
        ("a/b:latest", HubReference("a/b")),
        ("hf://a/b@refs/pr/1:f16", HubReference("a/b", "refs/pr/1", "F16")),
        ("https://huggingface.co/a/b/", HubReference("a/b")),
        ("hf.co/a/b.gguf", HubReference("a/b.gguf")),
        ("hf.co/ai/b", HubReference("ai/b")),
        ("hf://a/b@v1/x/Y.gguf", HubReference("a/b", "v1", file="x/Y.gguf")),
        ("AI/Smol:Q4", RegistryReference(Reference("docker.io", "ai/smol", "Q4"))),
        ("localhost:5000/a", RegistryReference(Reference("localhost:5000", "a"))),
        ("llama3.2:1b", RegistryReference(Reference(OLLAMA_HOST, "library/llama3.2", "1b"))),
        ("ollama://me/mine", RegistryReference(Reference(OLLAMA_HOST, "me/mine"))),
    ],
)
def test_forms_of_reference(text, expected):
    assert parse_reference(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", "a b", "a/b/c", "a/b:", "a/b@../x", "a\0b", "x" * 5000, "./absent", "dir/absent.GGUF"],
    ids=lambda text: repr(text[:20]),
)
def test_what_names_no_model(store, text):
    assert store.find(text) is None
    with pytest.raises(ModelNotFound):
        store.pull(text)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.from_regex(
        r"(hf\.co/|ollama://|ai/)?([aB_.-]{1,4}/)?[aB_.-]{1,4}(@[aB/.]{1,4})?(:[aB.]{1,3})?",
        fullmatch=True,
    )
)
def test_a_name_parses_back_to_its_reference(text):
    try:
        reference = parse_name(text)
    except ModelNotFound:
        return
    assert parse_name(reference.name) == reference


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        ("Qwen3-4B-Q4_K_M.gguf", "Q4_K_M"),
        ("llama-2-7b.Q5_K_S.gguf", "Q5_K_S"),
        ("gemma-3-UD-IQ2_XXS.gguf", "UD-IQ2_XXS"),
        ("BF16/big-bf16-00001-of-00003.gguf", "BF16"),
        ("model_q4_0.GGUF", "Q4_0"),
        ("plain.gguf", "PLAIN"),
    ],
)
def test_a_file_name_gives_its_tag(name, tag):
    assert tag_of(name) == tag


def test_a_file_runs_in_place_and_its_changes_show(store, tmp_path, gguf_bytes, monkeypatch):
    path = tmp_path / "my model:v1.gguf"
    path.write_bytes(gguf_bytes["F16"])
    monkeypatch.chdir(tmp_path)
    model = store.find(path.name)
    assert (model.weights, model.size_bytes) == ((path,), len(gguf_bytes["F16"]))
    assert store.pull(model.name) == model
    assert not (tmp_path / "home").exists()
    os.utime(path, ns=(0, 0))
    assert store.find(path.name).identity != model.identity
    path.write_bytes(gguf_bytes["F16"][:-100])
    with pytest.raises(InvalidModel, match="cut short"):
        store.pull(path.name)


def test_any_shard_finds_them_all(store, tmp_path):
    shards = tuple(tmp_path / f"m-{number:05}-of-00003.gguf" for number in (1, 2, 3))
    for shard in shards:
        shard.touch()
    assert store.find(str(shards[1])).weights == shards
    shards[2].unlink()
    with pytest.raises(InvalidModel, match=r"m-00003-of-00003\.gguf is missing"):
        store.find(str(shards[0]))


@pytest.mark.parametrize(
    ("beside", "expected"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "eye-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-Eye-f16.gguf", "other-Q8_0.gguf"], "mmproj-Eye-f16.gguf"),
        (["mmproj-F16.gguf", "other-Q8_0.gguf"], None),
        (["mmproj-other-F16.gguf"], None),
    ],
)
def test_a_projector_is_taken_only_where_it_is_clearly_this_models(
    store, tmp_path, beside, expected
):
    for name in ("eye-Q4_0.gguf", *beside):
        (tmp_path / name).touch()
    projector = store.find(str(tmp_path / "eye-Q4_0.gguf")).projector
    assert (projector and projector.name) == expected


def test_a_folder_is_converted_once_and_again_when_it_changes(store, folder):
    assert store.find(str(folder)) is None
    first = store.pull(str(folder))
    blob = first.weights[0]
    assert blob.name == f"sha256-{hashlib.sha256(blob.read_bytes()).hexdigest()}"
    (folder / "notes.txt").write_text("No part of the model.")
    assert store.find(f"{folder}/") == store.find(f"{folder}:q8_0") == first
    assert store.pull(str(folder), progress=pytest.fail) == first
    (folder / "model.safetensors").rename(folder / "old")
    write_checkpoint(folder, seed=1)
    assert store.find(str(folder)) is None
    second = store.pull(str(folder))
    assert second.identity != first.identity
    shutil.rmtree(folder)
    assert store.models() == [store.find(second.name)] == [second]


def test_two_names_share_one_conversion(store, folder):
    tagged = store.pull(f"{folder}:Q8_0")
    assert store.pull(str(folder), progress=pytest.fail).weights == tagged.weights


def test_finding_a_model_needs_no_heavy_import(store, folder, tmp_path):
    store.pull(str(folder))
    heavy = {"numpy", "gguf", "huggingface_hub", "filelock"}
    code = f"assert store.find({str(folder)!r}); assert not {heavy} & set(sys.modules)"
    assert in_a_process(tmp_path / "home", code) == 0


def test_two_pulls_at_once_convert_once(store, folder):
    converting, waiting, converters = threading.Event(), threading.Event(), set()

    def watch(step):
        if step.label.startswith("Waiting"):
            waiting.set()
        else:
            converters.add(threading.get_ident())
            converting.set()
            assert waiting.wait(30)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(store.pull, str(folder), progress=watch)
        assert converting.wait(30)
        assert store.pull(str(folder), progress=watch) == first.result()
    assert len(converters) == 1


def test_an_abandoned_pull_leaves_nothing(store, folder, stored_files):
    def give_up(step):
        raise TimeoutError("the caller's own")

    with pytest.raises(TimeoutError, match="the caller's own"):
        store.pull(str(folder), progress=give_up)
    assert stored_files() == []


def test_what_a_killed_pull_leaves_is_swept_by_the_next(store, folder, tmp_path, stored_files):
    code = f"store.pull({str(folder)!r}, progress=lambda step: os._exit(9))"
    assert in_a_process(tmp_path / "home", code) == 9
    assert len(stored_files()) == 1
    assert store.models() == []
    store.pull(f"{folder}:F16")
    assert [path.parent.name for path in stored_files()] == ["blobs", "manifests"]


def test_too_little_room_is_noticed_first(store, folder, monkeypatch):
    usage = shutil.disk_usage(folder)._replace(free=2048)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StorageError, match=r"needs \d+ KiB .* only 2 KiB is free"):
        store.pull(str(folder), progress=pytest.fail)


def test_a_disk_that_fills_keeps_the_old_model(store, folder, stored_files, monkeypatch):
    old = store.pull(str(folder))
    before = stored_files()
    write_checkpoint(folder, {"num_hidden_layers": 1})

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="disk is full"):
        store.pull(str(folder))
    assert (stored_files(), store.models()) == (before, [old])


def test_a_home_that_is_a_file(store, folder, tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(StorageError, match="Not a directory"):
        store.pull(str(folder))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


DAMAGE = {
    "blob gone": lambda blob, manifest: blob.unlink(),
    "blob cut": lambda blob, manifest: os.truncate(blob, 100),
    "manifest empty": lambda blob, manifest: manifest.write_text(""),
    "no layers": lambda blob, manifest: edit(manifest, layers=[]),
    "digest is a path": lambda blob, manifest: edit(
        manifest,
        layers=[{"role": "weights", "digest": str(blob), "size_bytes": blob.stat().st_size}],
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_model_hides_no_other_and_a_pull_mends_it(
    store, folder, stored_files, damage, caplog
):
    model = store.pull(str(folder))
    blob, manifest = stored_files()
    other = store.pull(f"{folder}:F16")
    DAMAGE[damage](blob, manifest)
    assert store.find(str(folder)) is None
    assert store.models() == [other]
    problems = [entry.problem or "" for entry in store.models(damaged=True)]
    assert "damaged" in caplog.text + "".join(problems)
    assert store.pull(str(folder)).identity == model.identity
    assert len(store.models()) == 2


def test_a_newer_format_is_refused_and_left_alone(store, folder, stored_files):
    store.pull(str(folder))
    _, manifest = stored_files()
    edit(manifest, format=2)
    for use in (store.find, store.pull):
        with pytest.raises(StorageError, match="newer Corral"):
            use(str(folder))
    assert json.loads(manifest.read_text())["format"] == 2
