"""Ollama's routes that run a model."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictInt, model_validator

from corral.core.checks import notices
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.events import Chunk, Event
from corral.core.types.messages import read_messages
from corral.core.types.reasoning import read_effort
from corral.core.types.reply import Reply, collect
from corral.core.types.request import Chat, Completion, JsonSchema, Request, read_tools
from corral.core.types.sampling import Integer
from corral.runtime.models.spec import Spec
from corral.server.dialects.ollama import context
from corral.server.dialects.ollama.wire import dialect, lines
from corral.server.dialects.openai.vectors import InputTypeBody
from corral.server.dialects.openai.wire import logprobs_of
from corral.server.dialects.options import KeepAlive, logprobs_for
from corral.server.http.bodies import Caching, Neutral, lifted
from corral.server.http.dialect import Call, Stream, Write, line
from corral.server.rights import require
from corral.server.service import Service, shown
from corral.store.ollama.options import read_request_options

_NANOSECONDS = 10**9


class ModelBody(Caching):
    model: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: KeepAlive = None

    @model_validator(mode="before")
    @classmethod
    def _lift(cls, fields: Any) -> Any:
        return lifted(fields, "options", "keep_alive", *Caching.model_fields)

    def spec(self, service: Service) -> Spec:
        package = read_request_options(self.options, "options")
        lasting = {} if self.keep_alive is None else {"keep_alive": self.keep_alive}
        spec = service.find(self.model, lasting, package.settings)
        return replace(spec, context=package.context or spec.context)


class WritingBody(ModelBody):
    ONLY: ClassVar[Neutral] = {"shift": (False,)}

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    truncate: bool | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0
    render_only: bool = Field(default=False, alias="_debug_render_only")

    def chat(self, messages: list[dict[str, Any]]) -> Chat:
        think = read_effort(self.think, "think") if isinstance(self.think, str) else self.think
        return Chat(read_messages(messages, paths=False), reasoning=think, trim=self.truncate)

    def request(self, prompt: Chat | Completion) -> Request:
        schema = self.format if isinstance(self.format, dict) else {"type": "object"}
        logprobs = self.top_logprobs if self.logprobs else None
        return Request(
            prompt,
            constraint=None if self.format == "" else JsonSchema(schema),
            logprobs=logprobs_for(prompt, logprobs) if isinstance(prompt, Chat) else logprobs,
        )


class GenerateBody(WritingBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: list[StrictInt] = Field(default_factory=list)
    raw: bool = False
    images: list[str] = Field(default_factory=list)


class ChatBody(WritingBody):
    messages: list[dict[str, Any]] = Field(default_factory=list)
    tools: list[dict[str, Any]] = Field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Exchange:
    """Generate and chat differ only in `wrap`, which places a piece of the reply."""

    service: Service
    body: WritingBody
    spec: Spec
    wrap: Callable[[str, str], dict[str, Any]]

    def piece(self, text: str = "", thinking: str = "", **fields: Any) -> dict[str, Any]:
        model, now = self.body.model or shown(self.spec.name), datetime.now(UTC)
        return {
            "model": model,
            "created_at": now,
            **self.wrap(text, thinking),
            "done": False,
        } | fields

    async def load_or_unload(self) -> dict[str, Any]:
        if self.body.keep_alive == 0:
            require(self.service.caller, "manage", "Unloading a model")
            await self.service.runtime.unload(self.spec.name)
            return self.piece(done=True, done_reason="unload")
        await self.service.runtime.load(self.spec)
        return self.piece(done=True, done_reason="load")

    async def answer(
        self, request: Request, epilogue: Callable[[Reply], Awaitable[dict[str, Any]]] | None = None
    ) -> dict[str, Any] | Stream:
        if self.body.render_only:
            prompt = await self.service.runtime.tokens.render(self.spec, request)
            return self.piece(done=True, _debug_info={"rendered_template": prompt.text})

        async def ending(reply: Reply) -> dict[str, Any]:
            return _statistics(reply) | (await epilogue(reply) if epilogue else {})

        async def work(write: Write) -> None:
            events: list[Event] = []

            def emit(event: Event) -> None:
                events.append(event)
                if isinstance(event, Chunk) and (event.text or event.reasoning or event.tokens):
                    write(line(self._content(event)))

            await self.service.answer(self.spec, request, emit)
            (reply,) = collect(events)
            if reply.tool_calls:
                write(line(_with_calls(self.piece(), reply)))
            write(line(self.piece() | await ending(reply)))

        if self.body.stream:
            return lines(work, self.piece)
        (reply,) = await self.service.replies(self.spec, request)
        return _with_calls(self._content(reply), reply) | await ending(reply)

    def _content(self, part: Chunk | Reply) -> dict[str, Any]:
        logprobs = {"logprobs": logprobs_of(part.tokens)} if part.tokens else {}
        return self.piece(part.text, part.reasoning, **logprobs)


@dialect.route("POST", "/api/generate", right="use")
async def generate(call: Call, body: GenerateBody) -> dict[str, Any] | Stream:
    """Answer one prompt. An empty one loads the model, or with `keep_alive` 0 unloads it."""
    runtime, spec = call.service.runtime, body.spec(call.service)
    exchange = _Exchange(
        call.service, body, spec, lambda text, thought: {"response": text} | _thinking(thought)
    )
    if not (body.prompt or body.suffix or body.images):
        return await exchange.load_or_unload()
    is_bare = body.template.replace(" ", "") == "{{.Prompt}}"
    if body.template and not is_bare:
        cause = "template is not supported. Use raw, or create a model."
        notices.ignore("template", Unsupported(cause, "template"))
    if body.raw or body.suffix or is_bare:
        for name in ("system", "context", "images", "think"):
            if getattr(body, name):
                clash = InvalidRequest(f"{name} cannot go with raw, suffix or template.", name)
                # An answer that overlooked them would be to another question.
                if name in ("context", "images"):
                    raise clash
                notices.tolerate(clash, "field", f"{clash} It was ignored.")
        return await exchange.answer(body.request(Completion(body.prompt, body.suffix or None)))
    system = [{"role": "system", "content": body.system}] if body.system else []
    question = {"role": "user", "content": body.prompt, "images": body.images}
    chat = await call.work(lambda: body.chat([*system, question]))
    # With `keep_alive` 0, the worker must still outlast the work before and after the reply.
    lingering = context.lingering(spec)
    prompt = await context.resumed(runtime, lingering, body.context, chat) if body.context else chat

    async def epilogue(reply: Reply) -> dict[str, Any]:
        tokens = await context.after(runtime, spec, prompt, reply.text)
        return {"context": tokens} if tokens else {}

    return await replace(exchange, spec=lingering).answer(body.request(prompt), epilogue)


@dialect.route("POST", "/api/chat", right="use")
async def chat(call: Call, body: ChatBody) -> dict[str, Any] | Stream:
    """Answer a conversation. An empty one loads the model, or with `keep_alive` 0 unloads it."""

    def wrap(text: str, thought: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text} | _thinking(thought)}

    exchange = _Exchange(call.service, body, body.spec(call.service), wrap)
    if not body.messages:
        return await exchange.load_or_unload()

    def read() -> Request:
        prompt = body.chat([_renamed(message) for message in body.messages])
        tools = read_tools(body.tools)
        return body.request(replace(prompt, tools=tools))

    return await exchange.answer(await call.work(read))


class EmbedBody(ModelBody, InputTypeBody):
    input: str | list[str] = ""
    truncate: bool | None = None
    dimensions: Integer = 0


@dialect.route("POST", "/api/embed", right="use")
async def embed(call: Call, body: EmbedBody) -> dict[str, Any]:
    """A unit vector for each text. With none, it loads the model."""
    runtime, spec, started = call.service.runtime, body.spec(call.service), time.perf_counter_ns()
    answer = {"model": body.model or shown(spec.name), "embeddings": []}
    await runtime.load(context.lingering(spec) if body.input else spec)
    if not body.input:
        return answer
    loaded = time.perf_counter_ns()
    texts = [body.input] if isinstance(body.input, str) else body.input
    found = await runtime.vectors.embed(
        spec,
        texts,
        input_type=body.kind,
        dimensions=body.dimensions or None,
        truncate=body.truncate,
    )
    return answer | {
        "embeddings": iter(found.rows),
        "total_duration": time.perf_counter_ns() - started,
        "load_duration": loaded - started,
        "prompt_eval_count": found.tokens,
    }


class EmbeddingsBody(ModelBody, InputTypeBody):
    prompt: str = ""


@dialect.route("POST", "/api/embeddings", right="use")
async def embeddings(call: Call, body: EmbeddingsBody) -> dict[str, Any]:
    """One text's vector, not normalised."""
    runtime, spec = call.service.runtime, body.spec(call.service)
    if not body.prompt:
        await runtime.load(spec)
        return {"embedding": []}
    found = await runtime.vectors.embed(
        spec, [body.prompt], input_type=body.kind, truncate=None, normalize=False
    )
    return {"embedding": found.rows[0]}


def _thinking(text: str) -> dict[str, Any]:
    return {"thinking": text} if text else {}


def _renamed(message: dict[str, Any]) -> dict[str, Any]:
    names = {"thinking": "reasoning", "tool_name": "name"}
    given = {names.get(key, key): value for key, value in message.items() if value is not None}
    return {"content": ""} | given


def _with_calls(piece: dict[str, Any], reply: Reply) -> dict[str, Any]:
    """Arguments are an object here, so a call that the token cap cut is left out."""
    calls = reply.tool_calls[:-1] if reply.finish_reason == "length" else reply.tool_calls
    if calls:
        piece["message"]["tool_calls"] = [
            {"id": c.id, "function": {"index": at, "name": c.name, "arguments": c.arguments}}
            for at, c in enumerate(calls)
        ]
    return piece


def _statistics(reply: Reply) -> dict[str, Any]:
    timings = reply.timings
    return {
        "done": True,
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "total_duration": int(timings.total_seconds * _NANOSECONDS),
        "load_duration": int(timings.load_seconds * _NANOSECONDS),
        "prompt_eval_count": reply.usage.prompt_tokens,
        "prompt_eval_cached_count": reply.usage.cached_tokens,
        "prompt_eval_duration": int(timings.prompt_seconds * _NANOSECONDS),
        "eval_count": reply.usage.completion_tokens,
        "eval_duration": int(timings.generation_seconds * _NANOSECONDS),
    }
