"""The peers' programs, built once and cached."""

import shutil
import tempfile
from pathlib import Path

import platformdirs

from corral.engine import source
from corral.engine.kernels import compile_target
from corral.library.bars import Bars

CACHE = platformdirs.user_cache_path("corral-benchmarks")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def native(program):
    """A program of llama.cpp, built for this CPU from the source of Corral's own engine."""
    folder = CACHE / f"llama.cpp-{source.VERSION}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        flags = [f"-DLLAMA_BUILD_{part}=ON" for part in ("TOOLS", "COMMON", "SERVER")]
        flags += ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        with tempfile.TemporaryDirectory(dir=CACHE) as work, Bars() as bars:
            tree = source.fetch_source(Path(work), bars)
            for target in ("llama-server", "llama-quantize"):
                built = compile_target(tree, Path(work) / "build", bars, target, *flags)
            shutil.move(built, folder)
    return folder / program
