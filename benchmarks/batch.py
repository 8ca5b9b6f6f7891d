"""`corral batch`, killed twice, against `chat_many`: python -m benchmarks.batch [ROWS]

Each is timed as a whole program from an empty prefix cache, so the batch pays for three starts.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.tools import prepare
from corral.core.configuration.home import find_home
from corral.library.bench import prose
from tests.support.helpers import COMMAND, SMOL, copy_home

PROMPT, TOKENS = "Continue this: {text}", 16
CHAT_MANY = f"""
import corral, json, sys
prompts = [{PROMPT!r}.format(**json.loads(line)) for line in open(sys.argv[1])]
corral.load({SMOL!r}).chat_many(prompts, max_tokens={TOKENS}, temperature=0, progress=False)
"""


def emptied_cache():
    shutil.rmtree(find_home() / "cache", ignore_errors=True)
    return time.perf_counter()


def batch(file, out, count):
    """The most memory that each of its three runs had."""
    flags = ["--prompt", PROMPT, "--max-tokens", str(TOKENS), "--temperature", "0", "-o", out]
    peaks = []
    for killed_at in (count // 3, 2 * count // 3, count + 1):
        process, peak = psutil.Popen([*COMMAND, "batch", SMOL, file, *flags]), 0
        while process.poll() is None and out.read_bytes().count(b"\n") < killed_at:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.25)
        if process.returncode is None:
            process.kill()
        process.wait()
        peaks.append(peak >> 20)
    return peaks


def main():
    count, rng = int(sys.argv[1]) if sys.argv[1:] else 2000, random.Random(0)
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CORRAL_HOME"] = str(copy_home(find_home(), Path(folder, "home")))
        file, out = Path(folder, "rows.jsonl"), Path(folder, "out.jsonl")
        file.write_text("".join(json.dumps({"text": prose(12, rng)}) + "\n" for _ in range(count)))
        out.touch()
        start = emptied_cache()
        subprocess.run([sys.executable, "-c", CHAT_MANY, file], check=True)
        plain, start = time.perf_counter() - start, emptied_cache()
        peaks = batch(file, out, count)
        batched = time.perf_counter() - start
        results = [json.loads(line) for line in out.read_text().splitlines()]
    assert sorted(each["row"] for each in results if not each["error"]) == [*range(1, count + 1)]
    print(f"chat_many: {plain:.1f} s; batch: {batched:.1f} s, in {peaks} MiB")
    print(f"Each row once, at {plain / batched:.2f} of chat_many's speed")


if __name__ == "__main__":
    main()
