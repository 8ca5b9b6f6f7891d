"""Getting the makers' wheel. What is in it is beside the point here, so it is not tested."""

import errno
import hashlib
import json
import random
import shutil
import time
import zipfile

import pytest

from corral.core.configuration.config import Config
from corral.core.errors import EngineError
from corral.core.util.progress import silent
from corral.engine.gpu import installer as installing
from corral.engine.gpu.installer import Installer
from tests.engine.gpu.mirror import zipped

CODE = random.Random(0).randbytes(200_000)
WHEEL = zipped({"xllamacpp/code.so": CODE, "../outside": b""})


@pytest.fixture
def installer(tmp_path, driver, mirror, monkeypatch):
    """Makes one for a GPU whose only recipe is the wheel for Vulkan."""
    driver("7.5 8000 8000 A GPU", cuda=11040)
    monkeypatch.setattr(installing, "system_tools", lambda: None)
    monkeypatch.setattr("corral.store.downloads.retries._FIRST_PAUSE_SECONDS", 0)
    return lambda: Installer(tmp_path, Config(tmp_path).settings, lambda build, *_: build)


def prepared(installer, progress=silent):
    (made := installer()).prepare(progress)
    return made


def flipped(request, answer):
    status, headers, body = answer
    return status, headers, body[:1000] + b"!" + body[1001:] if len(body) > 1 else body


def cut(request, answer):
    status, headers, body = answer
    is_whole = "Range" not in request.headers
    return status, headers | {"Content-Length": len(body)}, [body[: 50_000 if is_whole else None]]


def test_it_comes_once_with_its_size_and_its_digest_is_recorded(installer, mirror, tmp_path):
    mirror.publish("vulkan", WHEEL)
    steps = []
    first = prepared(installer, steps.append)
    assert (first.record.build.wheel / "xllamacpp/code.so").read_bytes() == CODE
    assert (first.record.build.wheel / "outside").exists()
    assert any(step.done == step.total == len(WHEEL) for step in steps)
    recorded = json.loads((first.root / "digests.json").read_bytes())
    assert [*recorded["sha256"].values()] == [hashlib.sha256(WHEEL).hexdigest()]
    mirror.seen.clear()
    assert (prepared(installer).record, mirror.seen) == (first.record, [])

    first.remove()
    mirror.publish("vulkan", zipped({"xllamacpp/code.so": b"other"}))
    assert "does not match" in prepared(installer).why_none()


def test_a_new_driver_needs_a_new_test_and_no_download(installer, mirror, driver):
    mirror.publish("vulkan", WHEEL)
    prepared(installer)
    driver("7.5 8000 8000 A GPU", cuda=11080)
    assert installer().record.build is None
    mirror.seen.clear()
    assert (prepared(installer).record.build.name, mirror.seen) == ("vulkan", [])


def test_a_cut_download_goes_on(installer, mirror):
    mirror.publish("vulkan", WHEEL, digest=True)
    mirror.alter = cut
    assert prepared(installer).record.build


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no index", "has no xllamacpp"),
        ("no such version", "has no xllamacpp 20"),
        ("no file", r"has no xllamacpp-.*\.whl"),
        ("corrupt", "arrived damaged"),
        ("corrupt, with a digest", "does not match its published digest"),
        ("always cut", "connection to 127.0.0.1 failed"),
        ("a page", "arrived damaged"),
        ("no room", "Make room on that disk"),
        ("fills up", "No space left"),
    ],
)
def test_a_failure_is_named_and_not_tried_again_that_day(
    installer, mirror, monkeypatch, fault, cause
):
    mirror.publish("cu128" if fault == "no index" else "vulkan", WHEEL, digest="digest" in fault)
    with monkeypatch.context() as patch:
        if fault == "no such version":
            mirror.pages = {
                k: v.replace("xllamacpp-20", "xllamacpp-19") for k, v in mirror.pages.items()
            }
        elif fault == "no file":
            mirror.files.clear()
        elif "corrupt" in fault:
            mirror.alter = flipped
        elif fault == "always cut":
            mirror.alter = lambda _, got: (got[0], got[1] | {"Content-Length": len(got[2])}, [])
        elif fault == "a page":
            mirror.alter = lambda *_: (200, {}, b"<html>Sign in</html>")
        elif fault == "no room":
            usage = shutil.disk_usage("/")._replace(free=1000)
            patch.setattr(shutil, "disk_usage", lambda path: usage)
        elif fault == "fills up":
            patch.setattr(zipfile.ZipFile, "extract", fill_up)
        failed = prepared(installer)
        assert failed.record.build is None
        assert not [*failed.root.glob("builds/*"), *failed.root.glob("digests.json")]
        with pytest.raises(EngineError, match=cause):
            installer().install(None, silent)
    assert "`corral engine install` tries again" in failed.why_none()

    mirror.publish("vulkan", WHEEL)
    mirror.alter = lambda request, answer: answer
    mirror.seen.clear()
    assert (prepared(installer).record.build, mirror.seen) == (None, [])
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    assert prepared(installer).record.build


def fill_up(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_the_setting_turns_it_off_and_the_command_still_works(installer, mirror, monkeypatch):
    monkeypatch.setenv("CORRAL_GPU_INSTALL", "off")
    mirror.publish("vulkan", WHEEL)
    assert ("`gpu_install` is off" in prepared(installer).why_none(), mirror.seen) == (True, [])
    assert installer().install("vulkan", silent).name == "vulkan"
    with pytest.raises(EngineError, match=r"CUDA needs .* a driver for CUDA 12.8"):
        installer().install("cuda", silent)
    assert installer().record.build.name == "vulkan"


def test_a_mirrors_password_stays_out_of_errors(installer, mirror, monkeypatch):
    monkeypatch.setenv("CORRAL_GPU_MIRROR", mirror.url.replace("//", "//me:secret@"))
    assert "secret" not in prepared(installer).why_none()
    assert mirror.seen[0][1].startswith("Basic ")
