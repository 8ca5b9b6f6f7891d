"""What a home knows of one machine's GPU engine: the build that passed, and those that failed."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path

from corral.core.util.records import read_record, write_record
from corral.engine.builds.engine import BuildFailure, GpuBuild


@dataclass(frozen=True, slots=True)
class Outcomes:
    build: GpuBuild | None = None
    failures: dict[str, BuildFailure] = field(default_factory=dict)
    """By the name of the recipe, in the order in which they were tried."""

    @classmethod
    def read(cls, path: Path) -> Outcomes:
        """Without the failures that are due another try, and a build whose files have gone."""
        stored = read_record(path, cls) or cls()
        build = stored.build and stored.build.relocated(path.parent.joinpath)
        return cls(
            build if build and all(file.exists() for file in build.paths) else None,
            {name: failure for name, failure in stored.failures.items() if failure.stands},
        )

    def write(self, path: Path) -> None:
        """Paths are kept relative to it, so that a home can move."""
        build = self.build and self.build.relocated(lambda file: file.relative_to(path.parent))
        write_record(path, replace(self, build=build))
