"""Whether llama.cpp's flash attention pays on this CPU. Measured once for each shape of head."""

from __future__ import annotations

import importlib.metadata
import logging
from dataclasses import dataclass
from pathlib import Path

from corral.core.errors import EngineError
from corral.core.util.records import cache_record, read_record
from corral.engine.builds.engine import Engine
from corral.engine.kernels.build import cpu_key
from corral.engine.kernels.tools import run_module
from corral.planner.shape import Heads

log = logging.getLogger("corral")


@dataclass(frozen=True, slots=True)
class _Timing:
    seconds: tuple[float, float] | None


def attention_seconds(
    home: Path, engine: Engine, heads: Heads, threads: int
) -> tuple[float, float] | None:
    """One layer's attention for a turn of a long chat, with flash attention and without.

    None where it cannot be measured. Blocks.
    """
    shape = (*heads, threads)
    name = "-".join(map(str, (engine.identity, cpu_key(), *shape)))
    path = home / "engines" / "attention" / f"{name}.json"
    if timing := read_record(path, _Timing):
        return timing.seconds
    seconds = None
    try:
        lines = run_module("flash_timing", "it failed", engine.kernels or _wheel_library(), *shape)
        seconds = (float(lines[-2]), float(lines[-1]))
    except (EngineError, OSError, ValueError, IndexError) as error:
        log.debug("Attention was not timed: %s", error)
    cache_record(path, _Timing(seconds))
    return seconds


def _wheel_library() -> Path:
    for file in importlib.metadata.files("xllamacpp") or ():
        if file.name.startswith("xllamacpp") and file.suffix in (".so", ".pyd"):
            return Path(file.locate())
    raise EngineError("The wheel lists no library.")
