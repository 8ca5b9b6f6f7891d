"""What Ray Serve adds to a request: python -m benchmarks.routing

A plain server and two replicas on two local nodes take turns. Each engine has one thread.
"""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.tools import SMOL, prepare
from corral.core.configuration.home import find_home
from corral.engine.client.http_client import HttpClient
from corral.library.bench import prose
from tests.cluster.nodes import two_nodes
from tests.support.helpers import copy_home, serving


async def seconds(wire, prompt, tokens):
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
    start = time.perf_counter()
    await wire.call("/v1/completions", body | {"temperature": 1.5}, lambda event: True)
    return time.perf_counter() - start


async def compare(servers):
    wires = {
        name: HttpClient(("127.0.0.1", int(server.url.rpartition(":")[2])), "none")
        for name, server in servers.items()
    }
    rng = random.Random(0)
    for tokens, rounds in ((1, 100), (96, 7)):
        times = {name: [] for name in wires}
        for _ in range(rounds):
            prompt = "Hello" if tokens == 1 else prose(10, rng)
            for name, wire in wires.items():
                times[name].append(await seconds(wire, prompt, tokens) * 1000)
        for name, found in times.items():
            low, median, high = statistics.quantiles(found)
            print(f"{tokens} tokens, {name}: {median:.1f} ms (quartiles {low:.1f} and {high:.1f})")


def main(folder):
    prepare()
    home = copy_home(find_home(), folder / "home")
    own = {"CORRAL_HOME": str(home), "CORRAL_THREADS": "1"}
    with (
        serving(folder, "--model", SMOL, env=own) as plain,
        two_nodes(home) as (address, env),
        serving(folder, "--model", SMOL, "--ray", address, "--replicas", 2, env=env) as routed,
    ):
        asyncio.run(compare({"plain": plain, "on Ray": routed}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(work))
