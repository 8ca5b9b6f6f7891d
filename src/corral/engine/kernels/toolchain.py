"""What compiles the kernels and hooks: the system's tools, or Zig and Ninja for that one build."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from corral.core.configuration.settings import Settings
from corral.core.errors import EngineError
from corral.core.util.progress import Progress
from corral.engine.process.scratch import Scratch

_C_COMPILERS, _CXX_COMPILERS = ("cc", "gcc", "clang"), ("c++", "g++", "clang++")
_VERSIONS = {"ziglang": "0.17.1", "ninja": "1.13.2"}
_SHA256 = {
    "x86_64": {
        "ziglang": "ea6cc5d87b033cf0aedfbc8f9549a908cae6c50ac31f1698188fa48a74524b54",
        "ninja": "65a24341b5ac09fcadcc37082660be40a94174e51a937fabf6e2cae26225fa2c",
    },
    "aarch64": {
        "ziglang": "b7c5f02fccd40f89b999ee16a1f5ddced56e6182370f8affe494bcf8a28cf07e",
        "ninja": "d775a5e43e9088f507a6250d57fcf5678eb31268c545feb5064ffeee33735622",
    },
}
_OPENMP = ("-DGGML_USE_OPENMP", "-Xclang", "-fopenmp", f"-I{Path(__file__).parent / 'c'}")


@dataclass(frozen=True, slots=True)
class Tools:
    cc: list[str]
    cmake_flags: list[str]


def system_tools() -> Tools | None:
    """None unless it has a C and a C++ compiler, and `ninja` or `make`."""
    cc, cxx = _find("CC", _C_COMPILERS), _find("CXX", _CXX_COMPILERS)
    generator = "Ninja" if shutil.which("ninja") else shutil.which("make") and "Unix Makefiles"
    return Tools(cc, ["-G", generator]) if cc and cxx and generator else None


def c_compiler() -> list[str]:
    if not (found := _find("CC", _C_COMPILERS)):
        raise EngineError("there is no C compiler")
    return found


class Toolchain:
    """Fetches nothing before `tools` is asked for, and deletes it at the end of its `with`."""

    def __init__(self, home: Path, settings: Settings, progress: Progress) -> None:
        self._folder, self._settings = home / "engines" / "tools", settings
        self._progress = progress
        self._tools = system_tools()
        self._scratch: Scratch | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._scratch:
            self._scratch.remove()

    def tools(self) -> Tools:
        """Blocks."""
        self._tools = self._tools or self._fetch()
        return self._tools

    def _fetch(self) -> Tools:
        from corral.store.downloads.packages import Packages, package_index

        if not (digests := _SHA256.get(platform.machine())):
            raise EngineError("there is no C and C++ compiler")
        self._scratch = self._scratch or Scratch(self._folder)
        folder = self._scratch.path
        with Packages(self._folder, self._settings) as packages:
            for name, version in _VERSIONS.items():
                wheel = replace(packages.find(package_index(), name, version), sha256=digests[name])
                packages.unpack(wheel, folder, self._progress)
        cc, cxx = (_zig_as(name, folder) for name in ("cc", "c++"))
        flags = {
            "CMAKE_MAKE_PROGRAM": next(folder.glob("ninja-*/scripts/ninja")),
            "CMAKE_C_COMPILER": cc,
            "CMAKE_CXX_COMPILER": cxx,
            # Zig's linker writes no such file, and this would look for LLVM's OpenMP.
            "CMAKE_LINK_DEPENDS_USE_LINKER": "OFF",
            "GGML_OPENMP": "OFF",
        }
        return Tools([str(cc)], ["-G", "Ninja", *(f"-D{k}={v}" for k, v in flags.items())])


def _zig_as(name: str, folder: Path) -> Path:
    """A script that runs one of Zig's commands, with its caches in `folder`.

    It names its target, since Zig would look for the headers of this system's C library.
    """
    cache = shlex.quote(str(folder / "cache"))
    target = f"{platform.machine()}-linux-gnu.2.28"
    command = shlex.join([str(folder / "ziglang" / "zig"), name, "-target", target, "-mcpu=native"])
    (script := folder / name).write_text(
        f"#!/bin/sh\nexport ZIG_GLOBAL_CACHE_DIR={cache} ZIG_LOCAL_CACHE_DIR={cache}\n"
        # Only the CPU's backend needs threads.
        f'case "$*" in *-DGGML_BACKEND_BUILD*) set -- {shlex.join(_OPENMP)} "$@";; esac\n'
        f'exec {command} -fno-sanitize=undefined -g0 "$@"\n'
    )
    script.chmod(0o755)
    return script


def _find(variable: str, names: tuple[str, ...]) -> list[str]:
    commands = (
        [chosen] if (chosen := shlex.split(os.environ.get(variable, ""))) else [[n] for n in names]
    )
    return next((command for command in commands if shutil.which(command[0])), [])
