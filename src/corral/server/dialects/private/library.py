"""The routes behind `corral.load(name, server=...)`."""

from __future__ import annotations

import asyncio
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from pydantic import Field

import corral
from corral.core.types.events import Chunk, Event
from corral.core.types.request import Request
from corral.core.util.records import to_plain
from corral.library.options import chat_request, completion_request
from corral.library.remote.requests import callers_settings
from corral.runtime.models.info import info_of
from corral.runtime.models.spec import Spec
from corral.server.dialects.private.wire import dialect, lines
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call, Stream, Write, line
from corral.server.http.problems import without_paths
from corral.server.service import shown


class ModelBody(Body):
    model: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)


class GenerateBody(ModelBody):
    prompt: str | list[Any]
    raw: bool = False
    scored_from: int = Field(0, ge=0)
    options: dict[str, Any] = Field(default_factory=dict)

    def request(self) -> Request:
        build: Any = completion_request if self.raw else partial(chat_request, paths=False)
        request: Request = build(self.prompt, self.options)
        return replace(request, scored_from=self.scored_from)


@dialect.route("GET", "/_corral/hello", right="use")
async def hello(call: Call) -> dict[str, Any]:
    """The release, since only a client of the same one may use these routes. This one stays."""
    default = call.service.default
    return {"version": corral.__version__, "model": default and shown(default)}


@dialect.route("POST", "/_corral/open", right="use")
async def open_model(call: Call, body: ModelBody) -> dict[str, Any]:
    """The model's facts, once it is loaded."""
    runtime, spec = call.service.runtime, _spec(call, body)
    plan, worker = await runtime.load(spec), runtime.status().of(spec)
    info = await asyncio.to_thread(info_of, spec, await runtime.files(spec), plan, worker)
    slowdown = info.slowdown and without_paths(info.slowdown)
    return asdict(replace(info, name=shown(info.name), slowdown=slowdown))


@dialect.route("POST", "/_corral/generate", right="use")
async def generate(call: Call, body: GenerateBody) -> Stream:
    """The library's `stream` or `stream_complete`, as a line for each chunk."""
    spec, request = _spec(call, body), await call.work(body.request)

    async def work(write: Write) -> None:
        def emit(event: Event) -> None:
            if isinstance(event, Chunk):
                write(line(to_plain(event)))

        await call.service.answer(spec, request, emit)

    return lines(work)


@dialect.route("POST", "/_corral/count", right="use")
async def count(call: Call, body: GenerateBody) -> int:
    """The library's `count_tokens`."""
    spec, request = _spec(call, body), await call.work(body.request)
    return len((await call.service.runtime.tokens.render(spec, request)).tokens)


def _spec(call: Call, body: ModelBody) -> Spec:
    return call.service.find(body.model, callers_settings(body.settings))
