"""The server's own cost at ten times the clients and the cache entries: python -m benchmarks.scale

The model is tiny, so that the engine's share of the time is small.
"""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.memory import peak_bytes
from benchmarks.tools import prepare
from corral.core.util.units import GIB, MIB
from corral.engine.client.http_client import HttpClient
from corral.library.bench import prose
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.cache.prefixes import Kind, State, pack
from tests.support.helpers import serving
from tests.support.tiny import tiny_model

REQUESTS, TOKENS = 960, 16


async def load(url, clients):
    wire, rng = HttpClient(("127.0.0.1", int(url.rpartition(":")[2])), "none"), random.Random(0)
    numbers = iter(range(REQUESTS))

    async def client():
        for _ in numbers:
            messages = [{"role": "user", "content": prose(10, rng)}]
            body = {"messages": messages, "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
            await wire.call("/v1/chat/completions", body, lambda event: True)

    await asyncio.gather(*(client() for _ in range(clients)))


def clients(folder):
    env = {"CORRAL_HOME": str(folder / "home"), "CORRAL_NATIVE": "off"}
    for count in (24, 240):
        with serving(folder, "--model", tiny_model(folder, "llama"), env=env) as server:
            process, start = psutil.Process(server.process.pid), time.perf_counter()
            before = sum(process.cpu_times()[:2])
            asyncio.run(load(server.url, count))
            cpu_ms = (sum(process.cpu_times()[:2]) - before) * 1000 / REQUESTS
            wall_ms = (time.perf_counter() - start) * 1000 / REQUESTS
            print(
                f"{count} clients: {wall_ms:.1f} ms a request, {cpu_ms:.1f} ms of it in the "
                f"server, which peaks at {peak_bytes(process) / MIB:.0f} MiB"
            )


def entries(folder):
    cache, rng, states = PrefixCache(folder / "cached", GIB), random.Random(0), []
    for count in (500, 5000):
        adding = []
        while len(states) < count:
            states.append(State("scope", pack(rng.choices(range(50_000), k=1000))))
            (file := folder / f"entry-{len(states)}").write_bytes(b"state")
            adding.append(milliseconds(cache.add, file, states[-1], Kind.LATEST))
        finding = [milliseconds(cache.near, state) for state in rng.sample(states, 200)]
        find_ms, add_ms = statistics.median(finding), statistics.median(adding[-200:])
        print(f"{count} entries: {find_ms:.2f} ms to find one, {add_ms:.2f} ms to add one")


def milliseconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - start) * 1000


if __name__ == "__main__":
    prepare()
    with tempfile.TemporaryDirectory() as work:
        clients(Path(work))
        entries(Path(work))
