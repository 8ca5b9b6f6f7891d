"""The runtime as a remote caller may use it: by stored names, and with no sight of a path."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import logging
import math
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from corral.core.checks import notices
from corral.core.configuration.settings import LoadSettings
from corral.core.errors import CorralError, InvalidRequest, ModelNotFound
from corral.core.types.callers import Caller
from corral.core.types.events import Emit, Event
from corral.core.types.reply import Reply, collect
from corral.core.types.request import Request
from corral.core.util.progress import Progress
from corral.core.util.tasks import in_named_thread, run_cancellable
from corral.runtime.models.spec import Spec
from corral.runtime.runtime import Runtime
from corral.server.console.pulls import Pulls
from corral.server.http.problems import Problem
from corral.server.metrics import Metrics
from corral.server.notices import NoticeLog
from corral.server.response_store import ResponseStore
from corral.server.rights import require
from corral.store.local import creation
from corral.store.local.package import Package
from corral.store.model import LocalModel
from corral.store.store import UnknownName

log = logging.getLogger("corral.server")

# What TGI's clients write where a model's name would be.
_PLACEHOLDERS = ("tgi", "dummy")
_REMOVALS_SECONDS = 2
_OWNERS_SETTINGS = {"keep_alive", *LoadSettings.model_fields}


def shown(name: str) -> str:
    """A model that is named by its path goes by the last part of it."""
    path = Path(name)
    return path.name.removesuffix(".gguf") if path.is_absolute() else name


def tagged(name: str) -> str:
    """A name as Ollama and Docker write it: always with a tag."""
    name = shown(name)
    name = name if name.endswith(".gguf") else name.removeprefix("ollama://")
    is_whole = ":" in name.rpartition("/")[2] or "://" in name
    return name if is_whole else f"{name}:latest"


class Service:
    """`default` answers requests that name no model. `keep_alive` stands in for the usual five
    minutes, and gives way to any setting."""

    def __init__(
        self, runtime: Runtime, default: str | None = None, keep_alive: float | None = None
    ) -> None:
        self.runtime = runtime
        self.settings = runtime.config.settings
        self.default = default
        self.caller = Caller()
        self.metrics = Metrics(runtime, shown)
        self.notices = NoticeLog(self.metrics.notices)
        self.responses: ResponseStore | None = None
        self.configured: dict[str, dict[str, Any]] = {}
        """Settings that callers gave to models, by name. They last until the server stops."""
        self.pulls = Pulls(runtime, self.problem)
        self._keep_alive = keep_alive
        self._tasks: set[asyncio.Task[None]] = set()
        self._secrets = {default: shown(default)} if default else {}
        for folder in (runtime.config.home, Path.home()):
            if " " in str(folder):
                self._secrets[str(folder)] = "/home"

    def for_caller(self, caller: Caller) -> Self:
        """The same service, as that caller may use it."""
        view = copy.copy(self)
        view.caller = caller
        return view

    def model(self, name: str | None) -> LocalModel:
        store, default = self.runtime.store, self.default
        if default and self._means_default(name, default):
            return store.get(default)
        if not name:
            raise InvalidRequest(
                "model is required, as the server was started without --model.", "model"
            )
        return store.get(name, paths=False)

    def models(self) -> list[LocalModel]:
        models = [model for model in self.runtime.store.models() if shown(model.name) == model.name]
        if self.default and shown(self.default) != self.default:
            models += filter(None, [self.runtime.store.find(self.default)])
        # Clients of servers that hold one model take the first.
        return sorted(models, key=lambda model: model.name != self.default)

    def context_of(self, model: LocalModel) -> int:
        """The most tokens in a request, unless memory sets a lower limit."""
        fixed = self.runtime.config.for_model(model.name, {}).ctx
        return fixed or model.summary().trained_context

    def stored(self, name: str) -> LocalModel:
        """A model to change or remove, even if files of it are missing."""
        if self.default and name == shown(self.default) != self.default:
            raise ModelNotFound(f"{name} runs from a file of the server's, and is not stored.")
        return self.runtime.store.entry(name, paths=False)

    def check_overwrite(self, name: str) -> None:
        with contextlib.suppress(ModelNotFound):
            if self.caller.is_foreign_page and self.runtime.store.entry(name, paths=False):
                require(self.caller, "destroy", "Overwriting a model")

    def find(
        self,
        name: str | None,
        settings: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Spec:
        """`options` are one request's. Neither they nor `settings` may hold a caller's path."""
        model = self.model(name)
        settings, options = self._allowed(settings or {}), self._allowed(options or {})
        overrides = self.configured.get(model.name, {}) | settings
        usual = math.inf if model.name == self.default else self._keep_alive
        if usual is not None and "keep_alive" not in self.runtime.config.in_force(model.name):
            overrides.setdefault("keep_alive", usual)
        spec = self.runtime.models.spec_for(model, overrides, apart=False, options=options)
        return spec if self.caller == spec.caller else replace(spec, caller=self.caller)

    async def answer(self, spec: Spec, request: Request, emit: Emit) -> None:
        """`Runtime.generate`, counted in the metrics."""
        with self.metrics.counting(spec.name, self.caller.id, emit) as counted:
            await self.runtime.generate(spec, request, counted)

    async def replies(self, spec: Spec, request: Request) -> list[Reply]:
        events: list[Event] = []
        await self.answer(spec, request, events.append)
        return collect(events)

    def load_later(self, spec: Spec) -> None:
        """A failure is logged here, and told to the next request."""

        async def load() -> None:
            try:
                await self.runtime.load(spec)
            except CorralError as error:
                log.warning("%s did not load: %s", spec.name, error)

        self._start(load())

    async def copy(
        self, model: LocalModel, name: str, package: Package | None = None
    ) -> LocalModel:
        self.check_overwrite(name)
        return await asyncio.to_thread(creation.create, self.runtime.store, name, model, package)

    async def push(
        self, model: LocalModel, progress: Progress, *, plain_http: bool = False
    ) -> None:
        push = partial(self.runtime.store.push, model, shown(model.name), plain_http=plain_http)
        await run_cancellable(lambda report: push(progress=report), progress)

    async def remove(self, *models: LocalModel) -> None:
        """It goes on if the caller leaves."""
        for model in models:
            self.configured.pop(model.name, None)
        await asyncio.shield(self._start(self.runtime.models.remove(models)))

    def follow_removals(self) -> None:
        """`corral rm` works on the store itself, and leaves the files that a worker holds."""
        self._start(self._follow_removals())

    async def _follow_removals(self) -> None:
        store, leaving = self.runtime.store, dict[str, asyncio.Task[None]]()
        while True:
            await asyncio.sleep(_REMOVALS_SECONDS)
            leaving = {name: task for name, task in leaving.items() if not task.done()}
            for model in (loaded.spec.model for loaded in self.runtime.status().models):
                if model.name not in leaving and store.has_removed(model):
                    leaving[model.name] = self._start(self.runtime.models.let_go([model]))

    def troubles(self) -> list[str]:
        troubles = self.runtime.status().troubles
        return [self.problem(CorralError(text)).message for text in troubles]

    def problem(self, error: Exception) -> Problem:
        return Problem.of(error, self._secrets)

    async def problem_with_hint(self, error: Exception) -> Problem:
        if isinstance(error, UnknownName):
            error = await in_named_thread(
                "names", partial(self.runtime.store.not_here, error.reference)
            )
        return self.problem(error)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _allowed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Apps send these with every request, so they are no reason to refuse one."""
        if self.caller.is_owner or not (lasting := _OWNERS_SETTINGS & settings.keys()):
            return dict(settings)
        names = ", ".join(sorted(lasting))
        notices.notify("field", f"Ignored, since only the owner's key configures a model: {names}.")
        return {name: value for name, value in settings.items() if name not in lasting}

    def _means_default(self, name: str | None, default: str) -> bool:
        if name in _PLACEHOLDERS:
            return not self.runtime.store.find(name, paths=False)
        return not name or name.lower().removesuffix(":latest") == shown(default).lower()
