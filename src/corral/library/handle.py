"""One caller's hold on a model, wherever that runs, and the caller's work in flight."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from corral.core.errors import Unavailable
from corral.core.types.events import Emit
from corral.core.types.request import Request
from corral.library.background_loop import BackgroundLoop

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from corral.runtime.models.info import ModelInfo

T = TypeVar("T")


class Handle(ABC):
    """Its coroutines run on the background loop, and all but `close` under `do`."""

    def __init__(self, background_loop: BackgroundLoop, name: str, drain_seconds: float) -> None:
        self.background_loop = background_loop
        self.name = name
        self._drain_seconds = drain_seconds
        self._closed = False
        self._running: dict[asyncio.Task[Any], object] = {}

    async def do(self, work: Callable[[], Awaitable[T]], reader: object = None) -> T:
        """`reader` is the thread or task that reads this work as a stream, if one does."""
        self.require_open()
        task = asyncio.ensure_future(work())
        self._running[task] = reader
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if caller and caller.cancelling():
                raise
            raise Unavailable(f"{self.name} was closed in mid-reply.") from None
        finally:
            del self._running[task]

    def require_open(self) -> None:
        if self._closed:
            raise Unavailable(f"{self.name} is closed. Load it again.")

    async def close(self, closer: object = None, *, drain: bool = False) -> None:
        """Refuse new work, let the rest finish if `drain`, and let go of the model."""
        if self._closed:
            return
        self._closed = True
        try:
            # Whoever closes the model has stopped reading its own streams.
            others = [task for task, reader in self._running.items() if reader != closer]
            if drain and others:
                await asyncio.wait(others, timeout=self._drain_seconds)
        finally:
            for task in self._running:
                task.cancel()
            await self._release()

    @property
    @abstractmethod
    def info(self) -> ModelInfo: ...

    @property
    def slots(self) -> int:
        return self.info.slots

    @abstractmethod
    async def generate(self, request: Request, emit: Emit) -> None: ...

    @abstractmethod
    async def count_tokens(self, request: Request) -> int: ...

    @abstractmethod
    async def embed(self, texts: Sequence[str], **options: Any) -> NDArray[np.float32]: ...

    @abstractmethod
    async def rerank(
        self, query: str, documents: Sequence[str], truncate: bool
    ) -> list[tuple[int, float]]:
        """Each document's place and score, highest first."""

    @abstractmethod
    async def tokenize(self, text: str, add_special: bool) -> list[int]: ...

    @abstractmethod
    async def detokenize(self, tokens: Sequence[int]) -> str: ...

    @abstractmethod
    async def _release(self) -> None: ...
