"""The planner's estimate against a worker's peak resident memory: python -m benchmarks.memory

Arguments pick models by name. It needs Linux, which records each process's peak.
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import corral
from benchmarks.random_models import hybrid_2b, llama_1b
from benchmarks.tools import SMOL, prepare
from corral.core.configuration.home import find_home
from corral.core.util.units import MIB
from corral.store.store import Store
from tests.support.gguf_files import edited
from tests.support.helpers import MINILM, SMOLVLM, workers
from tests.support.tiny import tiny_model

REPLY_TOKENS = 8


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def measure(reference, *, embeds=False, image=None, **settings):
    """The estimate, and the peak once every slot's context has been filled."""
    others = workers()
    with corral.load(reference, progress=False, **settings) as model:
        (worker,) = (process for process in workers() if process not in others)
        plan = corral.fit(reference, progress=False, **settings)
        if embeds:
            model.embed(["word " * (plan.context - 2)] * plan.slots)
        else:
            if image:
                model.chat("What is this?", images=[image], max_tokens=1)
            shape = (plan.slots, plan.context - REPLY_TOKENS - 1)
            prompts = np.random.default_rng(0).integers(100, 250, shape).tolist()
            with ThreadPoolExecutor(plan.slots) as pool:
                list(pool.map(lambda p: model.complete(p, max_tokens=REPLY_TOKENS), prompts))
        # Snapshots are files of the parent's, outside the worker.
        return plan.ram_bytes - plan.devices[0].snapshot_bytes, peak_bytes(worker)


def is_close(estimate, peak):
    return abs(estimate - peak) <= max(peak / 10, 64 * MIB)


def with_an_image(folder):
    """Tiles are encoded one by one, so a single tile reaches the peak in a fraction of the time."""
    corral.pull(SMOLVLM)
    one_tile = {"clip.vision.preproc_image_size": 512}
    own = Store(find_home()).find(SMOLVLM).projector
    Image.new("RGB", (512, 512), "red").save(folder / "red.png")
    projector = edited(own, folder / "one-tile.gguf", numbers=one_tile)
    return {"reference": SMOLVLM, "projector": projector, "image": folder / "red.png"}


def random(kind):
    return lambda folder: {"reference": tiny_model(folder, kind, width=512, layers=12)}


# For each model: how to get it, its slots, and two contexts.
CASES = {
    "SmolLM2-135M": (lambda _: {"reference": SMOL}, 2, (1024, 4096)),
    "MiniLM": (lambda _: {"reference": MINILM, "embeds": True}, 8, (128, 512)),
    "SmolVLM-256M": (with_an_image, 1, (512, 2048)),
    "random-1B-Q4_K_M": (lambda _: {"reference": llama_1b()}, 1, (512, 2048)),
    "random-hybrid-2B-UD": (lambda _: {"reference": hybrid_2b("UD")}, 2, (512, 1024)),
    "sliding-window": (random("gemma3"), 2, (1024, 4096)),
    "MoE": (random("moe"), 2, (1024, 4096)),
    "hybrid": (random("hybrid"), 2, (1024, 4096)),
    "Mamba": (random("mamba"), 2, (512, 2048)),
}


def main(names):
    if unknown := set(names) - CASES.keys():
        sys.exit(f"There is no {', '.join(unknown)}. Choose from: {', '.join(CASES)}")
    print("| Model | Slots | Context | Estimate, MiB | Peak, MiB | Error | Within 10% or 64 MiB |")
    print("|---|--:|--:|--:|--:|--:|---|")
    for name in names or CASES:
        prepare, slots, contexts = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            arguments = prepare(Path(folder))
            for context in contexts:
                estimate, peak = measure(**arguments, ctx=context, slots=slots)
                verdict = "yes" if is_close(estimate, peak) else "NO"
                print(
                    f"| {name} | {slots} | {context} | {estimate / MIB:.0f} | {peak / MIB:.0f} "
                    f"| {estimate / peak - 1:+.0%} | {verdict} |",
                    flush=True,
                )


if __name__ == "__main__":
    prepare()
    main(sys.argv[1:])
