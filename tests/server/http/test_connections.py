import contextlib
import resource
import select
import socket
import ssl

import httpx2
import pytest
import trustme

from tests.support import helpers
from tests.support.helpers import serving, wait_until
from tests.support.tiny import tiny_model

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


def connect(server):
    return socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), timeout=60)


def until_closed(link):
    heard = b""
    with contextlib.suppress(ConnectionError):
        while block := link.recv(4096):
            heard += block
    return heard


@pytest.fixture
def many_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2048), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_silent_connections_give_way_to_a_real_client(own_home, tmp_path, monkeypatch, many_files):
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *helpers.COMMAND]
    monkeypatch.setattr(helpers, "COMMAND", limited)
    with (
        serving(tmp_path, "--model", tiny_model(tmp_path, "llama", layers=1)) as server,
        contextlib.ExitStack() as stack,
    ):
        links = [stack.enter_context(connect(server)) for _ in range(1030)]
        ask = {"prompt": "a", "n_predict": 2}
        # Long before client_timeout, and with descriptors left to reach the engine.
        assert httpx2.post(f"{server.url}/completion", json=ask, timeout=40).status_code == 200
        assert until_closed(links[0]) == b""
        links[-1].sendall(HEALTH)
        assert b" 200 " in links[-1].recv(100)
        assert server.log.read_text().count("ulimit -n") == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_client_timeout_covers_every_wait_for_a_request(own_home, tmp_path, scheme):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trusting := ssl.create_default_context())
    flags = ("--tls-cert", pem) if scheme == "https" else ()

    def ready():
        link = connect(server)
        return trusting.wrap_socket(link, server_hostname="127.0.0.1") if flags else link

    def is_dropped_while_trickling():
        with contextlib.suppress(OSError):
            link.sendall(b"a")
            return False
        return True

    with serving(tmp_path, *flags, env={"CORRAL_CLIENT_TIMEOUT": "0.5"}) as server:
        with connect(server) as unopened, ready() as silent:
            assert until_closed(unopened) == until_closed(silent) == b""
        with ready() as link:
            link.sendall(b"GET /health HTTP/1.1\r\nEndless: ")
            wait_until(is_dropped_while_trickling)
        with ready() as link:
            link.sendall(HEALTH)
            assert b" 200 " in link.recv(100)
            link.sendall(HEALTH[:10])
            assert b"HTTP" not in until_closed(link)


def test_endless_headers_are_refused(server):
    with connect(server) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nEndless: ")
        for _ in range(1000):
            if select.select([link], [], [], 0.01)[0]:
                break
            link.sendall(b"a" * 16_384)
        assert b"headers are over 64 KiB" in until_closed(link)
