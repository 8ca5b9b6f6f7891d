"""Builds `c/hooks.c`, which takes a moment and needs only a C compiler."""

from __future__ import annotations

import functools
import hashlib
import logging
import sys
import tempfile
from pathlib import Path

from corral.core.errors import EngineError
from corral.engine.kernels.build import cpu_key, wheel_is_pinned
from corral.engine.kernels.tools import c_compiler, run_tool
from corral.store import engine_source

log = logging.getLogger("corral")

_SOURCE = Path(__file__).parent / "c" / "hooks.c"


def hooks_library(home: Path) -> Path | None:
    """None where they cannot be had. Everything works without them, at some cost. Blocks."""
    if sys.platform != "linux" or not wheel_is_pinned():
        return None
    library = home / "engines" / "hooks" / f"{_name()}.so"
    if library.exists():
        return library
    try:
        compiler = c_compiler()
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as work:
            built = Path(work) / library.name
            flags = ["-O2", "-shared", "-fPIC", str(_SOURCE), "-ldl", "-lm", "-o", str(built)]
            run_tool([*compiler, *flags], "they did not compile")
            built.replace(library)
    except (OSError, EngineError) as error:
        log.debug("The engine runs without Corral's hooks: %s", error)
        return None
    return library


@functools.cache
def _name() -> str:
    digest = hashlib.sha256(_SOURCE.read_bytes()).hexdigest()
    return f"{engine_source.VERSION}-{cpu_key()}-{digest[:8]}"
