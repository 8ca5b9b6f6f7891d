"""Finds, pulls and removes models, and gives each the settings that it runs under."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from corral.core.configuration.config import Config
from corral.core.configuration.settings import LoadSettings
from corral.core.util.progress import Progress, silent
from corral.core.util.tasks import run_cancellable
from corral.runtime.models.gpu_hints import hints_among
from corral.runtime.models.sizing import Sizing
from corral.runtime.models.spec import Spec
from corral.runtime.request.admission import AdmissionControl
from corral.runtime.workers.loader import Loader
from corral.runtime.workers.pool import Pool
from corral.store.local import creation
from corral.store.model import LocalModel
from corral.store.store import Store


@dataclass(frozen=True)
class Models:
    config: Config
    store: Store
    sizing: Sizing
    loader: Loader
    pool: Pool
    admissions: AdmissionControl

    async def obtain(self, reference: str, progress: Progress = silent) -> LocalModel:
        """The model, pulled if need be, with the engines made ready meanwhile."""
        model = self.store.find(reference)
        self.loader.prepare_engines(progress)
        if model and model.problem:
            found = model
            if not await run_cancellable(lambda report: self.store.verify(found, report), progress):
                model = None
        if not model:
            return await self.pull(reference, progress)
        return await run_cancellable(partial(creation.renew, self.store, model), progress)

    async def pull(
        self, reference: str, progress: Progress = silent, *, force: bool = False, **options: Any
    ) -> LocalModel:
        """`options` are those of `Store.pull`."""
        check = None if force else self.sizing.require_room
        pull = partial(self.store.pull, reference, check=check, **options)
        return await run_cancellable(lambda report: pull(progress=report), progress)

    def spec_for(
        self,
        model: LocalModel,
        overrides: Mapping[str, Any] | None = None,
        *,
        apart: bool = True,
        options: Mapping[str, Any] | None = None,
    ) -> Spec:
        """Overrides that shape a worker get one `apart`, or else replace the model's usual one.

        `options` come with one request, so those that would shape a worker are only preferences.
        """
        options = options or {}
        shaping = LoadSettings.model_fields.keys() & options
        overrides = {**(overrides or {}), **{k: v for k, v in options.items() if k not in shaping}}
        packaged = model.package.settings
        settings = self.config.for_model(model.name, overrides, packaged)
        load, asked = settings.load, {name: options[name] for name in shaping}
        typed = self.config.for_model(model.name, asked) if asked else load
        changed = (name for name in sorted(asked) if getattr(typed, name) != getattr(load, name))
        preferences = {name: getattr(typed, name) for name in changed}
        own = (self.config.in_force(model.name), [k for k, v in overrides.items() if v is not None])
        spec = Spec(
            model.name,
            model,
            settings,
            load,
            self.store.get(load.draft) if load.draft else None,
            model.package.context,
            preferences,
            hints_among(packaged, *own) | hints_among(preferences),
        )
        return replace(spec, label=f"{model.name} {spec.key}") if apart else spec

    async def remove(self, models: Sequence[LocalModel]) -> None:
        """Their names go at once, and their files once their running requests have finished."""
        await asyncio.to_thread(self.store.unlist, models)
        await self.let_go(models)

    async def let_go(self, models: Sequence[LocalModel]) -> None:
        """Of models that are no longer listed."""
        names = {model.name for model in models}
        for name in names:
            await self.admissions.drain(name)
        await self.pool.unload(lambda spec: spec.name in names)
        await asyncio.to_thread(self.store.collect, models)
