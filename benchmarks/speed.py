"""Corral against a native llama-server, interleaved: python -m benchmarks.speed"""

import asyncio
import random
import statistics
import time

import corral
from benchmarks.products import Corral, LlamaServer
from benchmarks.tools import SMOL

WORDS = [
    "river",
    "stone",
    "market",
    "winter",
    "garden",
    "engine",
    "letter",
    "window",
    "forest",
    "bridge",
]


async def ask(product, words, tokens, rng):
    body = {
        "messages": [{"role": "user", "content": " ".join(rng.choices(WORDS, k=words))}],
        "max_tokens": tokens,
        "ignore_eos": True,
        "seed": 1,
        "stream": True,
    }
    start = time.perf_counter()
    await product.wire.call("/v1/chat/completions", body, lambda event: True)
    return time.perf_counter() - start


async def main(rounds=7):
    model = corral.pull(SMOL).path
    seconds = {}
    for number in range(rounds):
        for kind in (LlamaServer, Corral)[:: -1 if number % 2 else 1]:
            rng = random.Random(time.time_ns() // 10**12 + number)
            async with kind(model).running() as product:
                await ask(product, 5, 8, rng)
                for name, shape in {"decode": (5, 96), "prefill": (1470, 1)}.items():
                    seconds.setdefault((name, kind), []).append(await ask(product, *shape, rng))
    for name in ("decode", "prefill"):
        pairs = zip(seconds[name, LlamaServer], seconds[name, Corral], strict=True)
        ratios = [theirs / ours for theirs, ours in pairs]
        print(f"{name}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    asyncio.run(main())
