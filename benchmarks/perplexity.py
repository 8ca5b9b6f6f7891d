"""The 1.7B model's perplexity with and without Corral's kernels: python -m benchmarks.perplexity"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import smol_1_7b
from benchmarks.tools import built_kernels, native
from corral.core.util.progress import silent
from corral.engine.kernels.toolchain import c_compiler
from corral.store.downloads import engine_source

# In the engine's pinned source, so it never changes.
TEXT, CHUNKS = "docs/build.md", 16
KINDS = ("Q4_K_M", "IQ4_XS", "Q3_K_M")


def main():
    libraries, kernels = native("libllama.so").parent, built_kernels()
    with tempfile.TemporaryDirectory() as work:
        tree, program = engine_source.fetch_source(Path(work), silent), Path(work) / "perplexity"
        flags = [f"-I{tree}/include", f"-I{tree}/ggml/include", f"-L{libraries}"]
        flags += [f"-Wl,-rpath,{libraries}", "-lllama", "-ldl", "-lm", "-o", program]
        subprocess.run([*c_compiler(), "-O2", Path(__file__).with_suffix(".c"), *flags], check=True)

        def measure(kind, *names, **variables):
            command = [program, smol_1_7b(kind), tree / TEXT, str(CHUNKS), *names]
            done = subprocess.run(
                command, env=os.environ | variables, capture_output=True, check=True
            )
            return float(done.stdout)

        for kind in sys.argv[1:] or KINDS:
            theirs = measure(kind)
            ours = measure(kind, *kernels.own, LD_PRELOAD=str(kernels.library))
            print(f"{kind}: llama.cpp {theirs:.3f}, Corral {ours:.3f}, {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
