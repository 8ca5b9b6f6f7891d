"""A unified KV cache against one for each slot, on the bare engine: python -m benchmarks.kv_layout

Corral's workers use a unified one. This is the measurement behind that choice.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from benchmarks import report, workloads
from benchmarks.products import LlamaServer
from benchmarks.speed import MODELS, run


class Split(LlamaServer):
    name, flag = "split", "--no-kv-unified"

    def command(self):
        flags = f"--parallel 8 --ctx-size 16384 --cache-ram 0 {self.flag}"
        return [*super().command(), *flags.split()]


class Unified(Split):
    name, flag = "unified", "--kv-unified"


def main(model="1.7b", rounds=3):
    find_model, sizes = MODELS[model]
    with tempfile.TemporaryDirectory() as folder:
        files = {"chat": find_model()}
        products = [kind(files, Path(folder) / kind.name) for kind in (Split, Unified)]
        rates = asyncio.run(run(products, [workloads.crowd, workloads.traffic], sizes, int(rounds)))
    print(report.table(rates, workloads.UNITS, Split.name))


if __name__ == "__main__":
    main(*sys.argv[1:])
