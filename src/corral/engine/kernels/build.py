"""CPU kernels compiled for this machine. The wheel's own stop at AVX2."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import platform
import re
import shutil
import sys
from pathlib import Path

from corral.core.errors import CorralError, DownloadFailed, EngineError
from corral.core.util.progress import Progress, Update
from corral.core.util.records import cache_record, read_record
from corral.core.util.units import GIB
from corral.engine.builds.engine import BuildFailure
from corral.engine.builds.probe import probe_wheel
from corral.engine.kernels import custom
from corral.engine.kernels.toolchain import Toolchain, Tools, system_tools
from corral.engine.kernels.tools import run_module, run_tool
from corral.planner.cores import read, usable_cores
from corral.planner.hardware import free_ram_bytes
from corral.store.downloads import engine_source
from corral.store.local.files import locked

_LABEL = "Building kernels for this CPU"
_LIBRARY = "libggml-cpu.so"
# What one compiler may take on the largest of the files.
_JOB_BYTES = 2 * GIB
_UNWANTED = ("TESTS", "EXAMPLES", "TOOLS", "COMMON", "SERVER", "APP")
_CMAKE_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    # A build's own run path ends in an empty entry, which is the current folder to the loader.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "-DGGML_NATIVE=ON",
    "-DGGML_CCACHE=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in _UNWANTED),
]


class Kernels:
    """The build for this engine version and this CPU, or the reason that there is none."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self.folder = (
            home
            / "engines"
            / "kernels"
            / f"{engine_source.VERSION}-{cpu_key()}-{custom.source_key()}"
        )
        self._verdict = self.folder / "failed.json"
        self._news = self.folder / "untold"

    @property
    def library(self) -> Path | None:
        """The one to load, which brings in the others."""
        library = self.folder / "lib" / (custom.LIBRARY if self.own else _LIBRARY)
        usable = library.exists() and not self._verdict.exists() and wheel_is_pinned()
        return library if usable else None

    @property
    def own(self) -> tuple[str, ...]:
        """The names of Corral's own kernels that passed their self-tests."""
        return custom.passed(self.folder / "lib")

    @property
    def failure(self) -> str | None:
        """Why the last attempt failed. A failed download is forgotten after a day."""
        failure = read_record(self._verdict, BuildFailure)
        return failure.reason if failure and failure.stands else None

    @property
    def untried(self) -> bool:
        return self.library is None and self.failure is None

    def condemn(self, failure: BuildFailure) -> None:
        cache_record(self._verdict, failure)

    def take_news(self) -> str | None:
        """Why a build failed, for the first who asks after it."""
        try:
            self._news.unlink()
        except OSError:
            return None
        return self.failure

    def build(self, toolchain: Toolchain, progress: Progress, *, again: bool = False) -> None:
        """Build, test and install them, unless another process just did. Records a failure."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            waiting = Update("Waiting for another process to build kernels", 0, None, "items")
            with locked(self.folder / "lock", lambda: progress(waiting)):
                if again or self.untried:
                    self._build(toolchain, progress)
        except (OSError, CorralError) as error:
            failure = BuildFailure.of(error, is_passing=isinstance(error, DownloadFailed | OSError))
            self.condemn(failure)
            if not again:
                with contextlib.suppress(OSError):
                    self._news.touch()
            raise EngineError(failure.reason, getattr(error, "log", "")) from error

    def _build(self, toolchain: Toolchain, progress: Progress) -> None:
        if obstacle := cannot_load():
            raise EngineError(obstacle)
        if not probe_wheel(None).cpu_only:
            raise EngineError("the installed engine is a GPU build")
        work = self.folder / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        try:
            tools, tree = toolchain.tools(), engine_source.fetch_source(work, progress)
            built = compile_target(tree, work / "build", progress, tools=tools)
            run_module("selftest", "their self-test failed", "ggml", built / _LIBRARY)
            probe_wheel(built / _LIBRARY)
            custom.add_library(tree, built, tools.cc)
            shutil.rmtree(self.folder / "lib", ignore_errors=True)
            built.rename(self.folder / "lib")
            self._verdict.unlink(missing_ok=True)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def cannot_load() -> str | None:
    """Why nothing that is compiled here can load beside the wheel."""
    if sys.platform != "linux":
        return "they can be loaded only on Linux"
    if not wheel_is_pinned():
        return f"they are made for xllamacpp {engine_source.VERSION}"
    return None


def compile_target(
    tree: Path,
    build: Path,
    progress: Progress,
    target: str = "ggml-cpu",
    *flags: str,
    label: str = _LABEL,
    tools: Tools | None = None,
) -> Path:
    """Compile one of llama.cpp's targets for this machine. Returns the folder that holds it."""
    import cmake

    program = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
    if not (tools := tools or system_tools()):
        raise EngineError("it takes a C and C++ compiler, and make or ninja")
    done = 0

    def report(line: str) -> None:
        nonlocal done
        if counted := re.match(r"\[(\d+)/(\d+)\]", line):
            done = 100 * int(counted[1]) // int(counted[2])
        elif percent := re.match(r"\[ *(\d+)%\]", line):
            done = int(percent[1])
        progress(Update(label, done, 100, "items"))

    configure = [program, "-S", str(tree), "-B", str(build), *tools.cmake_flags]
    run_tool([*configure, *_CMAKE_FLAGS, *flags], "cmake could not configure the build", report)
    jobs = str(max(min(usable_cores(), free_ram_bytes() // _JOB_BYTES), 1))
    run_tool([program, "--build", str(build), "-t", target, "-j", jobs], "the build failed", report)
    return build / "bin"


@functools.cache
def wheel_is_pinned() -> bool:
    return importlib.metadata.version("xllamacpp") == engine_source.VERSION


def cpu_key() -> str:
    """Tells CPUs apart, since one home may be shared by unlike machines."""
    first_cpu = read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    traits = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first_cpu, re.M)
    described = "\n".join([sys.platform, platform.machine(), *traits])
    return hashlib.sha256(described.encode()).hexdigest()[:12]
