"""A loaded model, for code that blocks: a thin door onto `AsyncModel`."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Self, Unpack

from corral.core.events import Chunk
from corral.core.reply import Ranked, Reply
from corral.core.request import Request
from corral.library.async_model import AsyncModel
from corral.library.options import (
    ChatOptions,
    CompleteOptions,
    Conversation,
    chat_request,
    completion_request,
    listed,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Model:
    """Comes from `corral.load`. Any thread may use it, and calls are batched together."""

    def __init__(self, model: AsyncModel) -> None:
        self._async = model
        self._portal = model._handle.portal
        self._wait = self._portal.block_on

    def __repr__(self) -> str:
        return f"<corral.Model {self.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._wait(self._async._close(threading.get_ident(), drain=failure is None))

    @property
    def name(self) -> str:
        return self._async.name

    def chat(self, prompt: Conversation, **options: Unpack[ChatOptions]) -> Reply:
        """The reply to one user message, or to a list of messages."""
        return self._wait(self._async.chat(prompt, **options))

    def chat_many(
        self,
        prompts: Iterable[Conversation],
        *,
        progress: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Reply]:
        """A reply to each prompt, in order. They run together, and leave room for other callers."""
        return self._wait(
            self._async.chat_many(listed(prompts, "prompts"), progress=progress, **options)
        )

    def stream(
        self, prompt: Conversation, **options: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        """`chat`, a chunk at a time. Leaving the loop stops the work."""
        return self._stream(chat_request(prompt, options))

    def complete(self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]) -> Reply:
        """The continuation of raw text or token ids, with no chat template."""
        return self._wait(self._async.complete(prompt, **options))

    def stream_complete(
        self, prompt: str | Sequence[int], **options: Unpack[CompleteOptions]
    ) -> Generator[Chunk, None, None]:
        """`complete`, a chunk at a time."""
        return self._stream(completion_request(prompt, options))

    def embed(
        self, texts: str | Iterable[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A unit vector for a text, or a row for each of several."""
        batch = texts if isinstance(texts, str) else listed(texts, "texts")
        return self._wait(self._async.embed(batch, dimensions=dimensions, truncate=truncate))

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> list[Ranked]:
        """The documents, most relevant first."""
        return self._wait(
            self._async.rerank(query, listed(documents, "documents"), truncate=truncate)
        )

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

    def _stream(self, request: Request) -> Generator[Chunk, None, None]:
        chunks: queue.SimpleQueue[Chunk | None] = queue.SimpleQueue()
        work = self._portal.submit(self._async._feed(request, chunks.put, threading.get_ident()))
        work.add_done_callback(lambda _: chunks.put(None))
        try:
            while chunk := chunks.get():
                yield chunk
            work.result()
        finally:
            work.cancel()
