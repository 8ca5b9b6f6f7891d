"""Corral against its peers, interleaved: python -m benchmarks.speed --help"""

import argparse
import asyncio
import random
import secrets
import sys
import tempfile
from pathlib import Path

import corral
from benchmarks import report, workloads
from benchmarks.models import random_1b
from benchmarks.products import BASELINE, PRODUCTS, Corral
from benchmarks.tools import SMOL
from tests.helpers import MINILM

# For each model: its file, its products, and the workloads that say nothing about it.
MODELS = {
    "135m": (lambda: corral.pull(SMOL).path, PRODUCTS, ()),
    "1b": (random_1b, (Corral, BASELINE), (workloads.edit, workloads.embed)),
}
# Corral saves its slots a second after a request, which must not be timed as another's work.
_SETTLE_SECONDS = 2


async def measure(workload, product, seed):
    rate = await workload(product, random.Random(seed))
    await asyncio.sleep(_SETTLE_SECONDS if isinstance(product, Corral) else 0)
    return rate


async def run(products, chosen, rounds):
    """All products stay up, idle. They take each workload in turn, and the first changes."""
    rates = {workload.__name__: {product.name: [] for product in products} for workload in chosen}
    try:
        for number in range(rounds):
            for workload in chosen:
                seed, first = secrets.randbits(64), number % len(products)
                for product in products[first:] + products[:first]:
                    rate = await measure(workload, product, seed)
                    rates[workload.__name__][product.name].append(rate)
                    print(number + 1, workload.__name__, product.name, rate, file=sys.stderr)
    finally:
        for product in products:
            product.stop()
    return rates


def main():
    by_name = {workload.__name__: workload for workload in workloads.WORKLOADS}
    parser = argparse.ArgumentParser(description="A run of all workloads rewrites the docs.")
    parser.add_argument("--model", choices=MODELS, default="135m")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=by_name, help="Run only these workloads.")
    parser.add_argument("--baseline-only", action="store_true", help="Leave out the other peers.")
    options = parser.parse_args()
    find_model, kinds, left_out = MODELS[options.model]
    kinds = (Corral, BASELINE) if options.baseline_only else kinds
    chosen = [by_name[name] for name in options.only or by_name if by_name[name] not in left_out]
    files = {"chat": find_model(), "embed": corral.pull(MINILM).path}
    corral.load(SMOL).close()
    with tempfile.TemporaryDirectory() as folder:
        products = [kind(files, Path(folder) / kind.__name__) for kind in kinds]
        rates = asyncio.run(run(products, chosen, options.rounds))
    units = {workload.__name__: unit for workload, unit in workloads.WORKLOADS.items()}
    print(table := report.table(rates, units, BASELINE.name))
    if not options.only and not options.baseline_only:
        report.publish(options.model, table)
        if options.model == "135m":
            (report.DOCS / "speed.svg").write_text(report.chart(rates, BASELINE.name))


if __name__ == "__main__":
    main()
