"""A finished reply, collected from its events."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from corral.core.types.events import Chunk, Event, FinishReason, Timings, Token, Usage
from corral.core.types.messages import ToolCall, call_as_dict


@dataclass(frozen=True, slots=True)
class Reply:
    """`parsed` is the value of an answer bound by a schema, and None if the answer was cut."""

    text: str
    finish_reason: FinishReason
    usage: Usage
    timings: Timings = field(repr=False)
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    parsed: Any = None
    stop: str | None = None
    tokens: tuple[Token, ...] = field(default=(), repr=False)
    prompt_tokens: tuple[Token, ...] = field(default=(), repr=False)
    messages: list[dict[str, Any]] = field(default_factory=list, repr=False, hash=False)
    """From `act`: the whole conversation, ending with this reply."""
    _others: tuple[Reply, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return self.text

    @property
    def choices(self) -> tuple[Reply, ...]:
        """All `n` replies to the request, this one first."""
        return (self, *self._others)

    @property
    def message(self) -> dict[str, Any]:
        """This reply as the assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call_as_dict(call) for call in self.tool_calls]
        return message


@dataclass(frozen=True, slots=True)
class Ranked:
    """A document, its place in the list that was given, and the model's raw score for it."""

    index: int
    score: float
    document: str


@dataclass(frozen=True, slots=True)
class Scored:
    """A continuation, and the sum of its tokens' logprobs."""

    text: str
    logprob: float
    is_greedy: bool
    """Whether each of its tokens is the likeliest."""
    tokens: tuple[Token, ...] = field(repr=False)


def collect(events: Iterable[Event]) -> list[Reply]:
    """The replies that a finished request's events spell, by index."""
    by_index: dict[int, list[Chunk]] = {}
    for event in events:
        if isinstance(event, Chunk):
            by_index.setdefault(event.index, []).append(event)
    return [_reply(by_index[index]) for index in sorted(by_index)]


def as_one(replies: Sequence[Reply]) -> Reply:
    """The first reply, with all of them in its `choices`."""
    return replace(replies[0], _others=tuple(replies[1:]))


def total_usage(usages: Sequence[Usage]) -> Usage:
    """The usage of several replies to one prompt, which is counted once."""
    return Usage(
        usages[0].prompt_tokens,
        sum(usage.completion_tokens for usage in usages),
        min(usage.cached_tokens for usage in usages),
        sum(usage.reasoning_tokens for usage in usages),
    )


def _reply(chunks: list[Chunk]) -> Reply:
    last = chunks[-1]
    assert last.finish_reason
    assert last.usage
    assert last.timings
    deltas = [chunk.tool_call for chunk in chunks if chunk.tool_call]
    calls = tuple(
        ToolCall(
            first.id,
            first.name,
            "".join(delta.arguments for delta in deltas if delta.index == first.index),
        )
        for first in deltas
        if first.id and first.name
    )
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        finish_reason=last.finish_reason,
        usage=last.usage,
        timings=last.timings,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=calls,
        stop=last.stop,
        tokens=tuple(token for chunk in chunks for token in chunk.tokens),
        prompt_tokens=tuple(token for chunk in chunks for token in chunk.prompt_tokens),
    )
