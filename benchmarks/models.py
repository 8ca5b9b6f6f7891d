"""Trained models in the types that llama.cpp's own tool gives them, made once and cached."""

import subprocess

import corral
from benchmarks.tools import CACHE, native


def smol_1_7b(kind="Q4_K_M"):
    path = CACHE / f"SmolLM2-1.7B-Instruct-{kind}.gguf"
    if not path.exists():
        full = corral.pull("HuggingFaceTB/SmolLM2-1.7B-Instruct:F16").path
        packed = path.with_suffix(".partial")
        command = [native("llama-quantize"), full, packed, kind]
        subprocess.run(command, check=True, capture_output=True)
        packed.replace(path)
    return path
