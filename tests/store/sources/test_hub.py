import errno
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from huggingface_hub import constants, file_download, hf_hub_download

import corral
from corral.core.configuration.config import Config
from corral.core.errors import AccessDenied, DownloadFailed, InvalidModel, ModelNotFound
from corral.runtime.runtime import Runtime
from corral.store.store import Store
from tests.store.checkpoints import write_checkpoint
from tests.store.hub_server import serving_hub
from tests.support import draft_heads
from tests.support.gguf_files import split
from tests.support.helpers import corral_cli, greedy
from tests.support.tiny import layout_of, tiny_model, write_model


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def published(hub, gguf_bytes):
    files = {
        "Tiny-F16.gguf": gguf_bytes["F16"],
        "Tiny-Q4_K_M.gguf": gguf_bytes["Q4_0"],
        "more/tiny.q8_0.gguf": gguf_bytes["Q8_0"],
        "README.md": b"A model.",
    }
    hub.publish("Acme/Tiny-GGUF", files)
    return files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("reference", "file"),
    [
        ("Acme/Tiny-GGUF", "Tiny-Q4_K_M.gguf"),
        ("hf.co/acme/tiny-gguf:f16", "Tiny-F16.gguf"),
        ("Acme/Tiny-GGUF:Q8_0", "more/tiny.q8_0.gguf"),
        ("Acme/Tiny-GGUF:Tiny-F16.gguf", "Tiny-F16.gguf"),
    ],
)
def test_a_tag_picks_one_file(hub, store, published, reference, file):
    assert store.find(reference) is None
    model = store.pull(reference)
    assert model.weights[0].read_bytes() == published[file]
    assert hub.downloads == [file]
    assert model.name.startswith("Acme/Tiny-GGUF")
    hub.requests = 0
    assert store.find(reference.swapcase()) == store.find(model.name) == model
    assert hub.requests == 0


def test_the_default_also_answers_to_its_own_tag(store, published):
    model = store.pull("Acme/Tiny-GGUF")
    assert store.find("acme/tiny-gguf:q4_k_m") == model
    assert store.find("acme/tiny-gguf:f16") is None


def test_a_file_shares_its_space_with_the_cache_and_outlives_it(store, published, tmp_path):
    model = store.pull("Acme/Tiny-GGUF")
    assert model.weights[0].stat().st_nlink == 2
    shutil.rmtree(tmp_path / "cache")
    assert store.find("Acme/Tiny-GGUF") == store.pull("Acme/Tiny-GGUF") == model


def test_a_projector_comes_along(hub, store, gguf_bytes):
    names = {"m-Q8_0.gguf": "Q8_0", "mmproj-BF16.gguf": "Q4_0", "mmproj-F16.gguf": "F16"}
    hub.publish("a/b", {name: gguf_bytes[tag] for name, tag in names.items()})
    assert store.pull("a/b").projector.read_bytes() == gguf_bytes["F16"]


@pytest.mark.parametrize(
    "reference",
    [
        "hf://acme/tiny-gguf/more/tiny.q8_0.gguf",
        "hf://Acme/Tiny-GGUF@main/more/tiny.q8_0.gguf",
        "https://huggingface.co/Acme/Tiny-GGUF/resolve/main/more/tiny.q8_0.gguf?download=true",
    ],
)
def test_a_file_by_its_address(store, published, reference):
    model = store.pull(reference)
    assert model.weights[0].read_bytes() == published["more/tiny.q8_0.gguf"]
    assert model.name == "hf://Acme/Tiny-GGUF/more/tiny.q8_0.gguf"
    assert store.find(model.name) == model


def test_shards_in_a_subfolder_are_pulled_and_run_as_one(hub, own_home, tmp_path):
    whole = tiny_model(tmp_path, "llama")
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in split(whole, tmp_path / "m", 3)}
    hub.publish("a/b", files)
    assert corral.fit("a/b").quantisations.keys() == {"Q8_0"}
    assert greedy("a/b") == greedy(whole)
    assert corral_cli("rm", "a/b").returncode == 0
    assert not list(own_home.glob("models/shards/*"))


def test_with_no_tag_the_best_that_fits_is_taken_and_kept(hub, store, gguf_bytes):
    sizes = {"Q4_K_M": "F16", "Q3_K_M": "Q8_0", "Q2_K": "Q4_0"}
    hub.publish("a/b", {f"m-{tag}.gguf": gguf_bytes[real] for tag, real in sizes.items()})

    def check(preview):
        if preview.weights[0].file_bytes > len(gguf_bytes["Q8_0"]):
            raise corral.DoesNotFit("too large")

    assert store.preview("a/b", check=check).variant == "Q3_K_M"
    assert store.pull("a/b", check=check) == store.pull("a/b") == store.find("a/b:Q3_K_M")
    assert store.find("a/b").weights[0].read_bytes() == gguf_bytes["Q8_0"]
    with pytest.raises(corral.DoesNotFit):
        store.pull("a/b:Q4_K_M", check=check)


def test_only_a_changed_source_is_converted_again(hub, store, folder, tmp_path):
    hub.publish("a/b", contents(folder))
    first = store.pull("a/b")
    hub.downloads.clear()
    hub.publish("a/b", contents(folder) | {"README.md": b"New words."})
    assert store.pull("a/b") == first
    assert hub.downloads == []
    hub.publish("a/b", contents(write_checkpoint(tmp_path / "next", seed=1)))
    assert store.find("a/b") == first
    assert store.pull("a/b").identity != first.identity
    assert hub.downloads == ["model.safetensors"]


def test_revisions_are_separate_models(hub, store, gguf_bytes):
    old = hub.publish("a/b", {"m.gguf": gguf_bytes["F16"]})
    hub.publish("a/b", {"m.gguf": gguf_bytes["Q8_0"]})
    hub.publish("a/b", {"m.gguf": gguf_bytes["Q4_0"]}, branch="refs/pr/1")
    for revision, tag in {f"@{old}": "F16", "": "Q8_0", "@refs/pr/1": "Q4_0"}.items():
        assert store.pull(f"a/b{revision}").weights[0].read_bytes() == gguf_bytes[tag]
    assert len(store.models()) == 3
    assert store.find("a/b@main") == store.find("a/b")


def test_a_gated_repository_needs_the_token(hub, store, published, monkeypatch):
    hub.gate_token = "hf_member"
    with pytest.raises(AccessDenied, match=r"is gated.*HF_TOKEN"):
        store.pull("Acme/Tiny-GGUF")
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    assert store.pull("Acme/Tiny-GGUF") in store.models()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("Acme/Absent", "no model Acme/Absent"),
        ("Acme/Tiny-GGUF@v9", "no branch, tag or commit called 'v9'"),
        ("Acme/Tiny-GGUF:Q4_K", "It has: F16, Q4_K_M, Q8_0"),
    ],
)
def test_what_does_not_exist(store, published, reference, message):
    with pytest.raises(ModelNotFound, match=message):
        store.pull(reference)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"m.gguf": b"<html>"}, "m.gguf in a/b is a web page"),
        ({"pytorch_model.bin": b"PK"}, "neither GGUF nor safetensors"),
        ({"m-00001-of-00002.gguf": b""}, "m-00002-of-00002.gguf is missing"),
    ],
)
def test_a_repository_with_no_usable_model(hub, store, stored_files, files, message):
    hub.publish("a/b", files)
    with pytest.raises(InvalidModel, match=message):
        store.pull("a/b")
    assert stored_files() == []


@pytest.mark.parametrize(
    "change",
    [
        {"config": {"architectures": ["MambaForCausalLM"]}},
        {"config": {"rope_scaling": {"rope_type": "longrope"}}},
        {"tokenizer": {"pre_tokenizer": {"type": "Whitespace"}}},
    ],
)
def test_a_refusal_comes_before_the_weights(hub, store, tmp_path, change):
    hub.publish("a/b", contents(write_checkpoint(tmp_path / "other", **change)))
    with pytest.raises(InvalidModel, match="Use a GGUF repository"):
        store.pull("a/b")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        ((503, {}, b""), DownloadFailed, "HTTP 503"),
        ((403, {}, b""), AccessDenied, "HTTP 403"),
        ((200, {}, b"<html>Sign in to this network"), DownloadFailed, "unusable answer"),
    ],
)
def test_a_hub_that_misbehaves(hub, store, answer, error, message):
    hub.fixed_answer = answer
    with pytest.raises(error, match=message):
        store.pull("a/b")


def test_a_corrupt_download_is_refused_and_then_replaced(hub, store, published, stored_files):
    hub.corrupts = True
    with pytest.raises(DownloadFailed, match="digest"):
        store.pull("Acme/Tiny-GGUF")
    assert stored_files() == []
    hub.corrupts = False
    assert store.pull("Acme/Tiny-GGUF").weights[0].read_bytes() == published["Tiny-Q4_K_M.gguf"]


def test_without_a_network_only_what_is_here_works(hub, store, published, tmp_path, caplog):
    model = store.pull("Acme/Tiny-GGUF")
    hub.stop()
    assert store.pull("Acme/Tiny-GGUF") == model
    assert "Using the copy" in caplog.text
    assert Store(tmp_path / "second").pull("acme/tiny-gguf").identity == model.identity
    for reference in ("Acme/Tiny-GGUF:F16", "Acme/Other"):
        with pytest.raises(DownloadFailed, match=f"Cannot reach {hub.url}"):
            store.pull(reference)


def test_offline_mode_converts_from_the_cache(hub, store, folder, tmp_path):
    hub.publish("a/b", contents(folder))
    code = (
        "import pathlib, sys; from corral.store.store import Store;"
        "Store(pathlib.Path(sys.argv[1])).pull(sys.argv[2])"
    )
    command = [sys.executable, "-c", code, tmp_path / "home"]
    subprocess.run([*command, "a/b"], check=True)
    hub.requests = 0
    subprocess.run([*command, "a/b:F16"], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert hub.requests == 0
    converted = store.find("a/b:F16")
    assert converted is not None
    assert store.pull("a/b:F16") == converted


def test_offline_mode_names_itself(store, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadFailed, match="HF_HUB_OFFLINE"):
        store.pull("a/b")


def test_a_stalled_download_shows_progress_and_can_be_abandoned(
    hub, store, gguf_bytes, stored_files
):
    data = gguf_bytes["F16"] + bytes(5 << 20)
    hub.publish("a/b", {"m.gguf": data})

    def give_up(step):
        if hub.downloads:
            raise KeyboardInterrupt

    hub.flowing.clear()
    with pytest.raises(KeyboardInterrupt):
        store.pull("a/b", progress=give_up)
    assert stored_files() == []
    hub.flowing.set()
    steps = []
    store.pull("a/b", progress=steps.append)
    last = [step for step in steps if step.label == "Downloading m.gguf"][-1]
    assert last.done == last.total == len(data)


def test_a_mirror_that_knows_only_branches(hub, store, gguf_bytes):
    commit = hub.publish("acme/tiny", {"tiny.gguf": gguf_bytes["Q8_0"]})
    del hub.repositories["acme/tiny"][1][commit]
    assert store.pull("acme/tiny").weights[0].read_bytes() == gguf_bytes["Q8_0"]


def test_unsloths_dynamic_quantisations(hub, store, gguf_bytes):
    tags = {"UD-IQ1_S": "Q4_0", "UD-Q4_K_M": "F16", "Q8_0": "Q8_0"}
    hub.publish("a/b", {f"m-{tag}.gguf": gguf_bytes[real] for tag, real in tags.items()})
    default = store.pull("a/b")
    assert default.manifest.variant == "UD-Q4_K_M"
    assert store.pull("a/b:Q4_K_M").weights == default.weights
    assert store.find("a/b:q4_k_m").weights == store.find("a/b:UD-Q4_K_M").weights
    assert hub.downloads == ["m-UD-Q4_K_M.gguf"]


@pytest.fixture
def gemma(tmp_path):
    """The bytes of a Gemma 4, of its draft head, and of a head for a wider model."""
    layouts = [draft_heads.assistant(layout_of("gemma4", width=width)) for width in (256, 384)]
    paths = [write_model(tmp_path / f"{at}.gguf", layout) for at, layout in enumerate(layouts)]
    return [path.read_bytes() for path in (tiny_model(tmp_path, "gemma4", width=256), *paths)]


@pytest.mark.parametrize("name", ["MTP/g-Q4_0-MTP.gguf", "mtp-g.gguf", "g-Q4_0-MTP.gguf"])
def test_a_draft_head_comes_along_and_is_never_the_model(hub, store, gemma, name):
    weights, head, _ = gemma
    hub.publish("a/b", {"g-Q8_0.gguf": weights, name: head})
    preview = store.preview("a/b")
    assert (list(preview.variants), preview.draft_head.file_bytes) == (["Q8_0"], len(head))
    assert hub.downloads == []
    model = store.pull("a/b")
    assert (model.weights[0].read_bytes(), model.draft_head.read_bytes()) == (weights, head)
    assert store.find("a/b") == model
    with pytest.raises(ModelNotFound, match=r"It has: Q8_0\.$"):
        Store(store.disk.root / "other").pull("a/b:Q4_0")
    store.remove(model)
    assert not model.draft_head.exists()


def test_no_head_is_fetched_for_an_engine_that_cannot_draft_with_images(
    hub, tmp_path, gemma, gguf_bytes
):
    projector = gguf_bytes["F16"]
    files = {"g-Q8_0.gguf": gemma[0], "mtp-g.gguf": gemma[1]}
    hub.publish("a/seer", files | {"mmproj-F16.gguf": projector})
    hub.publish("a/plain", files)
    store = Runtime(Config(tmp_path / "hookless", {"native": False})).store
    assert (store.pull("a/seer").draft_head, "mtp-g.gguf" in hub.downloads) == (None, False)
    assert store.pull("a/plain").draft_head
    assert Store(tmp_path / "hooked").pull("a/seer").draft_head


def test_a_head_that_is_published_later_is_all_that_a_pull_fetches(hub, store, gemma):
    hub.publish("a/b", {"g-Q8_0.gguf": gemma[0]})
    assert store.pull("a/b").draft_head is None
    hub.publish("a/b", {"g-Q8_0.gguf": gemma[0], "mtp-g.gguf": gemma[1]})
    assert store.pull("a/b").draft_head
    assert hub.downloads == ["g-Q8_0.gguf", "mtp-g.gguf"]


def test_a_head_that_cannot_run_is_not_fetched(hub, store, gemma, caplog):
    weights, head, wider = gemma
    files = {"g-Q8_0.gguf": weights, "mtp-g-Q8_0.gguf": wider, "mtp-g-F16.gguf": bytes(1 << 20)}
    hub.publish("a/b", files)
    assert store.pull("a/b").draft_head is None
    assert "left out. mtp-g-Q8_0.gguf cannot draft for g-Q8_0.gguf" in caplog.text
    hub.publish("a/b", files | {"MTP/g-F32-MTP.gguf": head})
    assert store.pull("a/b").draft_head.read_bytes() == head
    assert hub.downloads == ["g-Q8_0.gguf", "MTP/g-F32-MTP.gguf"]


def test_a_model_with_its_own_head_is_a_model_and_needs_no_other(hub, store, tmp_path):
    plain = layout_of("qwen35")
    whole, head = (
        write_model(tmp_path / "m.gguf", make(plain)).read_bytes()
        for make in (draft_heads.with_mtp, draft_heads.mtp)
    )
    bare = tiny_model(tmp_path, "qwen35").read_bytes()
    hub.publish("a/b", {"q-Q4_0-MTP.gguf": whole, "q-Q8_0.gguf": bare, "mtp-q.gguf": head})
    model = store.pull("a/b:Q4_0")
    assert (model.weights[0].read_bytes(), model.draft_head) == (whole, None)
    hub.publish("a/heads", {"mtp-q.gguf": head})
    with pytest.raises(InvalidModel, match=r"only draft heads.*hf://a/heads/mtp-q\.gguf"):
        store.pull("a/heads")


@pytest.mark.parametrize("route", ["info", "file"])
def test_a_rate_limit_is_waited_out_and_told(hub, store, published, caplog, route):
    hub.limits[route], steps = [0], []
    assert store.pull("Acme/Tiny-GGUF", progress=steps.append, check=lambda _: None)
    assert "limiting requests (HTTP 429). Waiting 1 s" in caplog.text
    waits = [(step.done, step.total) for step in steps if step.label.startswith("Waiting")]
    assert (waits[0], waits[-1]) == ((0, 1), (1, 1))


def test_a_long_wait_can_be_abandoned_and_a_longer_one_is_refused(
    hub, store, published, monkeypatch, caplog
):
    def give_up(step):
        if step.label.startswith("Waiting"):
            raise KeyboardInterrupt

    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", os.devnull)
    hub.limits["info"] = [299, 3600]
    with pytest.raises(KeyboardInterrupt):
        store.pull("Acme/Tiny-GGUF", progress=give_up)
    assert ("Waiting 300 s" in caplog.text, hub.limits["info"]) == (True, [3600])
    with pytest.raises(DownloadFailed, match=r"HF_TOKEN\. It asks for a wait of 3601 s"):
        store.pull("Acme/Tiny-GGUF")


@pytest.fixture(params=[["symlink"], ["symlink", "link"], ["link"]], ids=" or ".join)
def without_links(request, monkeypatch):
    """As on Windows without developer mode, on exFAT, and on some shared folders."""

    def refuse(*arguments, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(file_download, "_are_symlinks_supported_in_dir", {})
    for name in request.param:
        monkeypatch.setattr(os, name, refuse)


def copies(root, content):
    found = [path for path in root.rglob("*") if path.is_file() and path.read_bytes() == content]
    return len({path.stat().st_ino for path in found})


@pytest.mark.filterwarnings("error")
def test_a_file_system_without_links_holds_one_copy(store, published, tmp_path, without_links):
    content = published["Tiny-Q4_K_M.gguf"]
    model = store.pull("Acme/Tiny-GGUF")
    assert model.weights[0].read_bytes() == content
    assert copies(tmp_path, content) == 1
    assert store.pull("Acme/Tiny-GGUF") == model


@pytest.mark.filterwarnings("error")
def test_so_it_does_of_weights_to_convert(hub, store, folder, tmp_path, without_links):
    hub.publish("a/b", files := contents(folder))
    store.pull("a/b")
    assert copies(tmp_path / "cache", files["model.safetensors"]) == 1


def test_so_it_does_of_shards(hub, store, tiny, tmp_path, without_links, stored_files):
    shards = split(tiny, tmp_path / "m", 2)
    hub.publish("a/b", files := {path.name: path.read_bytes() for path in shards})
    for path in shards:
        path.unlink()
    model = store.pull("a/b")
    assert [path.name for path in model.weights] == [f"model-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert [copies(tmp_path, content) for content in files.values()] == [1, 1]
    twin = store.pull("hf://a/b/m-00001-of-00002.gguf")
    assert (twin.weights, len(hub.downloads)) == (model.weights, 2)
    store.remove(model)
    store.disk.prune()
    assert store.verify(store.get(twin.name))
    assert [path.read_bytes() for path in twin.weights] == list(files.values())
    store.remove(twin)
    assert stored_files() == []


def test_a_file_that_was_in_the_cache_before_stays_there(hub, store, published, without_links):
    with warnings.catch_warnings(action="ignore"):
        theirs = Path(hf_hub_download("Acme/Tiny-GGUF", "Tiny-Q4_K_M.gguf"))
    assert store.pull("Acme/Tiny-GGUF").weights[0].read_bytes() == theirs.read_bytes()
    assert hub.downloads == ["Tiny-Q4_K_M.gguf"]


def test_room_on_a_second_disk_is_checked_before_the_download(hub, store, published, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr("corral.store.sources.hub.is_one_disk", lambda *folders: False)
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: usage._replace(free=9 if "home" in path.parts[-4:] else 1e12),
    )
    with pytest.raises(corral.StorageError, match="only 9 bytes is free"):
        store.pull("Acme/Tiny-GGUF")
    assert hub.downloads == []
