"""OpenAI's API."""

from __future__ import annotations

import secrets
import time
from typing import Any

from fastapi import Response

from corral.core.errors import ModelNotFound, PromptTooLong
from corral.core.events import Accepted, Event, Usage
from corral.core.messages import read_messages
from corral.core.reply import collect
from corral.core.request import Chat, Request
from corral.core.sampling import Sampling
from corral.core.validation import validated
from corral.server.dialect import Body, Call, Dialect, Stream, Write, json_response, sse
from corral.server.problems import Problem

_CODES = {PromptTooLong: "context_length_exceeded", ModelNotFound: "model_not_found"}


def _error(problem: Problem) -> dict[str, Any]:
    error = {
        "message": problem.message,
        "type": "invalid_request_error" if problem.status < 500 else "server_error",
        "param": getattr(problem.error, "parameter", None),
        "code": _CODES.get(type(problem.error)),
    }
    return {"error": error}


def _error_response(problem: Problem) -> Response:
    response = json_response(_error(problem), problem.status)
    if problem.status != 503:
        # The SDK would otherwise repeat a failed load twice more.
        response.headers["x-should-retry"] = "false"
    return response


dialect = Dialect("OpenAI", _error_response)


class StreamOptions(Body):
    include_usage: bool = False


class ChatBody(Body, Sampling):
    model: str | None = None
    messages: list[Any]
    max_completion_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None


@dialect.route("POST", "/v1/chat/completions")
async def chat(call: Call, body: ChatBody) -> dict[str, Any] | Stream:
    """Answer a conversation."""
    spec = call.service.find(body.model)
    sampling = validated(Sampling, {"max_tokens": body.max_completion_tokens}).over(body)
    request = Request(Chat(read_messages(body.messages, paths=False)), sampling)
    head = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "created": int(time.time()),
        "model": body.model or spec.name,
    }

    async def work(write: Write) -> None:
        def send(choices: list[dict[str, Any]], **rest: Any) -> None:
            write(sse({**head, "object": "chat.completion.chunk", "choices": choices, **rest}))

        def emit(event: Event) -> None:
            if isinstance(event, Accepted):
                send([{"index": 0, "delta": {"role": "assistant", "content": ""}}])
                return
            delta = {"content": event.text} if event.text else {}
            send([{"index": 0, "delta": delta, "finish_reason": event.finish_reason}])
            if event.usage and body.stream_options.include_usage:
                send([], usage=_usage(event.usage))

        await call.service.runtime.generate(spec, request, emit)
        write(b"data: [DONE]\n\n")

    if body.stream:
        return Stream(work, lambda problem: sse(_error(problem)))
    events: list[Event] = []
    await call.service.runtime.generate(spec, request, events.append)
    (reply,) = collect(events)
    choice = {"index": 0, "message": reply.message, "finish_reason": reply.finish_reason}
    return {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(reply.usage)}


class EmbeddingsBody(Body):
    model: str | None = None
    input: list[str]


@dialect.route("POST", "/v1/embeddings")
async def embeddings(call: Call, body: EmbeddingsBody) -> dict[str, Any]:
    """A vector for each text."""
    found = await call.service.runtime.embed(call.service.find(body.model), body.input)
    return {"data": [{"index": at, "embedding": row} for at, row in enumerate(found.rows)]}


@dialect.route("GET", "/v1/models")
async def models(call: Call) -> dict[str, Any]:
    """List the stored models."""
    data = [
        {"id": model.name, "object": "model", "created": int(model.modified), "owned_by": "corral"}
        for model in call.service.runtime.store.models()
    ]
    return {"object": "list", "data": data}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
