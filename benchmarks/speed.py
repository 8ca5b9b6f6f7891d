"""Corral against its peers, interleaved: python -m benchmarks.speed --help"""

import argparse
import asyncio
import collections
import random
import secrets
import sys
import tempfile
from pathlib import Path

import corral
from benchmarks import report, workloads
from benchmarks.models import smol_1_7b
from benchmarks.products import BASELINE, PRODUCTS, Corral, other_server
from benchmarks.random_models import qwen_moe
from benchmarks.tools import SMOL, prepare
from tests.support.helpers import MINILM

# For each model: its file, the sizes of its workloads, and which of them a full run has.
MODELS = {
    "1.7b": (
        smol_1_7b,
        workloads.Sizes(prompt=500, history=256, reply=24, agents=5),
        [w for w in workloads.WORKLOADS if w is not workloads.deep],
    ),
    "135m": (lambda: corral.pull(SMOL).path, workloads.Sizes(), workloads.WORKLOADS),
    "moe": (qwen_moe, workloads.Sizes(), (workloads.decode, workloads.prefill)),
}


async def run(products, chosen, sizes, rounds):
    """All products stay up, idle. They take each workload in turn, and the first changes."""
    rates = collections.defaultdict(lambda: {product.name: [] for product in products})
    try:
        for number in range(rounds):
            for workload in chosen:
                seed, first = secrets.randbits(64), number % len(products)
                for product in products[first:] + products[:first]:
                    found = await workload(product, random.Random(seed), sizes)
                    await product.settle()
                    rows = found if isinstance(found, dict) else {workload.__name__: found}
                    for row, rate in rows.items():
                        rates[row][product.name].append(rate)
                        print(number + 1, row, product.name, rate, sep="\t", file=sys.stderr)
    finally:
        for product in products:
            product.stop()
    return rates


def compare(model, chosen, sizes, options, kinds=(Corral, BASELINE)):
    kinds += tuple(other_server(*server.split("=", 1)) for server in options.server)
    files = {"chat": model, "embed": corral.pull(MINILM).path}
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        products = [kind(files, Path(folder) / kind.__name__) for kind in kinds]
        return asyncio.run(run(products, chosen, sizes, options.rounds))


def new_parser():
    parser = argparse.ArgumentParser(description="A run without --only rewrites the docs.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--server",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="Add a program that takes llama-server's flags.",
    )
    return parser


def main():
    by_name = {workload.__name__: workload for workload in workloads.WORKLOADS}
    parser = new_parser()
    parser.add_argument("--model", choices=MODELS, default="1.7b")
    parser.add_argument("--only", nargs="+", choices=by_name, help="Run only these workloads.")
    parser.add_argument("--peers", action="store_true", help="Add the peers beyond the baseline.")
    options = parser.parse_args()
    find_model, sizes, usual = MODELS[options.model]
    chosen = [by_name[name] for name in options.only] if options.only else usual
    kinds = PRODUCTS if options.peers else (Corral, BASELINE)
    rates = compare(find_model(), chosen, sizes, options, kinds)
    print(table := report.table(rates, workloads.UNITS, BASELINE.name))
    if not (options.only or options.peers):
        report.publish(options.model, table)
        if options.model == "1.7b":
            (report.DOCS / "speed.svg").write_text(report.chart(rates, BASELINE.name))


if __name__ == "__main__":
    main()
