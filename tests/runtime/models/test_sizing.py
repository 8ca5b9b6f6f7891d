"""`fit` and `pull` against a Hub on loopback, and the estimate against the engine."""

import bisect
import json
import shutil
import sys
from dataclasses import replace

import pytest

import corral
from benchmarks.memory import is_close, measure
from corral.core.util.units import MIB
from tests.store.checkpoints import FORMS, write_checkpoint
from tests.store.hub_server import serving_hub
from tests.support.helpers import SMOL, corral_cli
from tests.support.tiny import KINDS, tiny_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CORRAL_MEMORY_LIMIT", "512MiB")
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def sizes(hub, tmp_path):
    large = tiny_model(tmp_path, "llama", width=512).read_bytes()
    small = tiny_model(tmp_path, "llama").read_bytes()
    hub.publish("acme/tiny", {"tiny-F16.gguf": large, "tiny-Q4_0.gguf": small})


@pytest.mark.parametrize("ranges", [True, False])
def test_a_remote_gguf_is_planned_from_its_header(hub, sizes, ranges):
    hub.ignores_ranges = not ranges
    before = corral.fit("acme/tiny:F16", ctx=1024)
    if ranges:
        assert (hub.downloads, hub.ranged_bytes < MIB) == ([], True)
    assert list(before.quantisations) == ["Q4_0", "F16"]
    assert before.quantisations["F16"].ram_bytes == before.ram_bytes
    corral.pull("acme/tiny:F16")
    assert corral.fit("acme/tiny:F16", ctx=1024) == replace(
        before, quantisations={}, download_bytes=0
    )
    assert before.download_bytes == pytest.approx(corral.models()[0].size_bytes, rel=0.01)


def test_a_check_a_pull_and_a_load_agree_at_the_edge(home, hub, sizes, tmp_path, monkeypatch):
    shutil.copytree(home / "engines", tmp_path / "home" / "engines", symlinks=True)

    def fits(mebibytes):
        monkeypatch.setenv("CORRAL_MEMORY_LIMIT", f"{mebibytes}MiB")
        return corral.fit("acme/tiny:F16").fits

    least = bisect.bisect_left(range(512), True, lo=1, key=fits)
    assert not fits(least - 1)
    with pytest.raises(corral.DoesNotFit):
        corral.pull("acme/tiny:F16")
    assert fits(least)
    corral.load("acme/tiny:F16").close()


def test_a_removal_tells_of_the_download_that_stays(hub, sizes, tmp_path):
    corral.pull("acme/tiny:F16")
    assert "run: hf cache rm model/acme/tiny" in corral_cli("rm", "acme/tiny:F16").stderr


@pytest.mark.parametrize("form", ["plain", "tied"])
def test_a_conversion_is_planned_from_the_tensor_index(hub, tmp_path, form):
    folder = write_checkpoint(tmp_path / "tiny", FORMS[form])
    hub.publish("acme/tiny", {path.name: path.read_bytes() for path in folder.iterdir()})
    before = corral.fit("acme/tiny")
    assert "model.safetensors" not in hub.downloads
    assert hub.ranged_bytes < (folder / "model.safetensors").stat().st_size / 10
    assert set(before.quantisations) == {"Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16"}
    corral.pull("acme/tiny")
    assert corral.fit("acme/tiny") == replace(before, quantisations={}, download_bytes=0)
    assert before.download_bytes == (folder / "model.safetensors").stat().st_size


def test_a_pull_that_cannot_run_takes_force(hub, sizes, monkeypatch):
    monkeypatch.setenv("CORRAL_MEMORY_LIMIT", "150MiB")
    monkeypatch.setenv("CORRAL_NATIVE", "false")
    for fetch in (corral.pull, corral.load):
        with pytest.raises(corral.DoesNotFit, match=r"of 150 MiB.*would fit: Q4_0\..*--force"):
            fetch("acme/tiny:F16")
    assert (hub.downloads, corral.models()) == ([], [])
    shown = corral_cli("fit", "acme/tiny:F16").stdout
    assert "acme/tiny:F16 does not fit" in shown
    assert [line.split()[5][:3] for line in shown.splitlines()[-2:]] == ["yes", "no"]
    assert corral_cli("pull", "--force", "acme/tiny:F16").returncode == 0
    assert hub.downloads == ["tiny-F16.gguf"]


def test_a_damaged_remote_file_costs_no_download(hub):
    hub.publish("acme/page", {"model.gguf": b"<html>Sign in</html>".ljust(1 << 23)})
    with pytest.raises(corral.InvalidModel, match="web page"):
        corral.pull("acme/page")
    assert hub.downloads == []


def test_the_command(home):
    found = json.loads(corral_cli("fit", SMOL, "--ctx", "2k", "--slots", "3", "--json").stdout)
    assert (found["fits"], found["context"], found["slots"]) == (True, 2048, 3)
    assert found["ram_bytes"] + found["vram_bytes"] > 270 * MIB
    assert "KV 135 MiB" in corral_cli("fit", SMOL, "--ctx", "2k", "--slots", "3").stdout
    refused = corral_cli("fit", SMOL, "--ctx", "0")
    assert (refused.returncode, "ctx" in refused.stderr) == (1, True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux records the peak")
def test_the_estimate_is_near_the_peak(home):
    assert is_close(*measure(SMOL, ctx=512, slots=2))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_runs_under_its_plan(home, tmp_path, kind):
    with corral.load(tiny_model(tmp_path, kind)) as model:
        replies = [
            model.chat(f"{start} and so on", max_tokens=24, temperature=0).text
            for start in ("0123456789" * 3, "A QUITE DIFFERENT START, HERE:")
        ]
    assert len(replies[0]) == 24
    assert replies[0] != replies[1]
