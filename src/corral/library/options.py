"""The keyword arguments of the library's methods, and the request that they spell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

from corral.core.errors import InvalidRequest
from corral.core.messages import read_messages
from corral.core.request import Chat, Completion, Request
from corral.core.sampling import Sampling
from corral.core.validation import suggest, validated

Conversation: TypeAlias = str | Sequence[Mapping[str, Any]]


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    penalty_window: int | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    max_tokens: int | None
    ignore_eos: bool | None


class LoadOptions(SamplingOptions, total=False):
    ctx: int | None
    slots: int | None
    threads: int | None
    template: str | Path | None


class CompleteOptions(SamplingOptions, total=False):
    pass


class ChatOptions(SamplingOptions, total=False):
    system: str | None


def chat_request(prompt: Conversation, options: ChatOptions) -> Request:
    given = _known(options, ChatOptions)
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = read_messages(messages, paths=True)
    if system := given.get("system"):
        turns = read_messages([{"role": "system", "content": system}], paths=False) + turns
    return _request(Chat(turns), given)


def completion_request(prompt: str | Sequence[int], options: CompleteOptions) -> Request:
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise InvalidRequest("prompt should be text or a list of token ids.", "prompt")
    given = _known(options, CompleteOptions)
    return _request(Completion(prompt if isinstance(prompt, str) else tuple(prompt)), given)


def _request(prompt: Chat | Completion, given: dict[str, Any]) -> Request:
    sampling = {name: given[name] for name in Sampling.model_fields.keys() & given}
    return Request(prompt, validated(Sampling, sampling))


def _known(options: Mapping[str, Any], shape: type) -> dict[str, Any]:
    for name in options.keys() - shape.__annotations__:
        hint = suggest(name, shape.__annotations__)
        raise InvalidRequest(f"{name} is not an option of this method.{hint}", name)
    return {name: value for name, value in options.items() if value is not None}
