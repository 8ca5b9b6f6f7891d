import os

import httpx2

from corral.runtime.workers import status_files
from tests.cluster.nodes import ray_environment
from tests.support.helpers import serving, succeeding, wait_until
from tests.support.tiny import tiny_model

# Every Python process below the server runs this first. It notes each attempt to reach or look up
# another machine, and refuses it before anything is sent.
_FENCE = """
import os, socket, sys

def note(name, text):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        print(text, file=file)

def check(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "", "127.0.0.1", "::1", "0.0.0.0", "localhost", socket.gethostname()):
        note("attempts", host)
        raise OSError("only loopback may be reached")

sys.addaudithook(check)
note("fenced", " ".join(sys.orig_argv))
"""


def test_a_local_cluster_reaches_for_no_other_machine(tmp_path, monkeypatch):
    (fence := tmp_path / "fence").mkdir()
    (fence / "sitecustomize.py").write_text(_FENCE)
    (fence / "attempts").touch()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    paths = os.pathsep.join(filter(None, [str(fence), os.environ.get("PYTHONPATH")]))
    flags = ("--ray", "local", "--model", tiny_model(tmp_path, "llama", layers=1))
    with ray_environment() as env:
        # This home lacks the file that keeps the other tests' Ray from asking.
        env |= {"HOME": str(tmp_path), "PYTHONPATH": paths}
        env |= {"CORRAL_HOME": str(tmp_path / "home"), "CORRAL_NATIVE": "off"}
        with serving(tmp_path, *flags, env=env) as server:
            ask = {"prompt": "a", "n_predict": 2}
            assert httpx2.post(f"{server.url}/completion", json=ask, timeout=60).status_code == 200
    assert "default_worker.py" in (fence / "fenced").read_text()
    assert not (fence / "attempts").read_text()


def test_a_replica_unloads_a_model_that_is_removed(tmp_path):
    own = {"CORRAL_HOME": str(home := tmp_path / "home"), "CORRAL_NATIVE": "off"}
    succeeding("cp", tiny_model(tmp_path, "llama", layers=1), "mine", env=own)
    with ray_environment() as env, serving(tmp_path, "--ray", "local", env=env | own) as server:
        ask = {"model": "mine", "prompt": "a", "max_tokens": 2}
        assert httpx2.post(f"{server.url}/v1/completions", json=ask, timeout=60).status_code == 200
        wait_until(lambda: status_files.loaded(home))
        succeeding("rm", "mine", env=own)
        wait_until(lambda: not status_files.loaded(home))
