"""A loaded model, for code that blocks: a thin door onto `AsyncModel`."""

from __future__ import annotations

import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from corral.core.errors import CorralError
from corral.core.types.events import Chunk
from corral.core.types.reply import Ranked, Reply, Scored
from corral.library.async_model import AsyncModel, Feed
from corral.library.background_loop import tools_loop
from corral.library.batches import chat_requests
from corral.library.options import (
    ChatOptions,
    CompleteOptions,
    Conversation,
    chat_request,
    completion_request,
    listed,
)
from corral.library.tools.loop import ActOptions, ToolLoop

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from corral.runtime.models.info import ModelInfo

T = TypeVar("T")


class Model:
    """Comes from `corral.load`. Any thread may use it, and calls are batched together."""

    def __init__(self, model: AsyncModel) -> None:
        self._async = model
        self._loop = model._handle.background_loop
        self._wait = self._loop.block_on

    def __repr__(self) -> str:
        return f"<corral.Model {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._wait(self._async._close(threading.get_ident(), drain=failure is None))

    @property
    def name(self) -> str:
        return self._async.name

    @property
    def info(self) -> ModelInfo:
        """Its abilities, its context and where it runs."""
        return self._async.info

    def chat(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> Reply:
        """The reply to one user message, or to a list of messages."""
        return self._wait(self._async.chat(prompt, **options))

    @overload
    def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        return_exceptions: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]: ...

    @overload
    def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        return_exceptions: bool,
        **options: Unpack[ChatOptions],
    ) -> list[Reply | CorralError]: ...

    def chat_many(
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
        return self._wait(
            self._async.chat_many(
                listed(prompts, "prompts"),
                progress=progress,
                return_exceptions=return_exceptions,
                **options,
            )
        )

    def chat_as_completed(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> Generator[tuple[int, Reply | CorralError], None, None]:
        """Each prompt's index, with its reply or its error, as soon as it is done."""
        requests = chat_requests(listed(prompts, "prompts"), options)
        return self._iterate(partial(self._async._answer_each, requests, options, progress))

    def stream(
        self, prompt: Conversation, **options: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        """`chat`, a chunk at a time. Leaving the loop stops the work."""
        return self._iterate(partial(self._async._feed, chat_request(prompt, options), options))

    def act(self, prompt: Conversation, **options: Unpack[ActOptions]) -> Reply:
        """`chat`, running the model's calls until it answers. They run in the caller's thread."""
        loop = ToolLoop(prompt, options, self.info)
        for _ in self._act(loop, options):
            pass
        return loop.reply

    def stream_act(
        self, prompt: Conversation, **options: Unpack[ActOptions]
    ) -> Generator[Chunk, None, None]:
        """`act`, a chunk at a time. A call runs only once the chunks before it have been read."""
        return self._act(ToolLoop(prompt, options, self.info), options)

    def complete(self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]) -> Reply:
        """The continuation of raw text or token ids, with no chat template."""
        return self._wait(self._async.complete(prompt, **options))

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]
    ) -> Generator[Chunk, None, None]:
        """`complete`, a chunk at a time."""
        request = completion_request(prompt, options)
        return self._iterate(partial(self._async._feed, request, options))

    def score(self, context: str, continuations: Iterable[str]) -> list[Scored]:
        """How likely each continuation is after raw text, which is read once for all of them."""
        return self._wait(self._async.score(context, listed(continuations, "continuations")))

    def embed(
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
        batch = texts if isinstance(texts, str) else listed(texts, "texts")
        return self._wait(
            self._async.embed(
                batch,
                input_type=input_type,
                prefix=prefix,
                dimensions=dimensions,
                truncate=truncate,
                progress=progress,
            )
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """The documents, or the best `top_n` of them, most relevant first."""
        batch = listed(documents, "documents")
        return self._wait(self._async.rerank(query, batch, top_n=top_n, truncate=truncate))

    def count_tokens(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> int:
        """The length of the prompt that `chat` would read: template, tools, images and all."""
        return self._wait(self._async.count_tokens(prompt, **options))

    def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        """Token ids. `add_special` adds what the model puts around a prompt, such as BOS."""
        return self._wait(self._async.tokenize(text, add_special=add_special))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._wait(self._async.detokenize(tokens))

    def close(self) -> None:
        """Refuse new calls, let running ones finish within `drain_timeout`, and unload."""
        self.__exit__(None)

    def _act(self, loop: ToolLoop, options: ChatOptions) -> Generator[Chunk, None, None]:
        with loop.keeping_messages():
            for request in loop.requests():
                with closing(self._iterate(partial(self._async._feed, request, options))) as chunks:
                    for chunk in chunks:
                        yield from loop.read(chunk)
                for call in loop.calls:
                    work = loop.work_for(call, _outcome(partial(loop.approve, call)))
                    try:
                        outcome = _outcome(work)
                    except Exception as error:
                        outcome = error
                    yield loop.record(call, outcome)

    def _iterate(self, feed: Feed[T]) -> Generator[T, None, None]:
        items: queue.SimpleQueue[T | None] = queue.SimpleQueue()
        work = self._loop.submit(feed(items.put, threading.get_ident()))
        work.add_done_callback(lambda _: items.put(None))
        try:
            while (item := items.get()) is not None:
                yield item
            work.result()
        finally:
            work.cancel()


def _outcome(work: Callable[[], object]) -> object:
    result = work()
    return tools_loop().block_on(_awaited(result)) if inspect.isawaitable(result) else result


async def _awaited(result: Awaitable[T]) -> T:
    return await result
