"""Scoring beside prefill of a like text, on the 1.7B model: python -m benchmarks.scoring"""

import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks import report, speed, workloads
from benchmarks.models import smol_1_7b
from benchmarks.products import Corral
from benchmarks.tools import prepare
from corral.library.bench import prose

TOKENS, ROUNDS = 220, 5
# What lm-evaluation-harness sends.
SCORED = {"echo": True, "logprobs": 1, "temperature": 0, "seed": 1234}


async def shares(product, rng, _):
    async def seconds(prompts, **options):
        await product.settle()
        start = time.perf_counter()
        for prompt in prompts:
            body = {"prompt": prompt, "max_tokens": 1, **options}
            await product.wire.call("/v1/completions", body)
        return time.perf_counter() - start

    def choices():
        context = prose(TOKENS, rng)
        return [f"{context} {prose(5, rng)}" for _ in range(4)]

    await workloads.warm(product)
    prefill = await seconds([prose(TOKENS, rng)])
    return {
        "One text": prefill / await seconds([prose(TOKENS, rng)], **SCORED),
        "Four choices, in one request": prefill / await seconds([choices()], **SCORED),
        "Four choices, in four requests": prefill / await seconds(choices(), **SCORED),
    }


def main():
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        product = Corral({"chat": smol_1_7b()}, Path(folder) / "home")
        found = asyncio.run(speed.run([product], [shares], None, ROUNDS))
    rows = [f"| {work} | {report.spread(each[product.name])} |" for work, each in found.items()]
    print(table := "\n".join(["| Scored | Share of prefill's speed |", "|---|--:|", *rows]))
    report.publish("scoring", table)


if __name__ == "__main__":
    main()
