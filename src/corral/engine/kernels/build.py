"""CPU kernels compiled for this machine. The wheel's own stop at AVX2."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from corral.core.errors import CorralError, DownloadFailed, EngineError
from corral.core.home import replace_file
from corral.core.progress import Progress, Step
from corral.engine.builds import source
from corral.engine.builds.probe import describe_exit, probe_wheel
from corral.planner.cores import read, usable_cores
from corral.store.files import locked

log = logging.getLogger("corral")

_LABEL = "Building kernels for this CPU"
_LIBRARY = "libggml-cpu.so"
_PRODUCTS_LIBRARY = "libcorral-products.so"
_PRODUCTS = [Path(__file__).parent / "c" / name for name in ("q8.c", "q4k.c")]
_C_COMPILERS = ("cc", "gcc", "clang")
_RETRY_DOWNLOAD_SECONDS = 24 * 3600
_UNWANTED = ("TESTS", "EXAMPLES", "TOOLS", "COMMON", "SERVER", "APP")
_CMAKE_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON",
    "-DGGML_NATIVE=ON",
    "-DGGML_CCACHE=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in _UNWANTED),
]


class Kernels:
    """The build for this engine version and this CPU, or the reason that there is none."""

    def __init__(self, home: Path) -> None:
        self._home = home
        own_key = hashlib.sha256(b"".join(map(Path.read_bytes, _PRODUCTS))).hexdigest()[:8]
        self.folder = home / "engines" / "kernels" / f"{source.VERSION}-{cpu_key()}-{own_key}"
        self._verdict = self.folder / "failed.json"

    @property
    def library(self) -> Path | None:
        library = _entry(self.folder / "lib")
        usable = library.exists() and not self._verdict.exists() and wheel_is_pinned()
        return library if usable else None

    @property
    def failure(self) -> str | None:
        """Why the last attempt failed. A failed download is forgotten after a day."""
        try:
            verdict = json.loads(self._verdict.read_bytes())
            expired = verdict["retry_at"] is not None and time.time() > verdict["retry_at"]
            return None if expired else str(verdict["reason"])
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @property
    def untried(self) -> bool:
        return self.library is None and self.failure is None

    def condemn(self, reason: str, retry_at: float | None = None) -> None:
        verdict = {"version": 1, "reason": reason, "retry_at": retry_at}
        with contextlib.suppress(CorralError):
            replace_file(self._verdict, json.dumps(verdict).encode())

    def build(self, progress: Progress, *, again: bool = False) -> None:
        """Build, test and install them, unless another process just did. Records a failure."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            waiting = Step("Waiting for another process to build kernels", 0, None, "items")
            with locked(self.folder / "lock", lambda: progress(waiting)):
                if again or self.untried:
                    self._build(progress)
        except (OSError, CorralError) as error:
            reason = error.cause if isinstance(error, EngineError) else str(error)
            passing = isinstance(error, DownloadFailed | OSError)
            self.condemn(reason, time.time() + _RETRY_DOWNLOAD_SECONDS if passing else None)
            raise EngineError(reason, getattr(error, "log", "")) from error

    def _build(self, progress: Progress) -> None:
        self._check_platform()
        work = self.folder / "work"
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        try:
            tree = source.fetch_source(work, progress)
            built = compile_target(tree, work / "build", progress)
            self._test(built / _LIBRARY)
            self._add_products(tree, built)
            shutil.rmtree(self.folder / "lib", ignore_errors=True)
            built.rename(self.folder / "lib")
            self._verdict.unlink(missing_ok=True)
        finally:
            shutil.rmtree(work, ignore_errors=True)

    def _add_products(self, tree: Path, built: Path) -> None:
        """Our own products only add speed, so the other kernels are kept if these fail."""
        try:
            _compile_products(tree, built)
            self._test(built / _PRODUCTS_LIBRARY)
        except EngineError as error:
            (built / _PRODUCTS_LIBRARY).unlink(missing_ok=True)
            log.warning("The native kernels lack Corral's faster products: %s.", error.cause)
            log.debug("%s", error.log)

    def _check_platform(self) -> None:
        if sys.platform != "linux":
            raise EngineError("they can be loaded only on Linux")
        if not wheel_is_pinned():
            raise EngineError(f"they are made for xllamacpp {source.VERSION}")
        for variable, names in (("CC", _C_COMPILERS), ("CXX", ("c++", "g++", "clang++"))):
            chosen = os.environ.get(variable, "").split()[:1]
            if not any(map(shutil.which, chosen or names)):
                raise EngineError("there is no C and C++ compiler")
        if not (shutil.which("make") or shutil.which("ninja")):
            raise EngineError("there is neither make nor ninja")
        if not probe_wheel(None).cpu_only:
            raise EngineError("the installed engine is a GPU build")

    def _test(self, library: Path) -> None:
        script = Path(__file__).with_name("selftest.py")
        run_tool([sys.executable, "-P", str(script), str(library)], "their self-test failed")
        probe_wheel(library)


def compile_target(
    tree: Path, build: Path, progress: Progress, target: str = "ggml-cpu", *flags: str
) -> Path:
    """Compile one of llama.cpp's targets for this CPU. Returns the folder that holds it."""
    import cmake

    program = str(Path(cmake.CMAKE_BIN_DIR) / "cmake")
    generator = "Ninja" if shutil.which("ninja") else "Unix Makefiles"
    done = 0

    def report(line: str) -> None:
        nonlocal done
        if counted := re.match(r"\[(\d+)/(\d+)\]", line):
            done = 100 * int(counted[1]) // int(counted[2])
        elif percent := re.match(r"\[ *(\d+)%\]", line):
            done = int(percent[1])
        progress(Step(_LABEL, done, 100, "items"))

    configure = [program, "-S", str(tree), "-B", str(build), "-G", generator]
    run_tool([*configure, *_CMAKE_FLAGS, *flags], "cmake could not configure the build", report)
    jobs = str(min(usable_cores(), 16))
    run_tool([program, "--build", str(build), "-t", target, "-j", jobs], "the build failed", report)
    return build / "bin"


def c_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        return chosen
    if found := next(filter(shutil.which, _C_COMPILERS), None):
        return [found]
    raise EngineError("there is no C compiler")


def _compile_products(tree: Path, built: Path) -> None:
    headers = [f"-I{tree / 'ggml' / folder}" for folder in ("include", "src", "src/ggml-cpu")]
    flags = ["-O2", "-march=native", "-shared", "-fPIC", *headers]
    # A library's symbols come before those of what it links to, so one load puts ours first.
    links = [f"-L{built}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lggml-cpu", "-ldl"]
    output = ["-o", str(built / _PRODUCTS_LIBRARY)]
    run_tool([*c_compiler(), *flags, *map(str, _PRODUCTS), *links, *output], "they did not compile")


def _entry(folder: Path) -> Path:
    """The library to load, which brings in the others."""
    return folder / (_PRODUCTS_LIBRARY if (folder / _PRODUCTS_LIBRARY).exists() else _LIBRARY)


def run_tool(
    command: list[str], failure: str, on_line: Callable[[str], None] | None = None
) -> None:
    tail: deque[str] = deque(maxlen=20)
    # An outer make would pass on its own jobs and variables.
    environment = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "MFLAGS")}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                tail.append(line)
                if on_line:
                    on_line(line)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    if process.returncode:
        raise EngineError(f"{failure} (it {describe_exit(process.returncode)})", "".join(tail))


def wheel_is_pinned() -> bool:
    return importlib.metadata.version("xllamacpp") == source.VERSION


def cpu_key() -> str:
    """Tells CPUs apart, since one home may be shared by unlike machines."""
    first_cpu = read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    traits = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", first_cpu, re.M)
    described = "\n".join([sys.platform, platform.machine(), *traits])
    return hashlib.sha256(described.encode()).hexdigest()[:12]
