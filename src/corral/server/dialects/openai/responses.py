"""The Responses API."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field

from corral.core.checks import notices
from corral.core.errors import InvalidRequest, PromptTooLong, StorageError, Unsupported
from corral.core.types.events import Accepted, Chunk, Event
from corral.core.types.messages import read_messages
from corral.core.types.reasoning import read_effort
from corral.core.types.request import Chat, JsonSchema, NamedTool, Request, ToolChoice, usable_tools
from corral.core.types.sampling import Integer, Number
from corral.core.util.tasks import in_named_thread
from corral.runtime.models.spec import Spec
from corral.server.dialects.openai import items, wire
from corral.server.dialects.openai.output import Output
from corral.server.dialects.options import ModelChoice, Templated, logprobs_for
from corral.server.http.bodies import Body, Neutral, read_sampling
from corral.server.http.dialect import Call, Stream, Write, named_sse
from corral.server.http.problems import HttpError, Problem
from corral.server.response_store import KEPT_DAYS, Item, ResponseStore, Stored
from corral.server.service import Service, shown

_WITH_LOGPROBS = "message.output_text.logprobs"
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
    *("previous_response_id", "temperature", "text", "tool_choice", "top_p", "truncation"),
)


class TextFormat(Body):
    IGNORED = frozenset({"strict", "description"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    document: dict[str, Any] | None = Field(default=None, alias="schema")


class Text(Body):
    ONLY: ClassVar[Neutral] = {"verbosity": ("medium",)}

    format: TextFormat = Field(default_factory=TextFormat)


class Reasoning(Body):
    # The reasoning itself is returned, so there is nothing to summarise.
    IGNORED = frozenset({"summary", "generate_summary"})

    effort: str | None = None


class ResponseBody(ModelChoice, Templated):
    IGNORED = wire.BOOKKEEPING | {"stream_options", "client_metadata", "max_tool_calls"}
    ONLY: ClassVar[Neutral] = {"background": (False,)}

    input: str | list[dict[str, Any]] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Integer | None = Field(default=None, ge=1)
    temperature: Number | None = None
    top_p: Number | None = None
    top_logprobs: Integer | None = None
    include: list[str] = Field(default_factory=list)
    tools: list[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = Field(default_factory=dict)


class _Exchange:
    """One response, from its request to its place in the store."""

    @classmethod
    async def of(cls, call: Call, body: ResponseBody) -> _Exchange:
        spec, given, history = body.spec(call.service), body.input, []
        if earlier := body.previous_response_id:
            stored = await _recall(call.service, earlier, "previous_response_id")
            history = stored.input + stored.response["output"]
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        whole = history + await _resolved(call.service, given)
        build = partial(cls, call, body, spec, whole)
        return await (call.work(build) if whole == given else in_named_thread("bodies", build))

    def __init__(self, call: Call, body: ResponseBody, spec: Spec, whole: list[Item]) -> None:
        self._service, self._body, self.spec, self._input = call.service, body, spec, whole
        if hosted := set(filter(None, map(items.hosted_kind, body.tools))):
            call.headers["x-corral-tools-left-out"] = names = ", ".join(sorted(hosted))
            notices.notify("tool", f"Tools that only OpenAI can run were left out: {names}.")
        offered = list(items.read_tools([t for t in body.tools if not items.hosted_kind(t)]))
        self._tools = {each.tool.name: each for each in reversed(offered)}
        self.request = self._request(offered)
        self.response: dict[str, Any] = {
            "id": wire.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or shown(self.spec.name),
            "status": "in_progress",
            "output": [],
            "tools": body.tools,
            "store": body.store and call.service.responses is not None,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **body.model_dump(include=set(_ECHOED), by_alias=True),
        }

    async def run(self, announce: Callable[..., None]) -> None:
        output, response, last = Output(self._tools, announce), self.response, Chunk()
        response["output"] = output.items

        def emit(event: Event) -> None:
            nonlocal last
            if isinstance(event, Accepted):
                announce("response.in_progress", response=response)
            elif isinstance(event, Chunk):
                output.add(last := event)

        await self._service.answer(self.spec, self.request, emit)
        if any(each.lark for each in self._tools.values()):
            await asyncio.to_thread(output.check_grammars)
        assert last.usage
        response["usage"] = {
            "input_tokens": last.usage.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": last.usage.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": last.usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": last.usage.reasoning_tokens},
            "total_tokens": last.usage.total_tokens,
        }
        response["status"] = "incomplete" if last.finish_reason == "length" else "completed"
        if last.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if response["store"] and (store := self._service.responses):
            try:
                await store.put(self._service.caller.id, Stored(response, self._input))
            except StorageError as error:
                response["store"] = False
                notices.notify("content", f"The response was not stored. {error}")
        announce(f"response.{response['status']}", response=response)

    def _request(self, offered: list[items.Offered]) -> Request:
        body, wanted = self._body, self._body.text.format
        opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
        effort = body.reasoning.effort
        chat = Chat(
            read_messages(opening + items.as_messages(self._input), paths=False),
            usable_tools(each.tool for each in offered),
            _tool_choice(body.tool_choice),
            body.parallel_tool_calls,
            read_effort(effort, "reasoning.effort") if effort else None,
            reasoning_optional=True,
            trim=body.truncation == "auto" if "truncation" in body.model_fields_set else None,
            template_variables=body.template_variables,
        )
        sampling = read_sampling(
            {"temperature": body.temperature, "top_p": body.top_p}
            | {"max_tokens": body.max_output_tokens},
            {"max_tokens": "max_output_tokens"},
        )
        if wanted.type == "json_schema" and wanted.document is None:
            raise InvalidRequest("text.format.schema is required.", "text.format.schema")
        schema = {"type": "object"} if wanted.document is None else wanted.document
        request = Request(chat, sampling, None if wanted.type == "text" else JsonSchema(schema))
        if body.top_logprobs or _WITH_LOGPROBS in body.include:
            return replace(request, logprobs=logprobs_for(chat, body.top_logprobs or 0))
        return request


@wire.dialect.route("POST", "/v1/responses", "/responses", right="use")
async def create(call: Call, body: ResponseBody) -> dict[str, Any] | Stream:
    """Answer a list of items."""
    exchange, sent = await _Exchange.of(call, body), 0

    def event(kind: str, **fields: Any) -> bytes:
        nonlocal sent
        opening = b"" if sent else named_sse("response.created", sequence_number=0, **fields)
        sent = (sent or 1) + 1
        return opening + named_sse(kind, sequence_number=sent - 1, **fields)

    def heartbeat() -> bytes:
        """Codex gives up on a stream that has only comments."""
        return event("response.in_progress", response=exchange.response)

    def failure(problem: Problem) -> bytes:
        error = {"code": wire.error_of(problem)["code"] or "server_error"}
        failed = {"status": "failed", "store": False, "error": error | {"message": problem.message}}
        return named_sse(
            "response.failed", sequence_number=sent, response=exchange.response | failed
        )

    async def work(write: Write) -> None:
        try:
            await exchange.run(lambda kind, **fields: write(event(kind, **fields)))
        except PromptTooLong as error:
            # Codex compacts its history only if it hears of this within the stream.
            if not call.http.headers.get("originator", "").startswith("codex"):
                raise
            write(failure(call.service.problem(error)))

    if body.stream:
        return Stream(work, failure, heartbeat=heartbeat)
    await exchange.run(lambda *_, **__: None)
    return exchange.response


@wire.dialect.route("POST", "/v1/responses/input_tokens", "/responses/input_tokens", right="use")
async def input_tokens(call: Call, body: ResponseBody) -> dict[str, Any]:
    """Count the tokens of a response's prompt."""
    exchange = await _Exchange.of(call, body)
    prompt = await call.service.runtime.tokens.render(exchange.spec, exchange.request)
    return {"object": "response.input_tokens", "input_tokens": len(prompt.tokens)}


@wire.dialect.route("GET", "/v1/responses/{id}", right="use", local=True)
async def retrieve(call: Call) -> Any:
    """A stored response."""
    return (await _recall(call.service, call.http.path_params["id"])).response


@wire.dialect.route("GET", "/v1/responses/{id}/input_items", right="use", local=True)
async def input_items(call: Call) -> dict[str, Any]:
    """All that went into a stored response, newest first unless `order` is `asc`."""
    own_id = call.http.path_params["id"]
    data = []
    for at, item in enumerate((await _recall(call.service, own_id)).input):
        if isinstance(text := item.get("content"), str):
            kind = "output_text" if item.get("role") == "assistant" else "input_text"
            item["content"] = [{"type": kind, "text": text}]
        data.append({"id": f"{own_id}_{at}", "type": "message"} | item)
    if call.http.query_params.get("order") != "asc":
        data.reverse()
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return {"object": "list", "data": data, "has_more": False, **ends}


@wire.dialect.route("DELETE", "/v1/responses/{id}", right="use", local=True)
async def delete(call: Call) -> dict[str, Any]:
    """Forget a stored response."""
    own_id = call.http.path_params["id"]
    if not await _store(call.service, "id").delete(call.service.caller.id, own_id):
        raise _absent("response is stored under that id")
    return {"id": own_id, "object": "response", "deleted": True}


async def _recall(service: Service, own_id: str, name: str = "id") -> Stored:
    if not (found := await _store(service, name).get(service.caller.id, own_id)):
        raise _absent(f"response is stored under that {name}")
    return found


async def _resolved(service: Service, given: list[Item]) -> list[Item]:
    """With each stored item in the place of the reference to it."""
    ids = {at: str(item.get("id")) for at, item in enumerate(given) if items.is_reference(item)}
    if not ids:
        return given
    found = await _store(service, "item_reference").items(service.caller.id, [*ids.values()])
    whole = list(given)
    for at, item in zip(ids, found, strict=True):
        if item is None:
            raise _absent(f"item is stored under the id of input[{at}]")
        whole[at] = item
    return whole


def _store(service: Service, name: str) -> ResponseStore:
    if service.responses is None:
        raise Unsupported(
            f"{name} is not supported on a cluster. Send the whole input, with store false.", name
        )
    return service.responses


def _absent(what: str) -> HttpError:
    return HttpError(
        404, f"No {what}. Each key has its own, for {KEPT_DAYS} days. Send the whole input."
    )


def _tool_choice(choice: Literal["auto", "none", "required"] | dict[str, Any]) -> ToolChoice:
    match choice:
        case str(mode):
            return mode
        case {"type": "function" | "custom", "name": str(name)}:
            return NamedTool(items.full_name(name, choice.get("namespace")))
    raise Unsupported(
        "tool_choice should be auto, none, required, or one function or custom tool.", "tool_choice"
    )
