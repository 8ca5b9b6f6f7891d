"""Completions of raw text."""

from __future__ import annotations

import codecs
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from corral.core.checks import notices
from corral.core.errors import Unsupported
from corral.core.types.events import Chunk, Event, Prefilled, Token, Usage
from corral.core.types.reply import total_usage
from corral.core.types.request import Completion
from corral.core.types.sampling import Integer
from corral.core.util.tasks import run_all
from corral.server.dialects.openai import wire
from corral.server.dialects.options import Options, check_batch, progress_of, read_prompts
from corral.server.http.bodies import Neutral
from corral.server.http.dialect import Call, Stream, Write, sse
from corral.server.service import shown


class CompletionBody(Options):
    IGNORED = Options.IGNORED | wire.BOOKKEEPING
    ONLY: ClassVar[Neutral] = Options.ONLY | {"best_of": (1,)}

    prompt: str | list[Any]
    suffix: str | None = None
    echo: bool = False
    logprobs: Integer | None = None
    stream_options: wire.StreamOptions | None = None


class _Offsets:
    """Where in the text each token starts. The parts of one character share its place."""

    def __init__(self, echo: str) -> None:
        self._echo, self._offset = echo, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def place(self, token: Token) -> int:
        start, text = self._offset, self._decoder.decode(token.bytes)
        if self._echo and not start and not self._echo.startswith(text):
            # The tokenizer put it before the prompt: an opening token, or a space.
            text = "" if token.special else text.removeprefix(" ")
        self._offset += len(text)
        return start


class _Choice:
    """One reply, which gives out its pieces and also adds them up."""

    def __init__(self, index: int, echo: str, logprobs: bool) -> None:
        self._index, self._logprobs = index, logprobs
        self._echo = echo
        self._offsets = _Offsets(echo)
        self._texts: list[str] = []
        self._tokens: list[tuple[Token, int]] = []
        self._reason: str | None = None

    def add(self, chunk: Chunk) -> dict[str, Any]:
        text, self._echo = self._echo + chunk.text, ""
        tokens = [(t, self._offsets.place(t)) for t in (*chunk.prompt_tokens, *chunk.tokens)]
        self._texts.append(text)
        self._tokens += tokens
        self._reason = chunk.finish_reason
        return self._shape(text, tokens)

    def idle(self) -> dict[str, Any]:
        return self._shape("", ())

    def whole(self) -> dict[str, Any]:
        return self._shape("".join(self._texts), self._tokens)

    def _shape(self, text: str, tokens: Sequence[tuple[Token, int]]) -> dict[str, Any]:
        logprobs = _logprobs_from(tokens) if self._logprobs else None
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": self._reason,
        }


@wire.dialect.route("POST", "/v1/completions", right="use")
async def completions(call: Call, body: CompletionBody) -> dict[str, Any] | Stream:
    """Continue one or more texts."""
    service, spec, prompts = call.service, body.spec(call.service), read_prompts(body.prompt)
    check_batch(len(prompts), body.n)
    if body.echo and body.suffix:
        clash = Unsupported("echo cannot go with suffix.", "echo")
        notices.tolerate(clash, "field", f"{clash} It was ignored.")
        body.echo = False
    scored = body.logprobs if body.echo else None
    requests = [
        body.request(spec, Completion(prompt, body.suffix or None), None, body.logprobs, scored)
        for prompt in prompts
    ]
    head = {
        "id": wire.new_id("cmpl-"),
        "object": "text_completion",
        "created": int(time.time()),
        "model": body.model or shown(spec.name),
    }
    choices: dict[int, _Choice] = {}

    async def answer(at: int, show: Callable[[dict[str, Any]], object]) -> Usage:
        prompt, usages = prompts[at] if body.echo else "", []
        echo = (
            prompt
            if isinstance(prompt, str)
            else await service.runtime.tokens.detokenize(spec, prompt)
        )
        for index in range(at * body.n, (at + 1) * body.n):
            choices[index] = _Choice(index, echo, body.logprobs is not None)

        def emit(event: Event) -> None:
            if isinstance(event, Chunk):
                show({"choices": [choices[at * body.n + event.index].add(event)]})
                if event.usage:
                    usages.append(event.usage)
            elif isinstance(event, Prefilled):
                show({"choices": [choices[at * body.n + event.index].idle()], **progress_of(event)})

        await service.answer(spec, requests[at], emit)
        return total_usage(usages)

    async def answer_all(show: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        if scored is not None and body.max_tokens in (0, 1):
            # One is read at a time in any case. In order, they get the same scores each time.
            return wire.usage_of([await answer(at, show) for at in range(len(prompts))])
        return wire.usage_of(await run_all([answer(at, show) for at in range(len(prompts))]))

    async def work(write: Write) -> None:
        usage = await answer_all(lambda piece: write(sse(head | piece)))
        if body.stream_options and body.stream_options.include_usage:
            write(sse({**head, "choices": [], "usage": usage}))
        write(wire.DONE)

    if body.stream:
        return Stream(work, wire.error_event)
    usage = await answer_all(lambda _: None)
    return {**head, "choices": [choices[at].whole() for at in sorted(choices)], "usage": usage}


def _logprobs_from(placed: Sequence[tuple[Token, int]]) -> dict[str, Any]:
    tokens = [token for token, _ in placed]
    return {
        "tokens": list(map(_spelled, tokens)),
        "token_logprobs": [wire.logprob_of(token) for token in tokens],
        # The chosen token is listed too. Of two that are spelled alike, the likelier stays.
        "top_logprobs": [
            None
            if token.logprob is None
            else {_spelled(t): wire.logprob_of(t) for t in (token, *reversed(token.alternatives))}
            for token in tokens
        ],
        "text_offset": [offset for _, offset in placed],
    }


def _spelled(token: Token) -> str:
    """As OpenAI does, where it holds a part of a character."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
