"""The runtime as a remote caller may use it: by stored names, and with no sight of a path."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from corral.core.errors import CorralError, InvalidRequest, ModelNotFound
from corral.core.events import Emit, Event
from corral.core.progress import Progress
from corral.core.reply import Reply, collect
from corral.core.request import Request
from corral.core.tasks import watched
from corral.runtime.runtime import Runtime
from corral.runtime.spec import Spec
from corral.server.archive import Archive
from corral.server.console.pulls import Pulls
from corral.server.http.problems import Problem
from corral.server.metrics import Metrics
from corral.server.notices import NoticeLog
from corral.store import making
from corral.store.model import LocalModel
from corral.store.package import Package

log = logging.getLogger("corral.server")

# What TGI's clients write where a model's name would be.
_PLACEHOLDERS = ("tgi", "dummy")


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
        self.metrics = Metrics(runtime, shown)
        self.notices = NoticeLog(self.metrics.notices)
        self.archive: Archive | None = Archive()
        self.configured: dict[str, dict[str, Any]] = {}
        """Settings that callers gave to models, by name. They last until the server stops."""
        self.pulls = Pulls(runtime, self.problem)
        self._keep_alive = keep_alive
        self._loading: set[asyncio.Task[None]] = set()
        self._secrets = {default: shown(default)} if default else {}
        for folder in (runtime.config.home, Path.home()):
            if " " in str(folder):
                self._secrets[str(folder)] = "/home"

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

    def find(
        self,
        name: str | None,
        settings: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Spec:
        """`options` are one request's. Neither they nor `settings` may hold a caller's path."""
        model = self.model(name)
        overrides = self.configured.get(model.name, {}) | dict(settings or {})
        usual = math.inf if model.name == self.default else self._keep_alive
        if usual is not None and "keep_alive" not in self.runtime.config.in_force(model.name):
            overrides.setdefault("keep_alive", usual)
        return self.runtime.specify(model, overrides, apart=False, options=options)

    async def generate(self, spec: Spec, request: Request, emit: Emit) -> None:
        """As the runtime's, but counted."""
        with self.metrics.counting(spec.name, emit) as counted:
            await self.runtime.generate(spec, request, counted)

    async def replies(self, spec: Spec, request: Request) -> list[Reply]:
        events: list[Event] = []
        await self.generate(spec, request, events.append)
        return collect(events)

    def load_later(self, spec: Spec) -> None:
        """A failure is logged here, and told to the next request."""

        async def load() -> None:
            try:
                await self.runtime.load(spec)
            except CorralError as error:
                log.warning("%s did not load: %s", spec.name, error)

        self._loading.add(task := asyncio.create_task(load()))
        task.add_done_callback(self._loading.discard)

    async def copy(
        self, model: LocalModel, name: str, package: Package | None = None
    ) -> LocalModel:
        return await asyncio.to_thread(making.create, self.runtime.store, name, model, package)

    async def push(
        self, model: LocalModel, progress: Progress, *, plain_http: bool = False
    ) -> None:
        push = partial(self.runtime.store.push, model, shown(model.name), plain_http=plain_http)
        await watched(lambda report: push(progress=report), progress)

    async def remove(self, model: LocalModel) -> None:
        """Its running requests finish first, so that its files can go too."""
        await self.runtime.unload(model.name)
        await asyncio.to_thread(self.runtime.store.remove, model)
        self.configured.pop(model.name, None)

    def troubles(self) -> list[str]:
        troubles = self.runtime.status().troubles
        return [self.problem(CorralError(text)).message for text in troubles]

    def problem(self, error: Exception) -> Problem:
        return Problem.of(error, self._secrets)

    def _means_default(self, name: str | None, default: str) -> bool:
        if name in _PLACEHOLDERS:
            return not self.runtime.store.find(name, paths=False)
        return not name or name.lower().removesuffix(":latest") == shown(default).lower()
