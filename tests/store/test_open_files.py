"""Windows renames and deletes no open file. Wine may be more lenient, so this tests the rule."""

import contextlib
import os
import sys
import threading
from pathlib import Path

import pytest

from corral.store.downloads import transfer
from corral.store.store import Store
from tests.store.checkpoints import write_checkpoint
from tests.store.hub_server import serving_hub
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
_watched = []


def _audit(event, arguments):
    if _watched and event in ("os.rename", "os.remove"):
        paths = {os.path.realpath(path) for path in arguments[: 1 + (event == "os.rename")]}
        for descriptor in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(OSError):
                if (path := str(descriptor.readlink())) in paths and not path.endswith(".lock"):
                    _watched[0].append(f"{event} {path}")


@pytest.fixture(scope="module", autouse=True)
def _audited():
    sys.addaudithook(_audit)


@pytest.fixture
def breaches():
    _watched.append(found := [])
    yield found
    _watched.clear()


def test_the_rule_is_watched(breaches, tmp_path):
    with (tmp_path / "a").open("w"):
        (tmp_path / "a").rename(tmp_path / "b")
    assert len(breaches) == 1


def test_pulls_keep_it_though_a_connection_lingers(breaches, tmp_path, monkeypatch):
    stream, done = transfer.Remote.stream, threading.Event()

    def lingering(self, start, end):
        yield from stream(self, start, end)
        if threading.current_thread().name == "corral-download":
            done.wait()

    monkeypatch.setattr(transfer.Remote, "stream", lingering)
    checkpoint = write_checkpoint(tmp_path / "checkpoint")
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("a/gguf", {"m-Q8_0.gguf": tiny_model(tmp_path, "llama").read_bytes()})
        hub.publish("a/tensors", {path.name: path.read_bytes() for path in checkpoint.iterdir()})
        store = Store(tmp_path / "home")
        try:
            assert all(store.pull(name).weights for name in ("a/gguf", "a/tensors"))
        finally:
            done.set()
    assert breaches == []
