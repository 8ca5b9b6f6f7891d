"""A reply, printed as it streams or as JSON."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any, TextIO

from corral.cli.output import harmless
from corral.core.types.events import Chunk, Token
from corral.core.types.messages import call_as_dict
from corral.core.types.reply import Reply, collect


def in_turn(chunks: Iterable[Chunk], count: int) -> Iterator[Iterator[Chunk]]:
    """The chunks of each of `count` replies that are written at once."""
    for index, copy in enumerate(itertools.tee(chunks, count)):
        yield (chunk for chunk in copy if chunk.index == index)


def without_reasoning(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    return (replace(chunk, reasoning="") for chunk in chunks)


def print_stream(chunks: Iterable[Chunk]) -> Reply:
    """The answer goes to standard output, and the reasoning to standard error."""
    seen: list[Chunk] = []
    open_line: TextIO | None = None
    try:
        for chunk in chunks:
            seen.append(chunk)
            for text, stream in ((chunk.reasoning, sys.stderr), (chunk.text, sys.stdout)):
                if not text:
                    continue
                if open_line and open_line is not stream:
                    print(file=open_line, flush=True)
                print(harmless(text) if stream.isatty() else text, end="", file=stream, flush=True)
                open_line = None if text.endswith("\n") else stream
    finally:
        if open_line:
            print(file=open_line, flush=True)
    return collect(seen)[0]


def print_calls(reply: Reply) -> None:
    for call in reply.tool_calls if reply.finish_reason == "tool_calls" else ():
        print(json.dumps({"name": call.name, "arguments": call.arguments}))


def as_json(reply: Reply) -> dict[str, Any]:
    return {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [call_as_dict(call) for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "usage": asdict(reply.usage),
        "timings": asdict(reply.timings),
        "tokens": [_token(token) for token in reply.tokens],
        "prompt_tokens": [_token(token) for token in reply.prompt_tokens],
    }


def describe_speed(reply: Reply) -> str:
    usage, timings = reply.usage, reply.timings
    rate = (usage.completion_tokens - 1) / max(timings.generation_seconds, 1e-6)
    return (
        f"{usage.prompt_tokens} prompt tokens ({usage.cached_tokens} cached) in "
        f"{timings.prompt_seconds:.2f} s; {usage.completion_tokens} written at {rate:.1f} tokens/s"
    )


def _token(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "text": token.text,
        "bytes": list(token.bytes),
        "logprob": token.logprob,
        "special": token.special,
        "alternatives": [_token(other) for other in token.alternatives],
    }
