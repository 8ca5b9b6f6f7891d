"""A new user's first answer, and Zig's kernels against gcc's: python -m benchmarks.first_run"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import corral
from benchmarks import report
from benchmarks.models import smol_1_7b
from benchmarks.tools import SMOL, prepare
from corral.core.configuration.home import find_home
from corral.library.bench import prose

ROUNDS = 5
# Two like runs differ by up to a tenth, which is all that the build may cost.
ANSWER_ROUNDS = 20
COMMAND = [sys.executable, "-m", "corral"]


def first_answer_seconds(home, native):
    """With the model in the Hugging Face cache, so that no download hides a difference."""
    variables = os.environ | {"CORRAL_HOME": str(home), "CORRAL_NATIVE": native}
    start, question = time.perf_counter(), ["run", SMOL, "Hello", "--max-tokens", "8"]
    subprocess.run([*COMMAND, *question], env=variables, input="", capture_output=True, check=True)
    seconds = time.perf_counter() - start
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get("CORRAL_HOME") == str(home):
            process.kill()
    shutil.rmtree(home, ignore_errors=True)
    return seconds


def speeds(home, model, seed):
    os.environ["CORRAL_HOME"] = str(home)
    options = {"max_tokens": 49, "ignore_eos": True, "cache": False}
    with corral.load(model, speculate=False) as loaded:
        assert loaded.info.engine == "native"
        loaded.complete("Hello", max_tokens=4)
        reply = loaded.complete(prose(300, random.Random(seed)), **options)
    timings = reply.timings
    return reply.usage.prompt_tokens / timings.prompt_seconds, 48 / timings.generation_seconds


def main():
    prepare()
    usual, models = find_home(), {"135M": corral.pull(SMOL).path, "1.7B": smol_1_7b()}
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder, "home")
        pairs = [[first_answer_seconds(home, on) for on in "10"] for _ in range(ANSWER_ROUNDS)]
        medians = "{:.1f} s, against {:.1f} s".format(
            *map(statistics.median, zip(*pairs, strict=True))
        )
        print(f"First answer: {medians}: {report.spread([on / off for on, off in pairs])}")

        start, bare = time.perf_counter(), {"CORRAL_HOME": str(home), "PATH": folder}
        subprocess.run([*COMMAND, "engine", "tune"], env=os.environ | bare, check=True)
        print(f"Building with Zig: {time.perf_counter() - start:.0f} s")
        for name, model in models.items():
            rounds = [(speeds(home, model, n), speeds(usual, model, n)) for n in range(ROUNDS)]
            for at, work in enumerate(("prefill", "decode")):
                shares = [zig[at] / gcc[at] for zig, gcc in rounds]
                print(f"{name}, {work}: {report.spread(shares)} of gcc's speed")


if __name__ == "__main__":
    main()
