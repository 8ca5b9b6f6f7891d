"""What a bad request costs the server and its other clients: python -m benchmarks.bad_input

It sends each kind of body just over its limit and at ten times the limit, then some that are legal
but costly. It fails if the server and its workers grow by more than ten times the body plus
100 MiB, or if /health takes over 250 ms meanwhile.
"""

import contextlib
import http.client
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

import corral
from benchmarks.tools import prepare
from corral.core.checks import limits
from corral.core.util.units import MIB, format_bytes
from tests.server import bad_bodies as bodies
from tests.server.bad_bodies import CHAT, asking, body, picture, seeing
from tests.support.helpers import MINILM, SMOL, SMOLVLM, serving

HEALTH_SECONDS = 0.25
_HEADING = (
    "| Request | Body | Status | Time, ms | Growth, MiB | Slowest `/health`, ms |\n"
    "|---|--:|--:|--:|--:|--:|"
)


@dataclass
class Cost:
    body_bytes: int
    status: int | str
    answer: str
    seconds: float
    growth_bytes: int
    health_seconds: float

    @property
    def is_small(self):
        return self.growth_bytes < 10 * self.body_bytes + 100 * MIB

    def cells(self):
        numbers = (self.seconds * 1000, self.growth_bytes / MIB, self.health_seconds * 1000)
        return format_bytes(self.body_bytes), str(self.status), *(f"{n:,.0f}" for n in numbers)


class Probe:
    """Watches a server's memory and its /health. It loads the models that the bodies name, since
    loads and imports are no part of a request's cost."""

    def __init__(self, server):
        self._address = server.url.removeprefix("http://")
        assert self._post(CHAT, body(asking("Hi", max_tokens=1)))[0] == 200
        assert self._post("/v1/embeddings", body(bodies.embedding("Hi")))[0] == 200
        assert self._post(CHAT, body(seeing(picture("AAAA"))))[0] == 400
        self._server = psutil.Process(server.process.pid)

    def send(self, route, blocks):
        return self._measure(sum(map(len, blocks)), partial(self._post, route, blocks))

    def abandon(self, route, blocks, clients):
        """They stay for two seconds. The work is over when the server no longer computes."""

        def work():
            with contextlib.ExitStack() as stack:
                for _ in range(clients):
                    stack.enter_context(self._connect()).request("POST", route, iter(blocks))
                time.sleep(2)
            while self._server.cpu_percent(0.25) > 25:
                pass
            return "none", ""

        return self._measure(clients * sum(map(len, blocks)), work)

    def _connect(self):
        return contextlib.closing(http.client.HTTPConnection(self._address, timeout=120))

    def _post(self, route, blocks):
        """In chunks, since an announced size could be refused unread."""
        with self._connect() as link:
            link.request("POST", route, iter(blocks))
            response = link.getresponse()
            return response.status, response.read().decode()

    def _health_seconds(self):
        start = time.perf_counter()
        with self._connect() as link:
            link.request("GET", "/health")
            assert link.getresponse().status == 200
        return time.perf_counter() - start

    def _measure(self, body_bytes, work):
        over, family = threading.Event(), [self._server, *self._server.children()]

        def highest(read, pause):
            most = read()
            while not over.wait(pause):
                most = max(most, read())
            return max(most, read())

        before = _resident_bytes(family)
        with ThreadPoolExecutor() as pool:
            health = pool.submit(highest, self._health_seconds, 0.01)
            peak = pool.submit(highest, partial(_resident_bytes, family), 0.003)
            try:
                start, (status, answer) = time.perf_counter(), work()
                seconds = time.perf_counter() - start
            finally:
                over.set()
        growth = max(peak.result() - before, 0)
        return Cost(body_bytes, status, answer, seconds, growth, health.result())


def _resident_bytes(processes):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def rows(probe):
    """Each one's name, its costs, and whether the answers were right."""
    for name, kind in bodies.OVER_LIMIT.items():
        costs = [probe.send(kind.route, kind.build(n)) for n in (kind.count + 1, 10 * kind.count)]
        yield name, costs, kind.cause in costs[0].answer and 400 <= costs[1].status < 500
    for name, kind in bodies.COSTLY.items():
        cost = probe.send(kind.route, kind.build(kind.count))
        yield name, [cost], kind.cause in cost.answer
    texts = (bodies.SPECIAL * count for count in (2000, 20_000, 200_000))
    costs = [probe.send("/tokenize", body({"content": text})) for text in texts]
    yield "Tokenizing 2,000, 20,000 and 200,000 special tokens", costs, costs[-1].status == 200
    images = body(seeing(*[picture(bodies.png(8000))] * limits.IMAGES))
    name = "Six clients send 64 images of 8000×8000 each, and leave after 2 s"
    yield name, [probe.abandon(CHAT, images, 6)], True


def main():
    prepare()
    for name in (SMOL, MINILM, SMOLVLM):
        corral.pull(name)
    misses = []
    print(_HEADING)
    print(_HEADING)
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), "--model", SMOL) as server:
        for name, costs, is_right in rows(Probe(server)):
            cells = map(" / ".join, zip(*(cost.cells() for cost in costs), strict=True))
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            verdicts = {
                "answer": is_right,
                "memory": all(cost.is_small for cost in costs),
                "/health": all(cost.health_seconds <= HEALTH_SECONDS for cost in costs),
            }
            misses += [f"{name} ({what})" for what, passed in verdicts.items() if not passed]
    if misses:
        sys.exit(f"Out of bounds: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
