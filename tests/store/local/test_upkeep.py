import json
import os
import random
import signal
import subprocess
import sys

import pytest

import corral
from tests.store.mocks import OLLAMA, Library
from tests.support import gguf_files
from tests.support.helpers import DATA, failing, greedy, succeeding

pytestmark = pytest.mark.usefixtures("empty_home")


@pytest.fixture
def library(monkeypatch, tiny):
    with Library().serving() as running:
        running.publish("library/tiny:latest", [(f"{OLLAMA}model", tiny.read_bytes())])
        monkeypatch.setenv("CORRAL_OLLAMA_REGISTRY", running.host)
        yield running


def usage():
    return json.loads(succeeding("df", "--json").stdout)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4000, os.SEEK_END)
        file.write(bytes(2000))


def test_a_shared_blob_is_stored_once_and_goes_with_its_last_name(library, stored_files):
    blob = corral.pull("tiny").path
    succeeding("cp", "tiny", "twin")
    assert usage()["models_bytes"] == blob.stat().st_size
    assert "was not found" in failing("rm", "tiny", "absent")
    succeeding("rm", "tiny")
    assert [m["name"] for m in json.loads(succeeding("list", "--json").stdout)] == ["twin"]
    succeeding("rm", "twin")
    assert stored_files() == []


def test_removal_never_harms_a_running_model(library, empty_home):
    with corral.load("tiny", slots=1) as model:
        assert "in use" in succeeding("rm", "tiny").stderr
        succeeding("prune")
        # Logprobs take a new worker, which opens the file again.
        assert model.chat("Hi", max_tokens=2, logprobs=True).tokens
    (empty_home / "cache/prefixes-1").mkdir(parents=True, exist_ok=True)
    (empty_home / "cache/prefixes-1/entry").write_bytes(b"x" * 5000)
    assert usage()["unused_bytes"] > 0
    assert json.loads(succeeding("prune", "--json").stdout)["freed_bytes"] > 5000
    assert usage()["unused_bytes"] == usage()["prefix_cache_bytes"] == 0


def test_verify_repairs_even_what_left_no_trace(library, tiny):
    blob = corral.pull("tiny").path
    succeeding("cp", "tiny", "twin")
    stamp = blob.stat().st_mtime_ns
    overwrite(blob)
    os.utime(blob, ns=(stamp, stamp))
    found = json.loads(succeeding("verify", "--json").stdout)
    assert found == {"tiny": "repaired", "twin": "intact"}
    assert blob.read_bytes() == tiny.read_bytes()
    succeeding("rm", "tiny")
    overwrite(blob)
    assert "Not repaired: twin" in failing("verify")


def test_an_overwritten_blob_is_flagged_and_fetched_again_unasked(library, tiny):
    overwrite(blob := corral.pull("tiny").path)
    assert "has changed" in succeeding("list").stdout
    assert greedy("tiny") == greedy(tiny)
    assert blob.read_bytes() == tiny.read_bytes()


def test_a_store_of_format_1_opens_whole(store, tiny, empty_home):
    stored = json.loads((DATA / "store-1.json").read_text())
    for name, manifest in stored.items():
        (path := empty_home / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (empty_home / "models/blobs").mkdir(exist_ok=True)
        for layer in manifest["layers"]:
            store.disk.blob_path(layer["digest"]).write_bytes(bytes(layer["size_bytes"]))
        path.write_text(json.dumps(manifest))
    for manifest in stored.values():
        opened = json.loads(store.get(manifest["name"].upper()).manifest.encode())
        assert opened.pop("summary").items() >= manifest.pop("summary").items()
        assert opened == manifest


# Dies at the given call into the file system or the network, whichever thread makes it.
KILLED = """
import itertools, os, pathlib, signal, sys
from corral.core.configuration.settings import Settings
from corral.store.downloads import transfer
from corral.store.local import creation
from corral.store.sources import artifacts, resolver
from corral.store.store import Store
import gguf
transfer.PART_BYTES = 100_000
store = Store(pathlib.Path(sys.argv[1]), Settings(ollama_registry=sys.argv[2]))
adapter = pathlib.Path(sys.argv[3])
WORK = {
    "pull": lambda: store.pull("tiny"),
    "create": lambda: creation.create(store, "made", store.get("tiny"), None, [adapter]),
    "remove": lambda: [store.remove(model) for model in store.models()],
}
EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "fcntl.flock", "socket.connect"}
for line in sys.stdin:
    kind, fatal = line.split()
    if not (child := os.fork()):
        calls = itertools.count(1)
        def audit(event, arguments):
            if event in EVENTS and ".py" not in str(arguments[0]) and next(calls) == int(fatal):
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(audit)
        WORK[kind]()
        print(next(calls) - 1, flush=True)
        os._exit(0)
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        print(status, flush=True)
"""


def test_a_kill_at_any_point_leaves_each_model_whole_or_absent(library, store, tiny, tmp_path):
    adapter = gguf_files.adapter(tiny, tmp_path / "lora.gguf", 0)
    command = [sys.executable, "-c", KILLED, tmp_path / "home", library.host, adapter]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as child:

        def do(kind, fatal=0):
            print(kind, fatal, file=child.stdin, flush=True)
            return int(child.stdout.readline())

        calls = {kind: do(kind) for kind in ("pull", "create", "remove")}
        rng, kills, resumed = random.Random(0), 0, 0
        while kills < 50:
            for kind, count in calls.items():
                kills += do(kind, rng.randint(1, count)) == -signal.SIGKILL
                for model in store.models(damaged=True):
                    assert model.weights[0].read_bytes() == tiny.read_bytes()
                    assert store.verify(model)
                was_begun, library.sent_bytes = any(tmp_path.glob("home/models/blobs/*.ledger")), 0
                assert do(kind) >= 0
                resumed += was_begun and library.sent_bytes < tiny.stat().st_size
            store.disk.prune()
            assert not [p for p in tmp_path.glob("home/models/blobs/*") if p.suffix != ".lock"]
    assert resumed
