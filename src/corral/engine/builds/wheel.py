"""What the installed `xllamacpp` is, and what it can do."""

import functools
import hashlib
import importlib
from dataclasses import dataclass
from pathlib import Path

from corral.core.errors import EngineError
from corral.core.util.records import cache_record, read_record
from corral.engine.builds.probe import probe_wheel


@dataclass(frozen=True, slots=True)
class WheelFacts:
    cpu_only: bool
    llguidance: bool


def examine_wheel(home: Path, *, again: bool = False) -> WheelFacts:
    """Asking takes a process, so the answer is kept. Blocks."""
    path = home / "engines" / "wheels" / f"{wheel_build()[1]}.json"
    if not again and (facts := read_record(path, WheelFacts)):
        return facts
    try:
        probe = probe_wheel(None)
    except EngineError:
        # A load will report the same failure, unless a binary serves it.
        return WheelFacts(cpu_only=True, llguidance=False)
    cache_record(path, facts := WheelFacts(probe.cpu_only, probe.has_llguidance))
    return facts


@functools.cache
def wheel_build() -> tuple[str, str]:
    """Its version, and a name for its build: CPU and GPU wheels share their versions."""
    wheel = importlib.metadata.distribution("xllamacpp")
    # Installers add and reorder rows, but the hashes of the native code are the build's own.
    rows = (wheel.read_text("RECORD") or "").splitlines()
    native = sorted(row for row in rows if ".so" in row or ".pyd" in row)
    return wheel.version, f"{wheel.version}-{hashlib.sha256(str(native).encode()).hexdigest()[:12]}"
