"""How long the command line keeps its user waiting: python -m benchmarks.startup"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.tools import SMOL, prepare

ROUNDS = 9


def first_byte_seconds(*arguments):
    command = [Path(sys.executable).with_name("corral"), *arguments]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1), f"{command} printed nothing"
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def main():
    prepare()
    question = ("run", SMOL, "What is the capital of France?", "--max-tokens", "4")
    for arguments in (("--help",), question):
        times = [first_byte_seconds(*arguments) for _ in range(ROUNDS)]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"corral {arguments[0]}: {statistics.median(times):.2f} s ({spread})")


if __name__ == "__main__":
    main()
