"""Gets this machine its GPU engine, once: by each recipe in turn, until a build passes its test."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from corral.core.configuration.settings import Settings
from corral.core.errors import CorralError, DownloadFailed, EngineError, StorageError
from corral.core.util.progress import Progress, Update
from corral.engine.builds import background
from corral.engine.builds.engine import BuildFailure, GpuBuild
from corral.engine.gpu.hardware import find_cards
from corral.engine.gpu.hardware.card import Card
from corral.engine.gpu.outcomes import Outcomes
from corral.engine.gpu.recipes import (
    TITLES,
    Backend,
    Recipe,
    System,
    backends_for,
    recipes_for,
    requirements,
)
from corral.engine.kernels.build import cannot_load
from corral.engine.kernels.toolchain import system_tools
from corral.store.downloads import engine_source
from corral.store.local.files import is_locked, locked

log = logging.getLogger("corral")

_RETRY = "`corral engine install` tries again"

# Tests a build, and returns it as it is to be used. The flag says that the user asked for it.
Test = Callable[[GpuBuild, Progress, bool], GpuBuild]


class Installer:
    """Its methods block."""

    def __init__(self, home: Path, settings: Settings, test: Test) -> None:
        self.root = home / "engines" / "gpu"
        self._home, self._settings, self._test = home, settings, test
        # Where the record cannot be written, this process still knows what it tried.
        self._unwritten: dict[str, BuildFailure] = {}

    @cached_property
    def cards(self) -> list[Card]:
        return find_cards()

    @cached_property
    def path(self) -> Path:
        """Of the record. A new driver or GPU gets a new one, as do unlike machines of one home."""
        traits = sorted({(c.model, c.architecture, c.driver) for c in self._usable})
        key = hashlib.sha256(json.dumps(traits).encode()).hexdigest()[:12]
        return self.root / f"{engine_source.VERSION}-{key}.json"

    @property
    def record(self) -> Outcomes:
        record = Outcomes.read(self.path)
        return replace(record, failures=record.failures | self._unwritten)

    @property
    def is_coming(self) -> bool:
        """Whether there is no build yet, and the next run would get or await one."""
        return self._settings.gpu_install and not self.record.build and bool(self._untried())

    def prepare(self, progress: Progress) -> None:
        """The automatic step. It leaves a compilation, and all after it, to another process."""
        if not self.is_coming or background.progress_of(self.root):
            return
        with contextlib.suppress(OSError, CorralError), self._turn(progress):
            while self.is_coming and not (recipes := self._untried())[0].target:
                self._follow(recipes[0], progress, is_asked=False)
            if self.is_coming and not background.progress_of(self.root):
                background.start(self._home, self.root, self._settings, self._untried())

    def finish(self, recipes: Sequence[Recipe], progress: Progress) -> None:
        """The work of that other process."""
        with self._turn(progress):
            for recipe in recipes:
                if not self.record.build and recipe.name not in self.record.failures:
                    self._follow(recipe, progress, is_asked=False)

    def install(self, backend: Backend | None, progress: Progress) -> GpuBuild:
        """On request: whatever failed before is tried again. The build in use stays on failure."""
        backends = [backend] if backend else backends_for(self._usable)
        if not (recipes := self._recipes(backends)):
            raise EngineError(f"No GPU engine suits this machine: {self._obstacle(backends)}.")
        errors = []
        try:
            with self._turn(progress):
                for recipe in recipes:
                    outcome = self._follow(recipe, progress, is_asked=True)
                    if isinstance(outcome, GpuBuild):
                        return outcome
                    errors.append((recipe, outcome))
                    if isinstance(outcome, StorageError):
                        break
        except OSError as error:
            raise StorageError(f"Cannot install the GPU's engine: {error}.") from error
        reasons = "".join(
            f"\n  {recipe.name}: {BuildFailure.of(error).reason}" for recipe, error in errors
        )
        last_lines = getattr(errors[-1][1], "log", "")
        raise EngineError(f"No GPU engine could be installed.{reasons}", last_lines)

    def amend(self, change: Callable[[GpuBuild], GpuBuild], progress: Progress) -> None:
        """Replace the record of the build in use, if there is one."""
        if self.record.build:
            with self._turn(progress):
                if build := self.record.build:
                    Outcomes(change(build)).write(self.path)

    def remove(self) -> None:
        """All but the digests, which go on vouching for the files."""
        if is_locked(self.root / "lock"):
            raise EngineError("A GPU engine is being installed. Try again when it is done.")
        for path in (*self.root.glob("*-*.json"), self.root / "builds", self.root / "downloads"):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(True)

    def why_none(self) -> str:
        """Why this machine's GPU has no engine, and what to do, as the end of a sentence."""
        if update := background.progress_of(self.root):
            return f"its engine is {background.describe(update)}"
        if failures := self.record.failures:
            name, failure = next(iter(failures.items()))
            return f"its engine ({name}) failed: {failure.reason}. {_RETRY}"
        if not self._untried():
            return self._obstacle(backends_for(self._usable))
        off = "" if self._settings.gpu_install else ", since the setting `gpu_install` is off"
        return f"its engine is not installed{off}. `corral engine install` gets it"

    @property
    def _usable(self) -> list[Card]:
        return [card for card in self.cards if not card.problem]

    @cached_property
    def _system(self) -> System:
        return System.here(has_compiler=not cannot_load() and bool(system_tools()))

    def _recipes(self, backends: Sequence[Backend]) -> list[Recipe]:
        return [r for each in backends for r in recipes_for(each, self._usable, self._system)]

    def _untried(self) -> list[Recipe]:
        failures = self.record.failures
        return [r for r in self._recipes(backends_for(self._usable)) if r.name not in failures]

    def _obstacle(self, backends: Sequence[Backend]) -> str:
        if problem := next((card.problem for card in self.cards if card.problem), None):
            return problem
        if not backends:
            return "no GPU was found"
        return f"{TITLES[backends[0]]} needs {requirements(backends[0])}"

    @contextlib.contextmanager
    def _turn(self, progress: Progress) -> Iterator[None]:
        waiting = Update("Waiting for another process to get the GPU's engine", 0, None, "items")
        self.root.mkdir(parents=True, exist_ok=True)
        with locked(
            self.root / "lock", lambda: progress(background.progress_of(self.root) or waiting)
        ):
            yield

    def _follow(
        self, recipe: Recipe, progress: Progress, *, is_asked: bool
    ) -> GpuBuild | CorralError:
        """Records the outcome, and returns it."""
        from corral.engine.gpu.assembly import assemble

        log.info("Getting the GPU's engine (%s).", recipe.name)
        try:
            build = assemble(recipe, self.root, self._settings, progress)
            build = self._test(build, progress, is_asked)
            Outcomes(build).write(self.path)
        except (OSError, CorralError) as raised:
            error = StorageError(str(raised)) if isinstance(raised, OSError) else raised
            log.debug("%s", error)
            self._note_failure(recipe, error)
            return error
        self._unwritten.clear()
        return build

    def _note_failure(self, recipe: Recipe, error: CorralError) -> None:
        passes = isinstance(error, DownloadFailed | StorageError)
        failure = BuildFailure.of(error, is_passing=passes)
        # No other recipe would find room either.
        failed = [recipe, *self._untried()] if isinstance(error, StorageError) else [recipe]
        record, added = self.record, {each.name: failure for each in failed}
        # A build that has just failed its test is no longer to be used.
        is_refuted = not passes and record.build and record.build.name == recipe.name
        try:
            kept = None if is_refuted else record.build
            Outcomes(kept, record.failures | added).write(self.path)
        except StorageError:
            self._unwritten |= added
