"""Corral on a GPU, against llama-server with the same backend: python -m benchmarks.gpu --help

It needs no network, once `--fetch` has saved the engine's source. Builds and models are kept, so a
run that was cut short goes on from them.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import corral
from benchmarks import gpu_engines, products, report, tools, workloads
from benchmarks.full_size import full_size
from benchmarks.speed import run
from benchmarks.workloads import Sizes, assistant, user
from corral.core.configuration.home import find_home
from corral.core.util.units import MIB, format_bytes
from corral.library.bench import prose
from corral.runtime.workers import status_files

TARGETS = {"decode": 1.0, "traffic, 32 clients": 3, "32 clients behind one prompt": 3}


@dataclass(frozen=True)
class Scale:
    dense: str
    experts: str
    sizes: Sizes
    long_prompt: int
    agents: int
    history: int
    tokens: int


FULL = Scale("8b", "30b-a3b", Sizes(prompt=2900, history=1900, reply=128), 21000, 12, 7000, 262144)
TINY = Scale("tiny", "tiny-moe", Sizes(prompt=200, history=100, reply=8), 1000, 3, 300, 32768)


def row(name, workload, clients=8):
    async def measure(product, rng, sizes):
        return {name: await workload(product, rng, replace(sizes, clients=clients))}

    return name, workloads.UNITS[workload.__name__], measure


CROWDS = [row(f"{n} clients at once", workloads.crowd, n) for n in (8, 64)]
TRAFFIC = [row(f"traffic, {n} clients", workloads.traffic, 2 * n) for n in (4, 32)]
SHARED = row("32 clients behind one prompt", workloads.fanout, 32)
ALONE = [row("decode", workloads.decode), row("prefill", workloads.prefill)]


class Bench:
    def __init__(self, setup, scale, rounds, folder):
        self.setup, self.scale, self.rounds, self.folder = setup, scale, rounds, folder
        self.model = full_size(tools.CACHE, scale.dense)

    def against_the_baseline(self):
        pair = [self._corral(), self._baseline("llama-server")]
        table, rates = self._table(pair, [*ALONE, *CROWDS, SHARED, *TRAFFIC], "llama-server")
        for name, target in TARGETS.items():
            found = statistics.median(report.ratios(rates[name], "Corral", "llama-server"))
            table += (
                f"\n\n{name}: {found:.2f}, {'meets' if found >= target else 'misses'} {target}."
            )
        return table

    def kv_layouts(self):
        flags = f"--parallel 64 --ctx-size {self.scale.tokens} --cache-ram 0"
        layouts = {"split": "--no-kv-unified", "unified": "--kv-unified"}
        pair = [self._baseline(name, f"{flags} {flag}") for name, flag in layouts.items()]
        return self._table(pair, [*CROWDS, *TRAFFIC], "split")[0]

    def long_prompts(self):
        scale, rng = self.scale, random.Random(0)
        prompt = prose(scale.long_prompt, rng)
        chats = [[user(prose(scale.history, rng))] for _ in range(scale.agents)]

        def read(model):
            reply, seconds = timed(lambda: model.chat(prompt, max_tokens=1))
            usage = reply.usage
            return f"{seconds:.2f} s, {usage.cached_tokens} of {usage.prompt_tokens} tokens cached"

        def turn(model):
            replies, seconds = timed(lambda: model.chat_many(chats, max_tokens=16))
            for chat, reply in zip(chats, replies, strict=True):
                chat += [assistant(reply.text), user("Go on.")]
            return f"{seconds:.2f} s"

        def slots():
            (status,) = status_files.loaded(find_home()).values()
            return f"{status.slots} in {status.tokens} tokens, {format_bytes(status.vram_bytes)}"

        shutil.rmtree(find_home() / "cache", ignore_errors=True)
        with corral.load(self.model) as model:
            found = {"A long prompt": read(model), "Slots afterwards": slots()}
        with corral.load(self.model) as model:
            found["The same after a restart"] = read(model)
            found |= {f"{scale.agents} agents, turn {n}": turn(model) for n in (1, 2)}
        for path in (find_home() / "engines" / "sampling").glob("*.json"):
            least = json.loads(path.read_bytes())["least_tokens"]
            found["Sampling on the device pays"] = f"from {least} tokens" if least else "never"
        return "\n".join(
            ["| What | Found |", "|---|---|", *(f"| {k} | {v} |" for k, v in found.items())]
        )

    def memory(self):
        experts = full_size(tools.CACHE, self.scale.experts)
        half = corral.fit(self.model).gpu_layers // 2
        cases = {
            "Dense": (self.model, {"ctx": 4096, "slots": 1}),
            "Dense, as planned": (self.model, {}),
            "A Q8_0 cache": (self.model, {"ctx": 32768, "slots": 4, "kv_type": "q8_0"}),
            "Half of the layers, batches of 512": (self.model, {"gpu_layers": half, "batch": 512}),
            "Half of the layers, as planned": (self.model, {"gpu_layers": half}),
            "A mixture of experts": (experts, {"ctx": 16384, "slots": 4}),
        }
        lines = ["| Case | Estimate, MiB | Used, MiB | Prefill, tokens/s |", "|---|--:|--:|--:|"]
        for name, (path, settings) in cases.items():
            estimate, before = corral.fit(path, **settings).vram_bytes, self.setup.used_bytes()
            with corral.load(path, **settings) as model:
                prompt = prose(self.scale.sizes.prompt, random.Random())
                model.chat(prose(100, random.Random()), max_tokens=8)
                reply, seconds = timed(lambda m=model, p=prompt: m.chat(p, max_tokens=1))
                used = self.setup.used_bytes() - before
            rate = reply.usage.prompt_tokens / seconds
            lines.append(f"| {name} | {estimate // MIB} | {used // MIB} | {rate:.0f} |")
        return "\n".join(lines)

    def _table(self, pair, rows, baseline):
        rates = asyncio.run(run(pair, [work for *_, work in rows], self.scale.sizes, self.rounds))
        return report.table(rates, {name: unit for name, unit, _ in rows}, baseline), rates

    def _corral(self):
        return products.Corral({"chat": self.model}, self.folder / "corral")

    def _baseline(self, name, flags=""):
        setup = self.setup

        class Baseline(products.LlamaServer):
            def command(self):
                return [*super().command(), *flags.split(), *setup.baseline_flags()]

            def environment(self):
                return {"LD_PRELOAD": setup.preload}

        Baseline.name = name
        return Baseline({"chat": self.model}, self.folder / name)


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main():
    tables = ("against_the_baseline", "kv_layouts", "long_prompts", "memory")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[2])
    parser.add_argument("--fetch", action="store_true", help="Only save the engine's source.")
    parser.add_argument("--source", type=Path, default=gpu_engines.ARCHIVE, help="That archive.")
    parser.add_argument("--tiny", action="store_true", help="Tiny models, on a stand-in for a GPU.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="*", choices=tables, default=tables, help="None just builds."
    )
    options = parser.parse_args()
    if options.fetch:
        gpu_engines.fetch_archive()
        print(gpu_engines.ARCHIVE)
        return
    if not options.source.exists():
        parser.error(f"{options.source} is missing. Run --fetch where there is a network.")
    home = tools.CACHE / ("gpu-home-tiny" if options.tiny else "gpu-home")
    os.environ |= {"CORRAL_HOME": str(home), "CORRAL_IMPORT_OLLAMA": "off"}
    with (
        gpu_engines.engines_from(options.source, stand_in=options.tiny) as setup,
        tempfile.TemporaryDirectory() as folder,
    ):
        bench = Bench(setup, TINY if options.tiny else FULL, options.rounds, Path(folder))
        print(setup.name, flush=True)
        for name in options.only:
            print(f"\n## {name.replace('_', ' ')}\n\n{getattr(bench, name)()}", flush=True)


if __name__ == "__main__":
    main()
