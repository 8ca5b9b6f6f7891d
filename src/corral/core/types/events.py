"""What comes back from a request. A whole reply is its chunks, collected."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from corral.core.types.messages import ToolResult

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class Token:
    """One token. `bytes` is exact; `text` has U+FFFD where they are only part of a character."""

    id: int
    bytes: builtins.bytes
    logprob: float | None
    special: bool = False
    alternatives: tuple[Token, ...] = ()

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of tool call number `index`. Only its first piece has `id` and `name`."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_tokens` is the part of the prompt that was not read again, and
    `reasoning_tokens` the part of the completion up to the end of the reasoning."""

    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Timings:
    """Where a request's time went. The four parts follow one another."""

    load_seconds: float
    queue_seconds: float
    prompt_seconds: float
    generation_seconds: float

    @property
    def first_token_seconds(self) -> float:
        return self.load_seconds + self.queue_seconds + self.prompt_seconds

    @property
    def total_seconds(self) -> float:
        return self.first_token_seconds + self.generation_seconds


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next piece of reply number `index`. Only its last has the fields from `finish_reason` on.

    `stop` is the stop string that ended the reply, if one did. `parsed` is as in a `Reply`.
    In `stream_act`, each call's `tool_result` is a chunk. Those and the last have `messages`.
    """

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCallDelta | None = None
    tokens: tuple[Token, ...] = ()
    prompt_tokens: tuple[Token, ...] = ()
    index: int = 0
    finish_reason: FinishReason | None = None
    stop: str | None = None
    usage: Usage | None = None
    timings: Timings | None = None
    parsed: Any = None
    tool_result: ToolResult | None = None
    messages: list[dict[str, Any]] = field(default_factory=list, repr=False, hash=False)


@dataclass(frozen=True, slots=True)
class Accepted:
    """The request passed every check. It comes once, before any chunk."""

    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Prefilled:
    """How far the prompt of reply number `index` has been read. `done` includes `cached`."""

    index: int
    total: int
    cached: int
    done: int
    seconds: float


Event: TypeAlias = Accepted | Prefilled | Chunk
Emit: TypeAlias = Callable[[Event], None]
