"""A reply as far as it has been written. Whatever is added here goes to the caller."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterable
from dataclasses import replace

from corral.core.events import Chunk, Emit, FinishReason, Timings, Token, ToolCallDelta, Usage
from corral.core.messages import ToolCall
from corral.runtime.reply.line_limits import LineLimits
from corral.runtime.reply.stops import StopMatcher


def new_call_id() -> str:
    """Nine letters and digits, which is all that Mistral's models know."""
    return secrets.token_hex(5)[:9]


class Output:
    def __init__(self, index: int, stops: Iterable[str], lines: LineLimits, emit: Emit) -> None:
        self._index = index
        self._lines = lines
        self._stops = StopMatcher(stops)
        self._markers = StopMatcher(())
        self._emit = emit
        self._started = time.perf_counter()
        self._first_token: float | None = None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self.calls: list[ToolCall] = []
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self._reasoning_tokens = 0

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

    def mark_first_token(self) -> None:
        self._first_token = self._first_token or time.perf_counter()

    def add_reasoning(self, text: str, step_tokens: int) -> None:
        self._reasoning_tokens = self.generated_tokens + step_tokens
        self._thoughts.append(text)
        self._emit(Chunk(reasoning=text, index=self._index))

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
            self._emit(Chunk(shown, tokens=tokens, index=self._index))
        return not (self._stops.matched or self._lines.reached)

    def add_prompt_tokens(self, tokens: tuple[Token, ...]) -> None:
        self._emit(Chunk(prompt_tokens=tokens, index=self._index))

    def open_call(self, name: str, id: str = "") -> None:
        if held := self._flush():
            self._emit(Chunk(held, index=self._index))
        call = ToolCall(id or new_call_id(), name, "")
        delta = ToolCallDelta(len(self.calls), id=call.id, name=name)
        self.calls.append(call)
        self._emit(Chunk(tool_call=delta, index=self._index))

    def add_arguments(self, text: str) -> None:
        if text:
            call = self.calls[-1]
            self.calls[-1] = replace(call, raw_arguments=call.raw_arguments + text)
            delta = ToolCallDelta(len(self.calls) - 1, text)
            self._emit(Chunk(tool_call=delta, index=self._index))

    def _flush(self) -> str:
        held = "" if self.stop else self._markers.flush()
        return self._stops.feed(held) + self._stops.flush()

    def finish(self, reason: FinishReason, load_seconds: float, queue_seconds: float) -> None:
        now = time.perf_counter()
        first = self._first_token or now
        prompt_seconds = max(first - self._started - load_seconds - queue_seconds, 0)
        self._emit(
            Chunk(
                self._flush(),
                index=self._index,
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
