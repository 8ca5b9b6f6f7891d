"""Downloads through a SOCKS proxy on loopback, which alone knows the names that they ask for."""

import contextlib
import hashlib
import json
import os
import select
import socket
import socketserver
import threading
import time

import pytest

from corral.core.errors import DownloadFailed
from corral.core.util.progress import silent
from corral.store.downloads import engine_source
from tests.library.test_vision import as_seen, circle
from tests.store.hub_server import serving_hub
from tests.store.mocks import OLLAMA, Library, mock, ranged
from tests.support.helpers import failing, succeeding


class Socks(socketserver.BaseRequestHandler):
    """RFC 1928, with the passwords of RFC 1929. Every address leads to that port on loopback."""

    def take(self, count=None):
        count = self.take(1)[0] if count is None else count
        return self.request.recv(count, socket.MSG_WAITALL)

    def handle(self):
        _, methods = self.take(1), self.take()
        if self.server.is_broken:
            return
        self.request.sendall(bytes([5, 2 * (2 in methods)]))
        if 2 in methods:
            _, user, password = self.take(1), self.take(), self.take()
            self.request.sendall(bytes([1, (user, password) != (b"me", b"secret")]))
        if not (head := self.take(4)):
            return
        self.server.hosts.add(
            self.take().decode() if head[3] == 3 else socket.inet_ntoa(self.take(4))
        )
        port = int.from_bytes(self.take(2))
        with socket.create_connection(("127.0.0.1", port)) as far, contextlib.suppress(OSError):
            self.request.sendall(b"\x05\x00\x00\x01" + bytes(6))
            ends = {self.request: far, far: self.request}
            while data := (end := select.select(list(ends), [], [])[0][0]).recv(65536):
                ends[end].sendall(data)


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as server:
        server.daemon_threads, server.is_broken, server.hosts = True, False, set()
        server.address = f"127.0.0.1:{server.server_address[1]}"
        monkeypatch.setenv("ALL_PROXY", f"socks5://{server.address}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def renamed(address, name):
    return address.replace("127.0.0.1", name)


@pytest.mark.parametrize("start", ["socks5://", "socks5h://me:secret@", "socks://"])
def test_a_pull_from_the_hub(proxy, empty_home, tiny, tmp_path, monkeypatch, start):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("owner/model", {"model-F32.gguf": tiny.read_bytes()})
        env = {"HF_ENDPOINT": renamed(hub.url, "hub.test"), "ALL_PROXY": start + proxy.address}
        succeeding("pull", "owner/model", env=env)
    assert (proxy.hosts, hub.downloads) == ({"hub.test"}, ["model-F32.gguf"])


def test_a_search(proxy, empty_home, tiny, tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("owner/model", {"model-Q8_0.gguf": tiny.read_bytes()})
        env = {"HF_ENDPOINT": renamed(hub.url, "hub.test"), "ALL_PROXY": f"socks://{proxy.address}"}
        assert "owner/model" in succeeding("search", "model", env=env).stdout
        proxy.is_broken = True
        assert "proxy" in failing("search", "model", env=env)


def test_a_pull_from_a_registry(proxy, store, tiny):
    library = Library()
    manifest = library.publish("owner/model:latest", [(f"{OLLAMA}model", tiny.read_bytes())])

    def answer(request):
        blob = library.blobs.get(request.path.rpartition("/")[2])
        return ranged(request, blob or json.dumps(manifest).encode())

    with mock(answer) as (host, _):
        model = store.pull(f"{renamed(host, 'registry.test')}/owner/model", plain_http=True)
    assert model.weights[0].read_bytes() == tiny.read_bytes()
    assert proxy.hosts == {"registry.test"}


def test_an_image(proxy):
    with mock(lambda _: (200, {}, circle("red"))) as (host, _):
        assert as_seen(f"http://{renamed(host, 'images.test')}/a", fetch_images=True).width == 128
    assert proxy.hosts == {"images.test"}


def test_the_engines_source_from_a_private_index(proxy, tmp_path, monkeypatch):
    name = f"xllamacpp-{engine_source.VERSION}.tar.gz"
    files = {
        "/simple/xllamacpp/": f'<a href="../../{name}">{name}</a>'.encode(),
        f"/{name}": b"tar",
    }
    with mock(lambda request: (200, {}, files[request.path])) as (host, seen):
        index = f"http://me:secret@{renamed(host, 'index.test')}/simple"
        monkeypatch.setenv("PIP_INDEX_URL", index)
        with pytest.raises(DownloadFailed, match="digest"):
            engine_source.fetch_source(tmp_path, silent)
        assert not list(tmp_path.iterdir())
        monkeypatch.setattr(engine_source, "SHA256", hashlib.sha256(b"tar").hexdigest())
        engine_source.download_archive(archive := tmp_path / name, silent)
    assert (archive.read_bytes(), proxy.hosts) == (b"tar", {"index.test"})
    assert {password for _, password in seen} == {"Basic bWU6c2VjcmV0"}


def test_the_engines_source_gives_up_after_the_download_timeout(proxy, tmp_path, monkeypatch):
    monkeypatch.delenv("ALL_PROXY")
    monkeypatch.setenv("CORRAL_DOWNLOAD_TIMEOUT", "0.05")
    monkeypatch.setattr("corral.store.downloads.retries._FIRST_PAUSE_SECONDS", 0)

    def slowly(_):
        time.sleep(1)
        return 404, {}, b""

    with mock(slowly) as (host, _):
        monkeypatch.setenv("PIP_INDEX_URL", f"http://{host}/simple")
        with pytest.raises(DownloadFailed, match="Timeout"):
            engine_source.fetch_source(tmp_path, silent)


@pytest.mark.parametrize(
    ("start", "is_broken", "cause"),
    [
        ("socks4://", False, "ALL_PROXY names a socks4 proxy"),
        ("socks5://me:wrong@", False, "proxy"),
        ("socks5://", True, "proxy"),
    ],
)
def test_a_proxy_that_does_not_work(proxy, store, monkeypatch, start, is_broken, cause):
    monkeypatch.setenv("ALL_PROXY", start + proxy.address)
    monkeypatch.setattr("corral.store.downloads.retries._FIRST_PAUSE_SECONDS", 0)
    proxy.is_broken = is_broken
    with pytest.raises(DownloadFailed, match=f"(?i){cause}") as caught:
        store.pull("registry.test/owner/model")
    assert "wrong" not in str(caught.value)
