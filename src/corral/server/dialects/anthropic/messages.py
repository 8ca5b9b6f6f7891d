"""Anthropic's Messages API."""

from __future__ import annotations

import contextlib
import secrets
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.requests import Request as Http
from starlette.responses import Response

from corral.core.errors import InvalidRequest, PromptTooLong
from corral.core.types.events import Accepted, Chunk, Event, Usage
from corral.core.types.messages import read_messages
from corral.core.types.reasoning import Reasoning, read_effort
from corral.core.types.reply import Reply
from corral.core.types.request import (
    Chat,
    JsonSchema,
    NamedTool,
    Request,
    Tool,
    ToolChoice,
    is_foreign,
    read_tool,
    usable_tools,
)
from corral.core.types.sampling import Integer, Number
from corral.core.util.tasks import threaded
from corral.runtime.models.spec import Spec
from corral.server.dialects.anthropic.blocks import as_messages
from corral.server.dialects.options import ModelChoice, Templated
from corral.server.http.bodies import Body, Neutral, read_sampling
from corral.server.http.dialect import Call, Dialect, Stream, Write, dumps, json_response, named_sse
from corral.server.http.problems import Problem
from corral.server.service import shown
from corral.store.model import LocalModel

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def _error(problem: Problem) -> dict[str, str]:
    usual = "invalid_request_error" if problem.status < 500 else "api_error"
    error, message = problem.error, problem.message
    # Agents compact their history when they read these very words.
    if isinstance(error, PromptTooLong) and error.limit:
        counts = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
        message = ". ".join([counts, *message.split(". ", 1)[1:]])
    return {"type": _ERRORS.get(problem.status, usual), "message": message}


def _error_response(problem: Problem) -> Response:
    return json_response({"type": "error", "error": _error(problem)}, problem.status)


dialect = Dialect("Anthropic", _error_response)


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Integer | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(Body):
    type: Literal["json_schema"]
    document: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None


class ContextManagement(Body):
    ONLY: ClassVar[Neutral] = {"edits": ([], [{"type": "clear_thinking_20251015", "keep": "all"}])}


class MessagesBody(ModelChoice, Templated):
    IGNORED = frozenset({"metadata", "service_tier", "cache_control", "inference_geo", "speed"})
    ONLY: ClassVar[Neutral] = {"mcp_servers": ([],)}

    messages: list[dict[str, Any]]
    system: str | list[Any] | None = None
    max_tokens: Integer | None = None
    stream: bool = False
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    stop_sequences: list[str] | None = None
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Choice = Field(default_factory=Choice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: Format | None = None
    context_management: ContextManagement | None = None

    @property
    def shows_thinking(self) -> bool:
        return not self.thinking or self.thinking.display == "summarized"

    def request(self, spec: Spec) -> Request:
        choice = self.tool_choice
        modes: dict[str, ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
        chat = Chat(
            read_messages(as_messages(self.system, self.messages), paths=False),
            usable_tools(_tool(item) for item in self.tools if not is_foreign(item, "custom")),
            modes.get(choice.type) or NamedTool(choice.name),
            not choice.disable_parallel_tool_use,
            self._reasoning(spec),
            reasoning_optional=True,
            template_variables=self.template_variables,
        )
        values = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        sampling = read_sampling(values | {"stop": self.stop_sequences}, {"stop": "stop_sequences"})
        wanted = self.output_config.format or self.output_format
        return Request(chat, sampling, JsonSchema(wanted.document) if wanted else None)

    def _reasoning(self, spec: Spec) -> Reasoning | None:
        if not self.thinking:
            is_chosen = spec.settings.reasoning or self.template_variables["enable_thinking"]
            return None if is_chosen else False
        # Anthropic's own client turns the second into the first, for a model that lacks it.
        if self.thinking.type in ("disabled", "between_tools"):
            return False
        if self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        return read_effort(self.output_config.effort or "high", "output_config.effort")


def _tool(item: dict[str, Any]) -> Tool:
    tool = read_tool(item | {"input_examples": None})
    if examples := item.get("input_examples"):
        return replace(
            tool, description=f"{tool.description}\nExamples: {dumps(examples).decode()}"
        )
    return tool


class _Blocks:
    """Turns chunks into the events of content blocks."""

    def __init__(self, write: Write, shows_thinking: bool) -> None:
        self._write, self._shows_thinking = write, shows_thinking
        self._index = -1
        self._open: str | None = None

    def add(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            if self._open != "thinking":
                self._start(type="thinking", thinking="", signature="")
            if self._shows_thinking:
                self._delta(type="thinking_delta", thinking=chunk.reasoning)
        if chunk.text:
            if self._open != "text":
                self._start(type="text", text="")
            self._delta(type="text_delta", text=chunk.text)
        if call := chunk.tool_call:
            if call.name:
                self._start(type="tool_use", id=call.id, name=call.name, input={})
            self._delta(type="input_json_delta", partial_json=call.arguments)

    def close(self) -> None:
        if self._open:
            self._write(named_sse("content_block_stop", index=self._index))

    def _start(self, **block: Any) -> None:
        self.close()
        self._index, self._open = self._index + 1, block["type"]
        self._write(named_sse("content_block_start", index=self._index, content_block=block))

    def _delta(self, **delta: str) -> None:
        self._write(named_sse("content_block_delta", index=self._index, delta=delta))


@dialect.route("POST", "/v1/messages", right="use")
async def messages(call: Call, body: MessagesBody) -> dict[str, Any] | Stream:
    """Answer a conversation."""
    spec = body.spec(call.service)
    request = await call.work(lambda: body.request(spec))
    head = {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": body.model or shown(spec.name),
    }

    async def work(write: Write) -> None:
        blocks = _Blocks(write, body.shows_thinking)

        def emit(event: Event) -> None:
            if isinstance(event, Accepted):
                empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
                usage = _usage(Usage(event.prompt_tokens))
                write(named_sse("message_start", message={**head, **empty, "usage": usage}))
            if not isinstance(event, Chunk):
                return
            blocks.add(event)
            if event.usage:
                blocks.close()
                write(named_sse("message_delta", delta=_ending(event), usage=_usage(event.usage)))
                write(named_sse("message_stop"))

        await call.service.answer(spec, request, emit)

    if body.stream:
        return Stream(
            work,
            lambda problem: named_sse("error", error=_error(problem)),
            heartbeat=lambda: named_sse("ping"),
        )
    (reply,) = await call.service.replies(spec, request)
    content = _content(reply, body.shows_thinking)
    return {**head, "content": content, **_ending(reply), "usage": _usage(reply.usage)}


@dialect.route("POST", "/v1/messages/count_tokens", right="use")
async def count_tokens(call: Call, body: MessagesBody) -> dict[str, int]:
    """Count the tokens of a conversation's prompt."""
    spec = body.spec(call.service)
    prompt = await call.service.runtime.tokens.render(
        spec, await call.work(lambda: body.request(spec))
    )
    return {"input_tokens": len(prompt.tokens)}


def _is_anthropics(http: Http) -> bool:
    return "anthropic-version" in http.headers


@dialect.route("GET", "/v1/models", right="use", when=_is_anthropics)
@threaded
def models(call: Call) -> dict[str, Any]:
    """List the models, for a request with the header `anthropic-version`."""
    data = [_model(call, model) for model in call.service.models()]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"data": data, "has_more": False, "first_id": first, "last_id": last}


@dialect.route("GET", "/v1/models/{name:path}", right="use", when=_is_anthropics)
@threaded
def model(call: Call) -> dict[str, Any]:
    """Describe one model, for a request with the header `anthropic-version`."""
    return _model(call, call.service.model(call.http.path_params["name"]))


def _model(call: Call, model: LocalModel) -> dict[str, Any]:
    name, created = shown(model.name), datetime.fromtimestamp(model.modified, UTC)
    context = call.service.context_of(model)
    fields = {"type": "model", "id": name, "display_name": name, "created_at": created}
    return fields | {"lifecycle": "active", "max_input_tokens": context, "max_tokens": context}


def _content(reply: Reply, shows_thinking: bool) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    if reply.reasoning:
        thinking = reply.reasoning if shows_thinking else ""
        blocks.append({"type": "thinking", "thinking": thinking, "signature": ""})
    if reply.text:
        blocks.append({"type": "text", "text": reply.text})
    for call in reply.tool_calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        # Arguments that max_tokens cut short have no value.
        with contextlib.suppress(InvalidRequest):
            blocks[-1]["input"] = call.arguments
    return blocks


def _ending(last: Chunk | Reply) -> dict[str, str | None]:
    assert last.finish_reason
    stopped = last.stop and last.finish_reason == "stop"
    return {
        "stop_reason": "stop_sequence" if stopped else _STOP_REASONS[last.finish_reason],
        "stop_sequence": last.stop if stopped else None,
    }


def _usage(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
