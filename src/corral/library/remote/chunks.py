"""A chunk as JSON, between the server and Corral's own clients."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from corral.core.events import Chunk, Timings, Token, ToolCallDelta, Usage

_NESTED = {"tool_call": ToolCallDelta, "usage": Usage, "timings": Timings}
_TOKENS = ("tokens", "prompt_tokens")


def encode_chunk(chunk: Chunk) -> dict[str, Any]:
    fields = {name: value for name in Chunk.__slots__ if (value := getattr(chunk, name))}
    fields |= {name: asdict(fields[name]) for name in _NESTED if name in fields}
    return fields | {name: list(map(_encode, fields[name])) for name in _TOKENS if name in fields}


def decode_chunk(fields: dict[str, Any]) -> Chunk:
    fields |= {name: shape(**fields[name]) for name, shape in _NESTED.items() if name in fields}
    fields |= {name: tuple(map(_decode, fields[name])) for name in _TOKENS if name in fields}
    return Chunk(**fields)


def _encode(token: Token) -> list[Any]:
    others = list(map(_encode, token.alternatives))
    return [token.id, token.bytes.hex(), token.logprob, token.special, others]


def _decode(fields: list[Any]) -> Token:
    id, spelled, logprob, special, others = fields
    return Token(id, bytes.fromhex(spelled), logprob, special, tuple(map(_decode, others)))
