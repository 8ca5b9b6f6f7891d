"""Builds the hooks, which needs only a C compiler, and records which work on each engine."""

from __future__ import annotations

import hashlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from corral.core.errors import CorralError, DownloadFailed, EngineError
from corral.core.util.progress import Progress, Update
from corral.core.util.records import cache_record, read_record
from corral.engine.builds.engine import BuildFailure, Engine, Hook
from corral.engine.kernels.build import cannot_load, cpu_key
from corral.engine.kernels.toolchain import Toolchain
from corral.engine.kernels.tools import run_tool
from corral.planner import defaults
from corral.store.downloads import engine_source
from corral.store.local.files import locked

log = logging.getLogger("corral")

HOOKS: tuple[Hook, ...] = get_args(Hook)
SOURCES = Path(__file__).parent / "c"


@dataclass(frozen=True, slots=True)
class _Verdicts:
    failures: dict[str, str]
    """Why each of the hooks that are left out is."""
    no_compiler: BuildFailure | None = None
    """If that is why. The verdicts then last only while it stands."""


class Hooks:
    """Everything works without them, at some cost. Its methods block."""

    def __init__(self, home: Path) -> None:
        self._home = home
        texts = b"".join(map(Path.read_bytes, sorted(SOURCES.iterdir())))
        key = hashlib.sha256(texts + str(_defines()).encode()).hexdigest()[:8]
        self._folder = home / "engines" / "hooks" / f"{engine_source.VERSION}-{cpu_key()}-{key}"

    def working(self, engine: Engine) -> tuple[Path, ...]:
        verdicts = self._verdicts(engine)
        names = (name for name in HOOKS if verdicts and name not in verdicts.failures)
        return tuple(library for name in names if (library := self.library(name)).exists())

    def failures(self, engine: Engine) -> dict[str, str]:
        return (self._verdicts(engine) or _Verdicts({})).failures

    def library(self, name: Hook) -> Path:
        return self._folder / f"{name}.so"

    @property
    def are_compiled(self) -> bool:
        return all(self.library(name).exists() for name in HOOKS)

    def are_untried(self, engine: Engine) -> bool:
        return not (cannot_load() or self._verdicts(engine))

    def prove(
        self, engine: Engine, toolchain: Toolchain, progress: Progress, *, again: bool = False
    ) -> None:
        """Build each, and try it alone on that engine. One that fails is left out, and named."""
        from corral.engine.hooks.selftest import failures_among

        waiting = Update("Testing the engine's hooks", 0, None, "items")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with locked(self._folder / "lock", lambda: progress(waiting)):
                if self._verdicts(engine) and not again:
                    return
                progress(waiting)
                failures = {
                    name: fault for name in HOOKS if (fault := self._compile(name, toolchain))
                }
                built = [self.library(name) for name in HOOKS if name not in failures]
                failures |= failures_among(built, replace(engine, hooks=()), self._home)
                self.leave_out(engine, {str(name): fault for name, fault in failures.items()})
        except DownloadFailed as error:
            failure = BuildFailure.of(error, is_passing=True)
            causes = dict.fromkeys(map(str, HOOKS), f"no compiler was fetched: {failure.reason}")
            self.leave_out(engine, causes, failure)
        except (OSError, CorralError) as error:
            # The engine or the disk is at fault, and says so itself. The next run tries again.
            log.debug("The hooks could not be tested: %s", error)

    def leave_out(
        self, engine: Engine, failures: dict[str, str], no_compiler: BuildFailure | None = None
    ) -> None:
        for name, cause in failures.items():
            log.warning("Corral's hook `%s` is left out: %s.", name, cause.rstrip("."))
        cache_record(self._path(engine), _Verdicts(failures, no_compiler))

    def _compile(self, name: Hook, toolchain: Toolchain) -> str | None:
        """What went wrong, if anything."""
        if (library := self.library(name)).exists():
            return None
        draft = library.with_suffix(".new")
        flags = ["-O2", "-shared", "-fPIC", *_defines(), str(SOURCES / f"{name}.c"), "-ldl", "-lm"]
        cc = toolchain.tools().cc
        try:
            run_tool([*cc, *flags, "-o", str(draft)], "it did not compile")
        except EngineError as error:
            log.debug("%s", error.log)
            return error.cause
        draft.replace(library)
        return None

    def _verdicts(self, engine: Engine) -> _Verdicts | None:
        verdicts = read_record(self._path(engine), _Verdicts)
        has_lapsed = verdicts and verdicts.no_compiler and not verdicts.no_compiler.stands
        return None if has_lapsed else verdicts

    def _path(self, engine: Engine) -> Path:
        return self._folder / f"{engine.identity}.json"


def _defines() -> list[str]:
    return [f"-DSHORTEST_DRAFT={defaults.SHORTEST_DRAFT}", f"-DSCORED_ROWS={defaults.SCORED_ROWS}"]
