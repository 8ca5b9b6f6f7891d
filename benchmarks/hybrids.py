"""Hybrid models in the types that people download: python -m benchmarks.hybrids --help"""

import collections
from functools import partial

from benchmarks import report, speed, workloads
from benchmarks.products import BASELINE
from benchmarks.random_models import MIXES, hybrid_2b, hybrid_35b

MODELS = {f"2B {mix}": partial(hybrid_2b, mix) for mix in MIXES}
MODELS["35B-A3B UD"] = partial(hybrid_35b, "UD")
WORKLOADS = (workloads.decode, workloads.prefill, workloads.crowd)
SIZES = workloads.Sizes(prompt=220, reply=16, clients=4)


def main():
    parser = speed.new_parser()
    parser.add_argument("--only", nargs="+", choices=MODELS, help="Run only these models.")
    options, rates = parser.parse_args(), {}
    for name in options.only or MODELS:
        found = speed.compare(MODELS[name](), WORKLOADS, SIZES, options)
        rates |= {f"{name}, {workload}": by_product for workload, by_product in found.items()}
    print(table := report.table(rates, collections.defaultdict(lambda: "tokens/s"), BASELINE.name))
    if not options.only:
        report.publish("hybrids", table)


if __name__ == "__main__":
    main()
