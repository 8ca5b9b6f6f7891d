"""Builds Corral's own kernels from `c/library`, and finds out which of them work here."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from corral.core.errors import EngineError
from corral.core.util.records import read_record, write_record
from corral.engine.builds.probe import probe_wheel
from corral.engine.kernels.tools import run_module, run_tool
from corral.planner.cores import read, usable_cores

log = logging.getLogger("corral")

LIBRARY = "libcorral-kernels.so"
SOURCES = Path(__file__).parent / "c" / "library"
_RECORD = "kernels.json"
_NEEDED_FEATURES = {"avx2", "fma", "f16c"}
_FLAGS = [
    *("-std=gnu11", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno"),
    # Every width of a tile must round alike.
    "-ffp-contract=off",
]


def source_key() -> str:
    texts = map(Path.read_bytes, sorted(SOURCES.glob("*.[ch]")))
    return hashlib.sha256(b"".join(texts)).hexdigest()[:8]


@dataclass(frozen=True, slots=True)
class _Record:
    passed: tuple[str, ...] = ()


def passed(built: Path) -> tuple[str, ...]:
    return (read_record(built / _RECORD, _Record) or _Record()).passed


def expected() -> tuple[str, ...]:
    """The names that `passed` would give after a build on this CPU, if no self-test failed."""
    features = _cpu_features()
    if not features >= _NEEDED_FEATURES:
        return ()
    rows = re.findall(r'\{"(\w+ \w+)", &', (SOURCES / "library.c").read_text())
    # As in that table, matmuls are left to llama.cpp where it has AMX.
    return tuple(x for x in rows if not (x.startswith("matmul") and "amx_int8" in features))


def add_library(tree: Path, built: Path, cc: list[str]) -> None:
    """Puts it beside llama.cpp's kernels in `built`. It only adds speed, so this never fails."""
    if not _cpu_features() >= _NEEDED_FEATURES:
        return
    try:
        library = compile_library(tree, built, built, cc)
        probe_wheel(library)
        names = run_module("selftest", "they did not load", "list", library)
    except EngineError as error:
        log.warning("Corral's own kernels are left out, so the CPU is slower: %s.", error.cause)
        log.debug("%s", error.log)
        return
    with ThreadPoolExecutor(usable_cores()) as pool:
        verdicts = list(pool.map(lambda name: _works(library, name), names))
    working = [name for name, works in zip(names, verdicts, strict=True) if works]
    write_record(built / _RECORD, _Record(tuple(working)))


def compile_library(
    tree: Path,
    ggml: Path,
    into: Path,
    cc: list[str],
    target: Sequence[str] = ("-O2", "-march=native"),
) -> Path:
    """`tree` is llama.cpp's source, and `ggml` the folder that has its kernels."""
    headers = [f"-I{tree / 'ggml' / folder}" for folder in ("include", "src", "src/ggml-cpu")]

    def compile_file(source: Path) -> str:
        output = str(into / f"{source.stem}.o")
        command = [*cc, *_FLAGS, *target, *headers, "-c", str(source), "-o", output]
        run_tool(command, "they did not compile")
        return output

    with ThreadPoolExecutor(usable_cores()) as pool:
        objects = list(pool.map(compile_file, sorted(SOURCES.glob("*.c"))))
    # A library's symbols come before those of what it links to, so one load puts ours first.
    links = [f"-L{ggml}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lggml-cpu", "-lggml-base"]
    command = [*cc, "-shared", *objects, *links, "-ldl", "-lm", "-o", str(into / LIBRARY)]
    run_tool(command, "they did not link")
    for name in objects:
        Path(name).unlink()
    return into / LIBRARY


def _cpu_features() -> set[str]:
    return set(read(Path("/proc/cpuinfo")).split())


def _works(library: Path, name: str) -> bool:
    try:
        run_module("selftest", "its self-test failed", "kernel", library, name)
    except EngineError as error:
        log.warning("Corral's kernel `%s` is left to llama.cpp: %s.", name, error.cause)
        log.debug("%s", error.log)
        return False
    return True
