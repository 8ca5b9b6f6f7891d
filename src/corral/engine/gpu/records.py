"""What a home knows of one machine's GPU engine: the build that passed, and those that failed."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corral.core.home import replace_file
from corral.engine.builds.engine import GpuBuild

_VERSION = 1


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str
    retry_at: float | None = None
    """For one that may pass by itself, in seconds since the epoch."""


@dataclass(frozen=True, slots=True)
class Record:
    build: GpuBuild | None = None
    failures: dict[str, Failure] = field(default_factory=dict)
    """By the name of the recipe, in the order in which they were tried."""


def read_record(path: Path) -> Record:
    """Without the failures that are due another try, and a build whose files have gone."""
    try:
        kept = json.loads(path.read_bytes())
        failures = {name: Failure(**fields) for name, fields in kept["failures"].items()}
        return Record(
            kept["build"] and _read_build(kept["build"], path.parent),
            {n: f for n, f in failures.items() if f.retry_at is None or f.retry_at > time.time()},
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return Record()


def write_record(path: Path, record: Record) -> None:
    """Paths are kept relative to it, so that a home can move."""

    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return value.relative_to(path.parent).as_posix()
        return {name: getattr(value, name) for name in value.__slots__}

    replace_file(path, json.dumps({"version": _VERSION, **plain(record)}, default=plain).encode())


def _read_build(fields: dict[str, Any], root: Path) -> GpuBuild | None:
    build = GpuBuild(
        fields["name"],
        fields["backend"],
        wheel=fields["wheel"] and root / fields["wheel"],
        libraries=tuple(root / name for name in fields["libraries"]),
        plugin=fields["plugin"] and root / fields["plugin"],
        registrations=tuple(map(tuple, fields["registrations"])),
        takes_kernels=fields["takes_kernels"],
    )
    return build if all(path.exists() for path in build.paths) else None
