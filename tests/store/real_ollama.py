"""The real `ollama`, in a network namespace that has only loopback, and a store in its format.

Run as a program, this is the part inside the namespace: it passes requests on from its input.
"""

import contextlib
import fcntl
import hashlib
import json
import socket
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.request

LAYER = "application/vnd.ollama.image."
_SET_FLAGS, _UP = 0x8914, 1


def put_in_store(root, name, layers, **config):
    """`layers` maps a kind such as `model` to its content. `name` is `[user/]model`."""

    def blob(kind, content):
        content = content.encode() if isinstance(content, str) else content
        digest = hashlib.sha256(content).hexdigest()
        if not (path := root / "blobs" / f"sha256-{digest}").exists():
            path.write_bytes(content)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)}

    folder = root / "manifests/registry.ollama.ai" / (name if "/" in name else f"library/{name}")
    for each in (folder, root / "blobs"):
        each.mkdir(parents=True, exist_ok=True)
    settings = json.dumps({"model_format": "gguf", **config})
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
        "config": blob("application/vnd.docker.container.image.v1+json", settings),
        "layers": [blob(LAYER + kind, content) for kind, content in layers.items()],
    }
    (folder / "latest").write_text(json.dumps(manifest))


def state_of(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


class Ollama:
    def __init__(self, process, home):
        self._process, self.home, self.models = process, home, home / "models"

    def ask(self, route, **body):
        answer = self._send({"route": route, "body": body | {"stream": False}})
        assert "error" not in answer, (self.home / "log").read_text()[-3000:] + answer["error"]
        return answer

    def command(self, *arguments):
        assert self._send({"arguments": list(map(str, arguments))}) == 0

    def _send(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


@contextlib.contextmanager
def running_ollama(home):
    from tests.support.helpers import program

    command = [program("unshare"), "--net", "--map-root-user", sys.executable, "-I", __file__]
    env = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, program("ollama")], env=env, cwd=home, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield Ollama(process, home)


def raise_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def _pass_on(ollama):
    raise_loopback()
    with (
        open("log", "wb") as log,  # noqa: PTH123
        subprocess.Popen([ollama, "serve"], stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None and _post("version", None) is None:
                time.sleep(0.02)
            print("ready" if server.poll() is None else "failed", flush=True)
            for request in map(json.loads, sys.stdin):
                if "arguments" in request:
                    answer = subprocess.call(
                        [ollama, *request["arguments"]], stdout=log, stderr=log
                    )
                else:
                    answer = _post(request["route"], json.dumps(request["body"]).encode())
                print(json.dumps(answer), flush=True)
        finally:
            server.terminate()


def _post(route, content):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:11434/api/{route}", content) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        return {"error": error.read().decode()}
    except urllib.error.URLError:
        return None


if __name__ == "__main__":
    _pass_on(sys.argv[1])
