"""`corral search` against a Hub on loopback, and `corral run` with no model."""

import json

import pytest

import corral
from corral.core.util.progress import silent
from corral.core.util.units import GIB
from corral.planner.machine import Gpu, Machine
from corral.runtime.models.search import judge
from corral.store.sources.search import Download, Listing, search_hub
from tests.cli.terminal import Terminal
from tests.store.hub_server import serving_hub
from tests.support.helpers import SMOL, corral_cli, free_port, succeeding
from tests.support.tiny import tiny_model, tiny_projector


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path / "home"))
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


def test_a_result_has_the_size_that_its_pull_has(hub, tmp_path):
    weights = tiny_model(tmp_path, "gemma3", layers=1).read_bytes()
    files = {"m-Q8_0.gguf": weights * 2, "m-Q4_K_M.gguf": weights, "README.md": b"Hi"}
    hub.publish(
        "acme/tiny-GGUF", files | {"mmproj-F16.gguf": tiny_projector(tmp_path).read_bytes()}
    )
    hub.publish("acme/tiny-popular", {"m-Q4_0.gguf": b"1"}, downloads=12345, gated="manual")
    popular, found = json.loads(succeeding("search", "ACME", "tiny", "--json").stdout)
    assert hub.downloads == []
    assert (found["quantisation"], found["fits_in"], popular["gated"]) == ("Q4_K_M", "RAM", True)
    assert found["download_bytes"] == corral.pull(found["reference"], progress=False).size_bytes
    table = succeeding("search", "popular", env={"CORRAL_MEMORY_LIMIT": "1MiB"}).stdout
    assert table.splitlines()[1].split()[:6] == [
        "acme/tiny-popular",
        "Q4_0",
        "1",
        "bytes",
        "no",
        "12,345",
    ]


def test_only_whole_models_for_llama_cpp_are_listed(hub):
    shards = {f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf": b"12345" for n in (1, 2)}
    hub.publish("a/m-shards", shards | {"m-Q2_K.gguf": b"123", "m-Q8_0.gguf": b"1" * 20})
    hub.publish("a/m-painter", {"m.gguf": b"1"}, pipeline_tag="text-to-image", downloads=3)
    hub.publish("a/m-cut", {"m-00001-of-00002.gguf": b"1"}, downloads=2)
    hub.publish("a/m-eye", {"mmproj-F16.gguf": b"1"}, downloads=1)
    hub.publish("a/m-unconverted", {"model.safetensors": b"1"})
    (found,) = search_hub(" m ", 2, silent)
    assert found.choices == (Download("Q4_K_M", 10), Download("Q2_K", 3))
    assert search_hub("a&b=c #", 5, silent) == []


@pytest.mark.parametrize(
    ("ram", "vram", "reference", "place"),
    [
        (32, 0, "a/b", "RAM"),
        (32, 24, "a/b", "GPU"),
        (16, 8, "a/b", "GPU and RAM"),
        (16, 0, "a/b:Q2_K", "RAM"),
        (8, 0, "a/b", None),
    ],
)
def test_where_a_result_fits(ram, vram, reference, place):
    listing = Listing("a/b", 0, False, (Download("Q4_K_M", 16 * GIB), Download("Q2_K", 9 * GIB)))
    match = judge(listing, Machine(ram * GIB, 8, (Gpu("GPU", vram * GIB),) if vram else ()))
    assert (match.reference, match.fits_in) == (reference, place)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((429, {"RateLimit": '"api";r=0;t=20'}, b""), "Try again in 21 s"),
        ((404, {}, b""), "mirror"),
        ((500, {}, b""), "HTTP 500"),
        ((200, {}, b"<html>Sign in</html>"), "not Hugging Face's"),
        ((200, {}, b'{"error": 1}'), "not Hugging Face's"),
    ],
)
def test_a_search_that_fails_says_why(hub, answer, cause):
    hub.fixed_answer = answer
    with pytest.raises(corral.DownloadFailed, match=cause):
        search_hub("m", 5, silent)


def test_a_search_with_no_network(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(corral.DownloadFailed, match="Cannot reach"):
        search_hub("m", 5, silent)
    with pytest.raises(corral.InvalidRequest, match="Give some words"):
        search_hub("  ", 5, silent)


def test_with_no_words_and_no_model_the_suggestions_are_shown(hub):
    jobs = {each["job"]: each for each in json.loads(succeeding("search", "--json").stdout)}
    done = corral_cli("run", stdin="Hi")
    assert (done.returncode, done.stdout, hub.requests) == (1, "", 0)
    assert jobs["chat"]["reference"] in done.stderr
    assert jobs["embed"]["reference"] not in done.stderr


def test_run_with_no_model_asks_for_one(own_home):
    terminal = Terminal("run", "--choice", "Yes")
    menu = terminal.wait_for(lambda text: text.endswith("leave:")).splitlines()
    number = next(line.split()[0] for line in menu if line.endswith(SMOL))
    terminal.process.sendline("99")
    terminal.wait_for(lambda text: "The numbers go from 1" in text and text.endswith("leave:"))
    terminal.process.sendline(number)
    assert f"{SMOL} runs on: CPU." in terminal.idle()
    assert "Yes" in terminal.say("Hi")
    assert terminal.leave() == 0
