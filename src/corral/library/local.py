"""A hold on a model that this process has loaded, and shares among its callers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from corral.core.types.events import Emit
from corral.core.types.request import Request
from corral.core.util.progress import Progress
from corral.library.background_loop import BackgroundLoop
from corral.library.handle import Handle
from corral.runtime.models.info import ModelInfo, info_of
from corral.runtime.models.spec import Spec
from corral.runtime.runtime import Runtime

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_holders: Counter[tuple[Runtime, str]] = Counter()


class LocalHandle(Handle):
    # A file that is not in the store has its facts worked out, which few callers need wait for.
    _info: Callable[[], ModelInfo]

    def __init__(self, background_loop: BackgroundLoop, runtime: Runtime, spec: Spec) -> None:
        super().__init__(background_loop, spec.name, runtime.config.settings.drain_timeout)
        self.runtime = runtime
        self.spec = spec
        self._hold = spec.hold()
        _holders[runtime, spec.label] += 1

    @classmethod
    async def open(
        cls,
        background_loop: BackgroundLoop,
        reference: str,
        settings: Mapping[str, Any],
        progress: Progress,
    ) -> LocalHandle:
        runtime = background_loop.runtime()
        settings = {"keep_alive": math.inf, **settings}
        # A mistyped setting should not cost a download.
        if draft := runtime.config.for_model(reference, settings).draft:
            await runtime.models.obtain(draft, progress)
        spec = runtime.models.spec_for(await runtime.models.obtain(reference, progress), settings)
        handle = cls(background_loop, runtime, spec)
        try:
            plan, worker = await runtime.load(spec), runtime.status().of(spec)
            handle._info = cache(partial(info_of, spec, await runtime.files(spec), plan, worker))
        except BaseException:
            await handle.close()
            raise
        return handle

    @property
    def info(self) -> ModelInfo:
        return self._info()

    @property
    def slots(self) -> int:
        worker = self.runtime.status().of(self.spec)
        return worker.slots if worker else super().slots

    async def generate(self, request: Request, emit: Emit) -> None:
        await self.runtime.generate(self.spec, request, emit)

    async def count_tokens(self, request: Request) -> int:
        return len((await self.runtime.tokens.render(self.spec, request)).tokens)

    async def embed(self, texts: Sequence[str], **options: Any) -> NDArray[np.float32]:
        return (await self.runtime.vectors.embed(self.spec, texts, **options)).rows

    async def rerank(
        self, query: str, documents: Sequence[str], truncate: bool
    ) -> list[tuple[int, float]]:
        return (
            await self.runtime.vectors.rerank(self.spec, query, documents, truncate=truncate)
        ).ranking()

    async def tokenize(self, text: str, add_special: bool) -> list[int]:
        return await self.runtime.tokens.tokenize(self.spec, text, add_special=add_special)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self.runtime.tokens.detokenize(self.spec, tokens)

    async def _release(self) -> None:
        self._hold.close()
        _holders[self.runtime, self.spec.label] -= 1
        if not _holders[self.runtime, self.spec.label]:
            await self.runtime.release(self.spec)
