"""A reply as far as it has been written. Whatever is added here goes to the caller."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property

from corral.core.errors import InvalidReply
from corral.core.types.events import (
    Accepted,
    Chunk,
    Emit,
    FinishReason,
    Prefilled,
    Timings,
    Token,
    ToolCallDelta,
    Usage,
)
from corral.core.types.messages import ToolCall
from corral.core.types.request import Chat
from corral.engine.client.generation import Generation
from corral.engine.client.prompts import Prompt
from corral.runtime.reply.line_limits import LineLimits
from corral.runtime.reply.stops import StopMatcher
from corral.runtime.request.prepare import Job

_SCORED_CHUNK = 32


class Output:
    def __init__(self, job: Job, index: int, emit: Emit) -> None:
        prompt = job.request.prompt
        self.index, self._job = index, job
        self._lines = (
            LineLimits()
            if isinstance(prompt, Chat)
            else LineLimits(prompt.min_indent, prompt.max_seconds)
        )
        self._stops = StopMatcher(job.request.sampling.stop or ())
        self._markers = StopMatcher(())
        self._emit = emit
        self._started = time.perf_counter()
        self._first_token: float | None = None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self.calls: list[ToolCall] = []
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self._reasoning_tokens = 0
        self.read_tokens = 0
        """Those of the prompt that no cache had."""
        self.queue_seconds = 0.0
        self.had_slot = self.has_begun = False

    @property
    def tokens_left(self) -> int:
        return (self._job.request.sampling.max_tokens or 2**31) - self.generated_tokens

    @property
    def text(self) -> str:
        """All that the model wrote, including what a stop string holds back."""
        return "".join(self._texts)

    @property
    def reasoning(self) -> str:
        return "".join(self._thoughts)

    @property
    def stop(self) -> str | None:
        return self._stops.matched

    @property
    def is_cut(self) -> bool:
        """Whether a limit on its lines ended it."""
        return self._lines.reached and not self.stop

    def accept(self, prompt: Prompt) -> None:
        if not self.has_begun:
            self.prompt_tokens = len(prompt.tokens)
            self._emit(Accepted(self.prompt_tokens))

    def progress_reporter(self) -> Callable[[Generation], None] | None:
        """The engine counts each part of a prefill by itself, and the caller wants the whole."""
        if self.has_begun or not self._job.request.progress:
            return None
        started = time.perf_counter()
        last: Prefilled | None = None

        def report(part: Generation) -> None:
            nonlocal last
            if not last or part.read_tokens > last.done:
                cached = last.cached if last else part.cached_tokens
                seconds = time.perf_counter() - started
                last = Prefilled(self.index, self.prompt_tokens, cached, part.read_tokens, seconds)
                self._emit(last)

        return report

    def count(self, state: Generation) -> None:
        """After each call to the engine that could write."""
        self.read_tokens += state.read_tokens - state.cached_tokens
        self.generated_tokens += state.generated_tokens
        if not self.has_begun:
            self.has_begun = True
            self.cached_tokens = max(self.prompt_tokens - self.read_tokens, 0)

    def mark_first_token(self) -> None:
        self._first_token = self._first_token or time.perf_counter()

    def add_reasoning(self, text: str, step_tokens: int) -> None:
        self._reasoning_tokens = self.generated_tokens + step_tokens
        self._thoughts.append(text)
        self._emit(Chunk(reasoning=text, index=self.index))

    def hide(self, markers: Iterable[str]) -> None:
        """From here on, they are left out of the text."""
        self._markers = StopMatcher(markers)

    def add_text(self, text: str, tokens: tuple[Token, ...] = ()) -> bool:
        """False once a stop string has matched, or a limit on lines is reached."""
        shown = ""
        if text := self._lines.feed(text):
            self._texts.append(text)
            shown = self._stops.feed(self._markers.erase(text))
        if shown or tokens:
            self._emit(Chunk(shown, tokens=tokens, index=self.index))
        return not (self._stops.matched or self._lines.reached)

    def add_prompt_tokens(self, tokens: list[Token]) -> None:
        for at in range(0, len(tokens), _SCORED_CHUNK):
            self._emit(
                Chunk(prompt_tokens=tuple(tokens[at : at + _SCORED_CHUNK]), index=self.index)
            )

    @cached_property
    def _call_ids(self) -> random.Random:
        """Some models read a call's id before they write its arguments, so a reply that repeats
        needs the same ids. Those of the conversation's other turns must still differ."""
        request = self._job.request
        chat, seed = request.prompt, request.sampling.seed
        if isinstance(chat, Chat) and (seed is not None or request.repeatable):
            turns = [(turn.text, turn.tool_call_id) for turn in chat.messages]
            return random.Random(repr((seed, self.index, turns)))
        return random.Random()

    def new_call_id(self) -> str:
        """Nine letters and digits, which is all that Mistral's models know."""
        return f"{self._call_ids.getrandbits(36):09x}"

    def open_call(self, name: str, id: str = "") -> None:
        if held := self._flush():
            self._emit(Chunk(held, index=self.index))
        call = ToolCall(id or self.new_call_id(), name, "")
        delta = ToolCallDelta(len(self.calls), id=call.id, name=name)
        self.calls.append(call)
        self._emit(Chunk(tool_call=delta, index=self.index))

    def add_arguments(self, text: str) -> None:
        if text:
            call = self.calls[-1]
            self.calls[-1] = replace(call, raw_arguments=call.raw_arguments + text)
            delta = ToolCallDelta(len(self.calls) - 1, text)
            self._emit(Chunk(tool_call=delta, index=self.index))

    def _flush(self) -> str:
        held = "" if self.stop else self._markers.flush()
        return self._stops.feed(held) + self._stops.flush()

    async def finish(self, reason: FinishReason, load_seconds: float) -> None:
        # The engine's grammars can fail open, so the outcome is checked too.
        if (binding := self._job.binding) and reason == "stop":
            text = self.text.partition(self.stop)[0] if self.stop else self.text
            if fault := await asyncio.to_thread(binding.check, text):
                cause = f"The stop string {self.stop!r} cut" if self.stop else "The engine broke"
                raise InvalidReply(f"{cause} the constrained reply: {fault}", text)
        queue_seconds = self.queue_seconds
        now = time.perf_counter()
        first = self._first_token or now
        prompt_seconds = max(first - self._started - load_seconds - queue_seconds, 0)
        self._emit(
            Chunk(
                self._flush(),
                index=self.index,
                finish_reason=reason,
                stop=self.stop,
                usage=Usage(
                    self.prompt_tokens,
                    self.generated_tokens,
                    self.cached_tokens,
                    self._reasoning_tokens,
                ),
                timings=Timings(load_seconds, queue_seconds, prompt_seconds, now - first),
            )
        )
