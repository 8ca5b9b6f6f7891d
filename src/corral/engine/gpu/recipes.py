"""Decides which builds of the engine could suit a GPU. Pure, but for `System.here`."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self, TypeAlias

from corral.engine.gpu.hardware.card import AMD, NVIDIA, Card
from corral.planner.cores import read

Backend: TypeAlias = Literal["cuda", "rocm", "vulkan"]
Version: TypeAlias = tuple[int, ...]

TITLES = {"cuda": "CUDA", "rocm": "ROCm", "vulkan": "Vulkan"}
_LEAST_GLIBC = (2, 35)
_LEAST_VULKAN_HEADERS = 272
_CUDA_13 = {"nvidia-cuda-runtime": "13.2.86", "nvidia-cublas": "13.4.1.3"}
_CUDA_12 = {"nvidia-cuda-runtime-cu12": "12.8.90", "nvidia-cublas-cu12": "12.8.4.1"}
_NVCC_13 = dict.fromkeys(
    ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cuda-crt", "nvidia-cuda-cccl"), "13.2.86"
)
# The lowest compute capability that each major version of CUDA compiles for.
_LEAST_CAPABILITY = {12: (5, 0), 13: (7, 5)}
# For each of the makers' indexes: its CUDA, the GPUs for which it has machine code, and its
# runtime. Other GPUs compile its PTX, which takes a driver as new as that CUDA.
_CUDA_WHEELS = {
    "cu132": ((13, 2), {"7.5", "8.6", "8.9", "12.0", "12.1"}, _CUDA_13),
    "cu128": ((12, 8), {"8.6", "8.9", "12.0"}, _CUDA_12),
}
_RDNA_2_AND_3 = {f"gfx{number}" for number in (1030, 1031, 1032, 1100, 1101, 1102)}
# For each major version of ROCm: the index, and the GPUs that its build has code for.
_ROCM_WHEELS = {
    6: ("rocm-6.4.1", _RDNA_2_AND_3),
    7: ("rocm-7.2.4", _RDNA_2_AND_3 | {f"gfx{n}" for n in (950, 1150, 1151, 1200, 1201)}),
}


@dataclass(frozen=True, slots=True)
class Recipe:
    """One way to get a build: the makers' wheel from the index `name`, or else a compilation."""

    name: str
    backend: str
    runtime: dict[str, str] = field(default_factory=dict)
    """Packages with the libraries that it needs, and their versions."""
    target: str = ""
    """For a compilation: ggml's library, its CMake flags, and any packages with its compiler."""
    flags: Sequence[str] = ()
    compiler: dict[str, str] = field(default_factory=dict)
    registrations: Sequence[Sequence[str]] = ()
    """The library's functions that give its devices, each with its arguments."""


@dataclass(frozen=True, slots=True)
class System:
    platform: str = "linux"
    glibc: Version = ()
    has_compiler: bool = False
    nvcc: tuple[str, Version] | None = None
    """The path and version of a CUDA toolkit that has cuBLAS."""
    rocm: tuple[str, Version] | None = None
    has_vulkan_sdk: bool = False

    @classmethod
    def here(cls, *, has_compiler: bool) -> Self:
        rocm = os.environ.get("ROCM_PATH", "/opt/rocm")
        rocm_version = _version(read(Path(rocm) / ".info/version"))
        return cls(
            sys.platform,
            _version(platform.libc_ver()[1]),
            has_compiler,
            _find_nvcc(),
            (rocm, rocm_version) if rocm_version else None,
            _has_vulkan_sdk(),
        )


def backends_for(cards: Sequence[Card]) -> list[Backend]:
    """Best first, for the first of `cards`."""
    own: dict[str, list[Backend]] = {NVIDIA: ["cuda"], AMD: ["rocm"]}
    return [*own.get(cards[0].vendor, []), "vulkan"] if cards else []


def recipes_for(backend: Backend, cards: Sequence[Card], system: System) -> list[Recipe]:
    """Best first. The makers' builds come before a compilation."""
    vendor = {"cuda": NVIDIA, "rocm": AMD}.get(backend)
    own = [card for card in cards if card.vendor == vendor]
    if vendor and not own:
        return []
    found = {"cuda": _cuda, "rocm": _rocm, "vulkan": _vulkan}[backend](own, system)
    takes_wheels = system.platform != "linux" or system.glibc >= _LEAST_GLIBC
    return [r for r in found if (system.has_compiler if r.target else takes_wheels)]


def requirements(backend: Backend) -> str:
    """What to tell someone for whom there is no recipe."""
    either = "on Linux glibc {}.{} or a C++ compiler".format(*_LEAST_GLIBC)
    return {
        "cuda": f"a GPU of compute capability 5.0 with a driver for CUDA 12.8, and {either}",
        "rocm": f"ROCm 6 or 7 in /opt/rocm or ROCM_PATH, an AMD GPU, and {either}",
        "vulkan": f"{either} with glslc and Vulkan's headers of 1.3.{_LEAST_VULKAN_HEADERS}",
    }[backend]


def _cuda(cards: Sequence[Card], system: System) -> Iterator[Recipe]:
    driver, kinds = cards[0].cuda or (), {card.architecture for card in cards}

    def suits(cuda: Version) -> bool:
        least = _LEAST_CAPABILITY.get(cuda[0])
        return bool(least and driver[:1] >= cuda[:1] and min(map(_version, kinds)) >= least)

    for name, (cuda, native, runtime) in _CUDA_WHEELS.items():
        if suits(cuda) and (kinds <= native or driver >= cuda):
            yield Recipe(name, "cuda", runtime)
            break
    codes = sorted(kind.replace(".", "") for kind in kinds)
    flags = ["-DGGML_CUDA=ON", "-DGGML_CUDA_NCCL=OFF"]
    flags.append("-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(f"{code}-real" for code in codes))
    name, entry = "-".join(codes), [["ggml_backend_cuda_reg"]]
    if system.nvcc and suits(system.nvcc[1]):
        chosen = [*flags, f"-DCMAKE_CUDA_COMPILER={system.nvcc[0]}"]
        yield Recipe(f"cuda-toolkit-{name}", "cuda", {}, "ggml-cuda", chosen, {}, entry)
    if suits((13,)):
        yield Recipe(f"cuda-13-{name}", "cuda", _CUDA_13, "ggml-cuda", flags, _NVCC_13, entry)


def _rocm(cards: Sequence[Card], system: System) -> Iterator[Recipe]:
    # A CPU's own small GPU does not decide what its discrete one gets.
    kinds = {c.architecture for c in cards if c.is_integrated == cards[0].is_integrated}
    if not system.rocm or "" in kinds:
        return
    path, version = system.rocm
    name, covered = _ROCM_WHEELS.get(version[0], ("", set()))
    if kinds <= covered:
        yield Recipe(name, "rocm")
    flags = ["-DGGML_HIP=ON", f"-DGPU_TARGETS={';'.join(sorted(kinds))}"]
    flags += [f"-DCMAKE_HIP_COMPILER={path}/llvm/bin/clang", f"-DCMAKE_PREFIX_PATH={path}"]
    # ggml compiles its CUDA backend for ROCm, under CUDA's names.
    entry = [["ggml_backend_cuda_reg"]]
    yield Recipe("-".join(["rocm", *sorted(kinds)]), "rocm", {}, "ggml-hip", flags, {}, entry)


def _vulkan(cards: Sequence[Card], system: System) -> Iterator[Recipe]:
    yield Recipe("vulkan", "vulkan")
    if system.has_vulkan_sdk:
        flags, entry = ["-DGGML_VULKAN=ON"], [["ggml_backend_vk_reg"]]
        yield Recipe("vulkan-source", "vulkan", {}, "ggml-vulkan", flags, {}, entry)


def _find_nvcc() -> tuple[str, Version] | None:
    if not (found := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
        return None
    program = Path(found).resolve()
    headers = ("include/cublas_v2.h", "targets/*/include/cublas_v2.h")
    if not any(path for pattern in headers for path in program.parents[1].glob(pattern)):
        return None
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = _version(said.decode(errors="replace").partition("release ")[2])
    return (str(program), version) if version else None


def _has_vulkan_sdk() -> bool:
    """Debian 12's headers are too old, which a build would find only after all of its shaders."""
    roots = [Path(root) for root in (os.environ.get("VULKAN_SDK"), "/usr/local", "/usr") if root]
    header = next(filter(None, (read(root / "include/vulkan/vulkan_core.h") for root in roots)), "")
    found = re.search(r"#define VK_HEADER_VERSION (\d+)", header)
    has_glslc = shutil.which("glslc") or shutil.which(roots[0] / "bin/glslc")
    return bool(has_glslc and found and int(found[1]) >= _LEAST_VULKAN_HEADERS)


def _version(text: str) -> Version:
    found = re.match(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()
