import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.core.errors import DownloadFailed
from corral.core.util.progress import silent
from corral.store.downloads import transfer
from corral.store.downloads.retries import Pauses, Transient, asked_seconds, retrying
from corral.store.downloads.transfer import Transfers
from corral.store.oci.names import Reference
from corral.store.oci.repository import Repository
from tests.store.mocks import mock, ranged
from tests.support.registry import describe

CONTENT = random.Random(0).randbytes(1_000_000)
BLOB = describe(CONTENT)


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr(transfer, "PART_BYTES", 150_000)
    monkeypatch.setattr("corral.store.downloads.retries._FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def download(tmp_path):
    def run(host, progress=silent, **options):
        with Repository(Reference.parse(f"{host}/a"), Transfers(**options)) as repository:
            repository.download(BLOB, tmp_path / "blob", progress)
        assert (tmp_path / "blob").read_bytes() == CONTENT
        assert {path.name for path in tmp_path.iterdir()} <= {"blob", "blob.lock"}

    return run


def test_parts_are_fetched_at_the_same_time(download):
    together, arrivals = threading.Barrier(4, timeout=30), iter(range(100))

    def answer(request):
        if 1 <= next(arrivals) <= 4:
            together.wait()
        return ranged(request, CONTENT)

    with mock(answer) as (host, _):
        download(host)
    assert not together.broken


def test_a_server_that_ignores_ranges_is_read_once(download):
    with mock(lambda _: (200, {}, CONTENT)) as (host, seen):
        download(host)
    assert len(seen) == 2


@pytest.mark.parametrize("seed", range(5))
def test_cuts_and_refusals_are_outlasted(download, seed):
    rng, refused = random.Random(seed), set()

    def answer(request):
        status, headers, body = ranged(request, CONTENT)
        if request.headers["Range"] not in refused and rng.random() < 0.3:
            refused.add(request.headers["Range"])
            return rng.choice([429, 500, 503]), {}, b""
        return status, headers | {"Content-Length": len(body)}, [body[: rng.randrange(1, 90_000)]]

    with mock(answer) as (host, _):
        download(host)


def test_a_stalled_connection_is_given_up_and_tried_again(download):
    done, stalls = threading.Event(), [True]

    def answer(request):
        if request.headers["Range"].startswith("bytes=300000") and stalls and stalls.pop():
            done.wait(60)
        return ranged(request, CONTENT)

    with mock(answer) as (host, _):
        download(host, stall_seconds=1)
        done.set()


@pytest.mark.parametrize("damaged", [False, True])
def test_what_a_failure_leaves_is_resumed(download, tmp_path, damaged):
    sent, limit = [], 600_000

    def answer(request):
        status, headers, body = ranged(request, CONTENT)
        if int(headers["Content-Range"][6:].partition("-")[0]) >= limit:
            return 503, {}, b""
        sent.append(len(body))
        return status, headers, body

    with mock(answer) as (host, _):
        with pytest.raises(DownloadFailed, match="503"):
            download(host)
        if damaged:
            with (tmp_path / "blob.partial").open("r+b") as file:
                file.write(bytes(100))
        sent, limit = [], len(CONTENT)
        download(host)
    assert (sum(sent) > len(CONTENT)) if damaged else (sum(sent) < 900_000)


def test_two_who_want_one_file_fetch_it_once(download):
    sent = []

    def answer(request):
        sent.append(len((found := ranged(request, CONTENT))[2]))
        return found

    with mock(answer) as (host, _), ThreadPoolExecutor() as threads:
        list(threads.map(download, [host] * 3))
    assert sum(sent) == len(CONTENT) + 1


def test_a_web_page_is_named(download):
    page = (200, {"Content-Type": "text/html"}, b"<html>Sign in")
    with mock(lambda _: page) as (host, _), pytest.raises(DownloadFailed, match="web page"):
        download(host)


def test_the_cap_is_shared(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 50.0)
    transfers = Transfers(limit=1000)
    assert [transfers._delay(500) for _ in range(3)] == [0.5, 1, 1.5]


class Recorded(Pauses):
    def __init__(self):
        super().__init__()
        self.seconds = []

    def pause(self, seconds):
        self.seconds.append(seconds)


GROWING = [0.001, 0.003]


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"Retry-After": "7"}, [7, 7]),
        (429, {"Retry-After": "soon"}, GROWING),
        (429, {"Retry-After": "3600"}, []),
        (429, {"RateLimit": '"api";r=0;t=20'}, [21, 21]),
        (429, {"ratelimit": '"resolvers"; r=0; t=299'}, [300, 300]),
        (429, {"RateLimit": '"hour";r=90;t=3000, "api";t=20;r=0'}, [21, 21]),
        (429, {"RateLimit": '"api";r=0;t=20', "Retry-After": "40"}, [40, 40]),
        (429, {"RateLimit": '"api";r=499;t=20'}, GROWING),
        (503, {"RateLimit": '"api";r=0;t=20'}, GROWING),
    ],
)
def test_pauses_grow_or_are_as_long_as_the_server_asks(status, headers, expected, caplog):
    def work():
        raise Transient("Busy.", httpx2.Response(status, headers=headers))

    pauses = Recorded()
    with pytest.raises(Transient):
        retrying(work, pauses=pauses)
    assert pauses.seconds == pytest.approx(expected)
    told = [f"Busy. Waiting {expected[0]} s before the next try."] if expected[:1] > [1] else []
    assert caplog.messages == told


@given(st.text('"rt=;, 0129-.e', max_size=30) | st.text(st.characters(codec="ascii"), max_size=40))
def test_any_header_asks_for_a_wait_or_for_none(text):
    response = httpx2.Response(429, headers={"RateLimit": text, "Retry-After": text})
    seconds = asked_seconds(response)
    assert seconds is None or seconds >= 0


def test_connections_that_meet_one_limit_wait_together(download, caplog):
    refused, steps = threading.Barrier(4, timeout=30), []
    arrivals = iter(range(100))

    def answer(request):
        if 1 <= next(arrivals) <= 4:
            refused.wait()
            return 429, {"RateLimit": '"resolvers";r=0;t=0'}, b""
        return ranged(request, CONTENT)

    with mock(answer) as (host, _):
        download(host, steps.append)
    assert caplog.text.count("Waiting 1 s") == 1
    assert any(step.label.startswith("Waiting") for step in steps)
