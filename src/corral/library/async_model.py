"""A loaded model, for code that awaits."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from corral.core.events import Chunk, Event
from corral.core.progress import Step
from corral.core.reply import Ranked, Reply, as_one, collect
from corral.core.request import Request
from corral.core.tasks import run_all
from corral.library.bars import Bars
from corral.library.handle import Handle
from corral.library.options import (
    ChatOptions,
    CompleteOptions,
    Conversation,
    chat_request,
    completion_request,
    listed,
    string,
    strings,
    with_parsed,
)
from corral.runtime.runtime import Runtime
from corral.runtime.spec import Spec
from corral.runtime.streams import batches

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


class AsyncModel:
    """Comes from `corral.aload`. Any task on any loop may use it; calls are batched together."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        weakref.finalize(self, _let_go, handle, os.getpid()).atexit = False

    def __repr__(self) -> str:
        return f"<corral.AsyncModel {self.name}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        await self._close(asyncio.current_task(), drain=failure is None)

    @property
    def name(self) -> str:
        return self._handle.spec.name

    async def chat(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> Reply:
        """The reply to one user message, or to a list of messages."""
        return await self._reply(chat_request(prompt, options), options)

    async def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]:
        """A reply to each prompt, in order. They run together, and leave room for other callers."""
        requests = [chat_request(prompt, options) for prompt in listed(prompts, "prompts")]
        pending = iter(enumerate(requests))
        replies: dict[int, Reply] = {}

        async def lane() -> None:
            for at, request in pending:
                replies[at] = await self._reply(request, options)
                bars(
                    Step(f"Answering {len(requests)} prompts", len(replies), len(requests), "items")
                )

        with Bars(enabled=progress) as bars:
            await run_all([lane() for _ in range(self._handle.slots)])
        return [replies[at] for at in range(len(requests))]

    def stream(
        self, prompt: Conversation, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`chat`, a chunk at a time. Leaving the loop stops the work."""
        return self._stream(chat_request(prompt, options))

    async def complete(
        self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]
    ) -> Reply:
        """The continuation of raw text or token ids, with no chat template."""
        return await self._reply(completion_request(prompt, options), options)

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`complete`, a chunk at a time."""
        return self._stream(completion_request(prompt, options))

    async def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A unit vector for a text, or a row for each of several."""
        batch = [texts] if isinstance(texts, str) else strings(texts, "texts")
        found = await self._do(
            lambda runtime, spec: runtime.embed(
                spec, batch, dimensions=dimensions, truncate=truncate
            )
        )
        return found.rows.reshape(-1) if isinstance(texts, str) else found.rows

    async def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> list[Ranked]:
        """The documents, most relevant first."""
        string(query, "query")
        batch = strings(documents, "documents")
        found = await self._do(lambda rt, spec: rt.rerank(spec, query, batch, truncate=truncate))
        return [Ranked(at, score, batch[at]) for at, score in found.ranking()]

    async def count_tokens(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> int:
        """The length of the prompt that `chat` would read: template, tools, images and all."""
        request = chat_request(prompt, options)
        return len((await self._do(lambda runtime, spec: runtime.render(spec, request))).tokens)

    async def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        """Token ids. `add_special` adds what the model puts around a prompt, such as BOS."""
        string(text, "text")
        return await self._do(lambda rt, spec: rt.tokenize(spec, text, add_special=add_special))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._do(
            lambda runtime, spec: runtime.detokenize(spec, listed(tokens, "tokens"))
        )

    async def close(self) -> None:
        """Refuse new calls, let running ones finish within `drain_timeout`, and unload."""
        await self._close(asyncio.current_task(), drain=True)

    async def _close(self, closer: object, *, drain: bool) -> None:
        await self._handle.portal.run(self._handle.close(closer, drain=drain))

    async def _do(self, work: Callable[[Runtime, Spec], Awaitable[T]], reader: object = None) -> T:
        return await self._handle.portal.run(self._handle.do(work, reader))

    async def _reply(self, request: Request, options: ChatOptions | CompleteOptions) -> Reply:
        events: list[Event] = []
        await self._do(lambda runtime, spec: runtime.generate(spec, request, events.append))
        return as_one([with_parsed(reply, options) for reply in collect(events)])

    async def _feed(self, request: Request, put: Callable[[Chunk], object], reader: object) -> None:
        def emit(event: Event) -> None:
            if isinstance(event, Chunk):
                put(event)

        await self._do(lambda runtime, spec: runtime.generate(spec, request, emit), reader)

    async def _stream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        loop, reader = asyncio.get_running_loop(), asyncio.current_task()

        async def work(emit: Callable[[Chunk], None]) -> None:
            await self._feed(request, lambda chunk: loop.call_soon_threadsafe(emit, chunk), reader)

        async with aclosing(batches(work)) as stream:
            async for batch in stream:
                for chunk in batch:
                    yield chunk


def _let_go(handle: Handle, pid: int) -> None:
    if os.getpid() == pid:
        handle.portal.submit(handle.close())
