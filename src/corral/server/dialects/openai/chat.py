"""Chat completions."""

from __future__ import annotations

import time
from typing import Any, ClassVar, Literal

from pydantic import Field

from corral.core.errors import InvalidRequest
from corral.core.types.events import Accepted, Chunk, Event, Prefilled, Usage
from corral.core.types.messages import read_messages
from corral.core.types.reasoning import read_effort
from corral.core.types.reply import Reply, total_usage
from corral.core.types.request import (
    Chat,
    Constraint,
    JsonSchema,
    NamedTool,
    Regex,
    Request,
    ToolChoice,
    read_tools,
)
from corral.core.types.sampling import Integer
from corral.runtime.models.spec import Spec
from corral.server.dialects.openai import wire
from corral.server.dialects.options import Options, Templated, logprobs_for, progress_of, timings_of
from corral.server.http.bodies import Body, Neutral
from corral.server.http.dialect import Call, Stream, Write, sse
from corral.server.service import shown


class NamedSchema(Body):
    IGNORED = frozenset({"name", "strict", "description"})

    document: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    """Besides OpenAI's forms, llama-server's `schema` and TGI's `value`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    document: dict[str, Any] | None = Field(default=None, alias="schema")
    value: str | dict[str, Any] | None = None

    def constraint(self) -> Constraint | None:
        given = self.json_schema.document if self.json_schema else self.document or self.value
        match self.type, given:
            case "text", _:
                return None
            case "json_object", None:
                return JsonSchema({"type": "object"})
            case "regex", str(pattern):
                return Regex(pattern)
            case "json_object" | "json_schema" | "json", dict(schema):
                return JsonSchema(schema)
        wanted = "a pattern as its value" if self.type == "regex" else "a schema"
        raise InvalidRequest(f"response_format {self.type} needs {wanted}.", "response_format")


class ChatBody(Options, Templated):
    IGNORED = Options.IGNORED | wire.BOOKKEEPING | {"metadata", "store", "prediction"}
    ONLY: ClassVar[Neutral] = Options.ONLY | {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "reasoning_format": ("auto", "deepseek"),
        "add_generation_prompt": (True,),
    }

    messages: list[dict[str, Any]]
    max_completion_tokens: Integer | None = None
    stream_options: wire.StreamOptions | None = None
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0
    reasoning_effort: str | None = None

    def chat_request(self, spec: Spec) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        effort = self.reasoning_effort
        chat = Chat(
            read_messages(self.messages, paths=False),
            read_tools(self.tools),
            self._tool_choice(),
            self.parallel_tool_calls,
            read_effort(effort, "reasoning_effort") if effort else None,
            reasoning_optional=True,
            template_variables=self.template_variables,
        )
        constraint = self.response_format.constraint() if self.response_format else None
        logprobs = logprobs_for(chat, self.top_logprobs if self.logprobs else None)
        return self.request(spec, chat, constraint, logprobs)

    def _tool_choice(self) -> ToolChoice:
        match self.tool_choice:
            case str(mode):
                return mode
            case {"function": {"name": str(name)}}:
                return NamedTool(name)
        raise InvalidRequest(
            "tool_choice should be auto, none, required or one function.", "tool_choice"
        )


@wire.dialect.route("POST", "/v1/chat/completions", "/chat/completions", right="use")
async def chat(call: Call, body: ChatBody) -> dict[str, Any] | Stream:
    """Answer a conversation."""
    spec = body.spec(call.service)
    request = await call.work(lambda: body.chat_request(spec))
    head = {
        "id": wire.new_id("chatcmpl-"),
        "object": "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": body.model or shown(spec.name),
    }

    async def work(write: Write) -> None:
        usages: list[Usage] = []
        speed: dict[str, Any] = {}

        def emit(event: Event) -> None:
            if isinstance(event, Accepted):
                for index in range(request.n):
                    opening = {"role": "assistant", "content": ""}
                    choice = {"index": index, "delta": opening, "finish_reason": None}
                    write(sse({**head, "choices": [choice]}))
                return
            if isinstance(event, Prefilled):
                waiting = _delta(Chunk(index=event.index))
                write(sse({**head, "choices": [waiting], **progress_of(event)}))
                return
            if event.usage and event.timings:
                usages.append(event.usage)
                speed.update(timings_of(event.usage, event.timings))
            write(sse({**head, "choices": [_delta(event)], **(speed if event.usage else {})}))

        await call.service.answer(spec, request, emit)
        if body.stream_options and body.stream_options.include_usage:
            usage = wire.usage_of([total_usage(usages)])
            write(sse({**head, "choices": [], "usage": usage, **speed}))
        write(wire.DONE)

    if body.stream:
        return Stream(work, wire.error_event)
    replies = await call.service.replies(spec, request)
    choices = [_choice(index, reply, body.logprobs) for index, reply in enumerate(replies)]
    usage = wire.usage_of([total_usage([reply.usage for reply in replies])])
    speed = timings_of(replies[0].usage, replies[0].timings)
    return {**head, "choices": choices, "usage": usage, **speed}


@wire.dialect.route(
    "POST", "/v1/chat/completions/input_tokens", "/chat/completions/input_tokens", right="use"
)
async def input_tokens(call: Call, body: ChatBody) -> dict[str, Any]:
    """Count the tokens of a conversation's prompt."""
    spec = body.spec(call.service)
    prompt = await call.service.runtime.tokens.render(
        spec, await call.work(lambda: body.chat_request(spec))
    )
    return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}


def _choice(index: int, reply: Reply, logprobs: bool) -> dict[str, Any]:
    message = reply.message | _reasoning(reply.reasoning) | {"refusal": None}
    if reply.tool_calls and not reply.text:
        message["content"] = None
    return {
        "index": index,
        "message": message,
        "logprobs": {"content": wire.logprobs_of(reply.tokens), "refusal": None}
        if logprobs
        else None,
        "finish_reason": reply.finish_reason,
    }


def _delta(chunk: Chunk) -> dict[str, Any]:
    delta = _reasoning(chunk.reasoning)
    if chunk.text:
        delta["content"] = chunk.text
    if piece := chunk.tool_call:
        call: dict[str, Any] = {"index": piece.index, "function": {"arguments": piece.arguments}}
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
        delta["tool_calls"] = [call]
    choice = {"index": chunk.index, "delta": delta, "finish_reason": chunk.finish_reason}
    if chunk.tokens:
        choice["logprobs"] = {"content": wire.logprobs_of(chunk.tokens), "refusal": None}
    return choice


def _reasoning(text: str) -> dict[str, Any]:
    """Under llama-server's name for it and Ollama's."""
    return {"reasoning_content": text, "reasoning": text} if text else {}
