"""What the library, the command line and the server all call. It runs on one event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from corral.core import limits
from corral.core.config import Config
from corral.core.errors import InvalidRequest, ModelNotFound
from corral.core.events import Emit, Token
from corral.core.progress import Progress, silent
from corral.core.request import Request
from corral.core.settings import LoadSettings
from corral.core.tasks import run_all, watched
from corral.engine.builds.engines import Engines
from corral.engine.client.overlong import overlong_start
from corral.engine.client.prompts import Prompt
from corral.engine.process.launch import Files
from corral.planner.plan import Plan
from corral.runtime import vectors
from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.gpu_hints import hints_among
from corral.runtime.reply.generate import generate
from corral.runtime.reply.rendering import first_prompt
from corral.runtime.request.checks import check_request, check_size
from corral.runtime.request.intake import Admission, Intake
from corral.runtime.request.prepare import Job, prepare
from corral.runtime.sizing import Sizing
from corral.runtime.spec import Spec
from corral.runtime.workers.loader import Loader
from corral.runtime.workers.pool import Pool
from corral.runtime.workers.status import PoolStatus
from corral.store import making
from corral.store.model import LocalModel
from corral.store.store import Store


class Runtime:
    """With `bounded`, requests beyond `max_queue` are refused, and so are those for a huge
    answer. A program's own just wait."""

    def __init__(self, config: Config, *, bounded: bool = False) -> None:
        self.config = config
        self._bounded = bounded
        self.store = Store(config.home, config.settings)
        self.engines = Engines(config.home, config.settings)
        self.cache = PrefixCache(config.home, config.settings.cache_size)
        self.sizing = Sizing(config, self.store, self.engines)
        self._loader = Loader(config.settings, self.store, self.engines, self.cache)
        self.pool = Pool(self._loader, config.settings.max_models)
        self.intake = Intake(self.pool, config.settings.max_queue if bounded else None)

    async def generate(self, spec: Spec, request: Request, emit: Emit) -> None:
        """Answer `request`, passing each event to `emit`. Cancelling stops the work."""
        check_request(request)
        with self._admit(spec, request.n) as admission:
            job = await self._prepare(spec, request)
            await generate(self.pool, job, admission.counting(emit))

    def status(self) -> PoolStatus:
        return self.pool.status()

    async def files(self, spec: Spec) -> Files:
        """The model's checked files, with no need to load it."""
        return await self.pool.files(spec)

    async def release(self, spec: Spec) -> None:
        """Like `unload`, for one use of the model."""
        await self.pool.unload(lambda other: other.label == spec.label)

    def tune(self, progress: Progress = silent) -> None:
        """Start on native kernels and the GPU's engine, if never tried. Loads wait for both."""

        async def prepare_engines() -> None:
            steps = (self.engines.tune, self.engines.get_gpu_engine)
            await run_all([watched(step, progress) for step in steps])

        self._loader.tuning = self._loader.tuning or asyncio.create_task(prepare_engines())

    async def obtain(self, reference: str, progress: Progress = silent) -> LocalModel:
        """The model, pulled if need be, with the engines made ready meanwhile."""
        model = self.store.find(reference)
        self.tune(progress)
        if model and model.problem:
            found = model
            if not await watched(lambda report: self.store.verify(found, report), progress):
                model = None
        if not model:
            return await self.pull(reference, progress)
        return await watched(partial(making.renew, self.store, model), progress)

    async def pull(
        self, reference: str, progress: Progress = silent, *, force: bool = False, **options: Any
    ) -> LocalModel:
        """`options` are those of `Store.pull`."""
        check = None if force else self.sizing.require_room
        pull = partial(self.store.pull, reference, check=check, **options)
        return await watched(lambda report: pull(progress=report), progress)

    def specify(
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

    async def load(self, spec: Spec) -> Plan:
        with self._admit(spec):
            async with self.pool.lease(spec) as loaded:
                return loaded.worker.plan

    async def unload(self, name: str) -> None:
        """Stop the model's workers, once their requests have finished."""
        await self.pool.unload(lambda spec: spec.name == name)

    async def remove(self, models: Sequence[LocalModel]) -> None:
        """Their names go at once, and their files once their running requests have finished."""
        await asyncio.to_thread(self.store.unlist, models)
        await self.let_go(models)

    async def let_go(self, models: Sequence[LocalModel]) -> None:
        """Of models that are no longer listed."""
        for model in models:
            await self.intake.drain(model.name)
            await self.unload(model.name)
        await asyncio.to_thread(self.store.collect, models)

    async def render(self, spec: Spec, request: Request) -> Prompt:
        """The prompt that the model would read first."""
        check_request(request)
        with self._admit(spec):
            return await first_prompt(self.pool, await self._prepare(spec, request))

    async def embed(
        self, spec: Spec, texts: Sequence[str | Sequence[int]], **options: Any
    ) -> vectors.Vectors:
        """`options` are those of `vectors.embed`."""
        if self._bounded and len(texts) > limits.TEXTS_TO_EMBED:
            raise InvalidRequest(
                f"There are {len(texts):,} inputs; the limit is {limits.TEXTS_TO_EMBED:,}.", "input"
            )
        with self._admit(spec):
            return await vectors.embed(self.pool, spec, texts, **options)

    async def rerank(
        self, spec: Spec, query: str, documents: Sequence[str], **options: Any
    ) -> vectors.Vectors:
        """`options` are those of `vectors.rerank`."""
        with self._admit(spec):
            return await vectors.rerank(self.pool, spec, query, documents, **options)

    async def tokenize(
        self,
        spec: Spec,
        text: str,
        *,
        add_special: bool,
        parse_special: bool = True,
        to_spell: bool = False,
    ) -> list[int]:
        """With `to_spell`, a text that `spell` would refuse is not tokenized to its end."""
        with self._admit(spec):
            check_size(len(text))
            async with self.pool.lease(spec) as loaded:
                tokenize = partial(loaded.worker.tokenizer.encode, parse_special=parse_special)
                is_limited = self._bounded and to_spell
                if is_limited and await overlong_start(tokenize, text, limits.SPELLED_TOKENS):
                    raise _too_many_to_spell()
                return await tokenize(text, add_special=add_special)

    async def spell(self, spec: Spec, tokens: Sequence[int]) -> list[Token]:
        if self._bounded and len(tokens) > limits.SPELLED_TOKENS:
            raise _too_many_to_spell()
        with self._admit(spec):
            async with self.pool.lease(spec) as loaded:
                vocabulary = loaded.worker.vocabulary
                vocabulary.check(tokens, "tokens")
                pieces = dict(zip(tokens, await loaded.worker.spell(tokens), strict=True))
                known = {
                    id: Token(id, p, None, id in vocabulary.special) for id, p in pieces.items()
                }
                return [known[id] for id in tokens]

    async def detokenize(self, spec: Spec, tokens: Sequence[int]) -> str:
        with self._admit(spec):
            check_size(len(tokens))
            async with self.pool.lease(spec) as loaded:
                loaded.worker.vocabulary.check(tokens, "tokens")
                return await loaded.worker.detokenize(tokens)

    async def close(self, drain_seconds: float = 0) -> None:
        """Refuse new work, give what runs `drain_seconds` to finish, then stop the workers."""
        await self.intake.close(drain_seconds)
        await self.pool.close()
        if self._loader.tuning:
            self._loader.tuning.cancel()
            await asyncio.wait([self._loader.tuning])

    def _admit(self, spec: Spec, replies: int = 1) -> AbstractContextManager[Admission]:
        # A program keeps the model that it has open. A server's caller may have just found it.
        if self._bounded and self.store.has_removed(spec.model):
            raise ModelNotFound(f"The model {spec.name} has been removed.")
        return self.intake.admit(spec, replies)

    async def _prepare(self, spec: Spec, request: Request) -> Job:
        return await prepare(spec, await self.pool.files(spec), request, self.config.settings)


def _too_many_to_spell() -> InvalidRequest:
    return InvalidRequest(
        f"The text has over {limits.SPELLED_TOKENS:,} tokens, which is the limit for a list with "
        "their spellings. Send it in parts."
    )
