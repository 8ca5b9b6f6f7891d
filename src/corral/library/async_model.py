"""A loaded model, for code that awaits."""

from __future__ import annotations

import asyncio
import inspect
import os
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, Unpack, overload

from corral.core.errors import CorralError, InvalidRequest
from corral.core.types.events import Chunk, Event
from corral.core.types.reply import Ranked, Reply, Scored, as_one, collect
from corral.core.types.request import JsonSchema, Request
from corral.core.util.streams import batches
from corral.library.bars import Bars
from corral.library.batches import Outcome, answer_each, chat_requests, embed_all, raise_first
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
from corral.library.scores import score_all
from corral.library.tools.loop import ActOptions, ToolLoop

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from corral.runtime.models.info import ModelInfo

T = TypeVar("T")
Options: TypeAlias = ChatOptions | CompleteOptions
# Work that passes its items to its first argument. The second is the thread or task that reads.
Feed: TypeAlias = Callable[[Callable[[T], object], object], Coroutine[Any, Any, None]]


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
        return self._handle.name

    @property
    def info(self) -> ModelInfo:
        """Its abilities, its context and where it runs."""
        return self._handle.info

    async def chat(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> Reply:
        """The reply to one user message, or to a list of messages."""
        return await self._reply(chat_request(prompt, options), options)

    @overload
    async def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]: ...

    @overload
    async def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        return_exceptions: bool,
        **options: Unpack[ChatOptions],
    ) -> list[Reply | CorralError]: ...

    async def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[Any]:
        """A reply to each prompt, in order. They run together, and leave room for other callers.

        One that fails stops no other. Its error is raised at the end, with every outcome in its
        `replies`; or with `return_exceptions`, it stands in the list.
        """
        requests = chat_requests(listed(prompts, "prompts"), options)
        found: list[tuple[int, Outcome]] = []
        await self._answer_each(requests, options, progress, found.append)
        outcomes = [outcome for _, outcome in sorted(found, key=lambda pair: pair[0])]
        if not return_exceptions:
            raise_first(outcomes)
        return outcomes

    def chat_as_completed(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[tuple[int, Reply | CorralError], None]:
        """Each prompt's index, with its reply or its error, as soon as it is done."""
        requests = chat_requests(listed(prompts, "prompts"), options)
        return _iterate(partial(self._answer_each, requests, options, progress))

    def stream(
        self, prompt: Conversation, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`chat`, a chunk at a time. Leaving the loop stops the work."""
        return _iterate(partial(self._feed, chat_request(prompt, options), options))

    async def act(self, prompt: Conversation, **options: Unpack[ActOptions]) -> Reply:
        """`chat`, running the model's calls until it answers. Plain functions run in a thread."""
        loop = ToolLoop(prompt, options, self.info)
        async for _ in self._act(loop, options):
            pass
        return loop.reply

    def stream_act(
        self, prompt: Conversation, **options: Unpack[ActOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`act`, a chunk at a time. A call runs only once the chunks before it have been read."""
        return self._act(ToolLoop(prompt, options, self.info), options)

    async def complete(
        self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]
    ) -> Reply:
        """The continuation of raw text or token ids, with no chat template."""
        return await self._reply(completion_request(prompt, options), options)

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`complete`, a chunk at a time."""
        return _iterate(partial(self._feed, completion_request(prompt, options), options))

    async def score(self, context: str, continuations: Iterable[str]) -> list[Scored]:
        """How likely each continuation is after raw text, which is read once for all of them."""
        texts = strings(continuations, "continuations")
        return await self._do(partial(score_all, self._handle, string(context, "context"), texts))

    async def embed(
        self,
        texts: str | Iterable[str],
        *,
        input_type: str | None = None,
        prefix: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        progress: bool = True,
    ) -> NDArray[np.float32]:
        """A unit vector for a text, or a row for each of several.

        `input_type`, such as "query" or "document", puts the model's own prefix before each.
        """
        given = [texts] if isinstance(texts, str) else strings(texts, "texts")
        embed = partial(
            self._handle.embed,
            input_type=None if input_type is None else string(input_type, "input_type"),
            prefix=None if prefix is None else string(prefix, "prefix"),
            dimensions=dimensions,
            truncate=bool(truncate),
        )
        with Bars(enabled=progress) as bars:
            rows = await self._do(partial(embed_all, given, embed, bars))
        return rows.reshape(-1) if isinstance(texts, str) else rows

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """The documents, or the best `top_n` of them, most relevant first."""
        string(query, "query")
        batch = strings(documents, "documents")
        is_count = isinstance(top_n, Integral) and not isinstance(top_n, bool) and top_n > 0
        if top_n is not None and not is_count:
            raise InvalidRequest("top_n should be a whole number, 1 or more.", "top_n")
        ranking = await self._do(partial(self._handle.rerank, query, batch, truncate))
        return [Ranked(at, score, batch[at]) for at, score in ranking[:top_n]]

    async def count_tokens(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> int:
        """The length of the prompt that `chat` would read: template, tools, images and all."""
        return await self._do(partial(self._handle.count_tokens, chat_request(prompt, options)))

    async def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        """Token ids. `add_special` adds what the model puts around a prompt, such as BOS."""
        return await self._do(partial(self._handle.tokenize, string(text, "text"), add_special))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._do(partial(self._handle.detokenize, listed(tokens, "tokens")))

    async def close(self) -> None:
        """Refuse new calls, let running ones finish within `drain_timeout`, and unload."""
        await self._close(asyncio.current_task(), drain=True)

    async def _close(self, closer: object, *, drain: bool) -> None:
        await self._handle.background_loop.run(self._handle.close(closer, drain=drain))

    async def _do(self, work: Callable[[], Awaitable[T]], reader: object = None) -> T:
        return await self._handle.background_loop.run(self._handle.do(work, reader))

    async def _reply(self, request: Request, options: Options, reader: object = None) -> Reply:
        events: list[Event] = []
        await self._do(partial(self._handle.generate, request, events.append), reader)
        return as_one([with_parsed(reply, options) for reply in collect(events)])

    async def _act(self, loop: ToolLoop, options: ChatOptions) -> AsyncGenerator[Chunk, None]:
        with loop.keeping_messages():
            for request in loop.requests():
                async with aclosing(_iterate(partial(self._feed, request, options))) as chunks:
                    async for chunk in chunks:
                        for shown in loop.read(chunk):
                            yield shown
                for call in loop.calls:
                    work = loop.work_for(call, await _outcome(partial(loop.approve, call)))
                    try:
                        outcome = await _outcome(work)
                    except Exception as error:
                        outcome = error
                    yield loop.record(call, outcome)

    async def _answer_each(
        self,
        requests: Sequence[Request | CorralError],
        options: ChatOptions,
        progress: bool,
        put: Callable[[tuple[int, Outcome]], object],
        reader: object = None,
    ) -> None:
        self._handle.require_open()
        answer = partial(self._reply, options=options, reader=reader)
        with Bars(enabled=progress) as bars:
            await answer_each(requests, answer, self._handle.slots, put, bars)

    async def _feed(
        self, request: Request, options: Options, put: Callable[[Chunk], object], reader: object
    ) -> None:
        """Where the answer has a value, each reply's last chunk waits until that is parsed."""
        kept: list[Chunk] = []
        has_value = isinstance(request.constraint, JsonSchema)

        def emit(event: Event) -> None:
            if isinstance(event, Chunk):
                if has_value:
                    kept.append(event)
                if not (has_value and event.finish_reason):
                    put(event)

        await self._do(partial(self._handle.generate, request, emit), reader)
        ends = sorted((chunk for chunk in kept if chunk.finish_reason), key=lambda end: end.index)
        for end, reply in zip(ends, collect(kept), strict=True):
            put(replace(end, parsed=with_parsed(reply, options).parsed))


async def _iterate(feed: Feed[T]) -> AsyncGenerator[T, None]:
    loop, reader = asyncio.get_running_loop(), asyncio.current_task()

    async def work(emit: Callable[[T], None]) -> None:
        await feed(lambda item: loop.call_soon_threadsafe(emit, item), reader)
        # What was put last is still on its way.
        await asyncio.sleep(0)

    async with aclosing(batches(work)) as stream:
        async for batch in stream:
            for item in batch:
                yield item


async def _outcome(work: Callable[[], object]) -> object:
    """An async function only makes its coroutine in the thread, and then runs on this loop."""
    result = await asyncio.to_thread(work)
    return await result if inspect.isawaitable(result) else result


def _let_go(handle: Handle, pid: int) -> None:
    if os.getpid() == pid:
        handle.background_loop.submit(handle.close())
