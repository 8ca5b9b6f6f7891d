"""The peers' programs, built once and cached."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

import corral
from corral.core.configuration.config import Config
from corral.engine.builds.engines import Engines
from corral.engine.builds.setup import tune
from corral.engine.kernels.build import compile_target
from corral.library.bars import Bars
from corral.store.downloads import engine_source

CACHE = platformdirs.user_cache_path("corral-benchmarks")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLLAMA_VERSION = "0.24.0"
BINDINGS_VERSION = "0.3.38"


def native(program):
    """A program of llama.cpp, built for this CPU from the source of Corral's own engine."""
    folder = CACHE / f"llama.cpp-{engine_source.VERSION}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        flags = [f"-DLLAMA_BUILD_{part}=ON" for part in ("TOOLS", "COMMON", "SERVER")]
        flags += ["-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        with tempfile.TemporaryDirectory(dir=CACHE) as work, Bars() as bars:
            tree = engine_source.fetch_source(Path(work), bars)
            for target in ("llama-server", "llama-quantize"):
                built = compile_target(tree, Path(work) / "build", bars, target, *flags)
            shutil.move(built, folder)
    return folder / program


def built_kernels():
    """Corral's, which are built now if this home has none."""
    config = Config()
    engines = Engines(config.home, config.settings)
    with Bars() as bars:
        tune(engines, bars)
    return engines.kernels


def prepare():
    """So that no benchmark times the stock kernels, or runs beside their build."""
    built_kernels()
    corral.load(SMOL).close()


def ollama():
    """conda-forge's build, which picks its kernels for the CPU as it starts."""
    program = CACHE / f"ollama-{OLLAMA_VERSION}" / "bin" / "ollama"
    if not program.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        package = f"ollama={OLLAMA_VERSION}=cpu*"
        subprocess.run([*create, "--prefix", program.parent.parent, package], check=True)
    return program


def python_with_bindings():
    """An interpreter that has llama-cpp-python, compiled for this CPU."""
    folder = CACHE / f"llama-cpp-python-{BINDINGS_VERSION}"
    python = folder / "bin" / "python"
    if not any(folder.glob("lib/*/site-packages/llama_cpp")):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [python, "-m", "pip", "install", "--quiet"]
        flags = {"CMAKE_ARGS": "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"}
        package = f"llama-cpp-python[server]=={BINDINGS_VERSION}"
        subprocess.run([*install, package], check=True, env=os.environ | flags)
    return python
