"""The private routes by which the library and the command line use a running server."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from pydantic import Field

import corral
from corral.core.errors import ModelNotFound
from corral.core.events import Chunk, Event
from corral.core.progress import Progress, silent
from corral.core.request import Request
from corral.core.tasks import threaded, watched
from corral.library.descriptions import in_brief, in_full
from corral.library.options import chat_request, completion_request
from corral.library.remote.chunks import encode_chunk
from corral.library.remote.requests import callers_settings
from corral.runtime.info import info_of
from corral.runtime.search import search
from corral.runtime.spec import Spec
from corral.runtime.suggestions import suggest
from corral.server.dialects.private import error_response, lines
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call, Dialect, Stream, Write, line
from corral.server.http.problems import without_paths
from corral.server.progress import paced
from corral.server.service import shown
from corral.store.model import LocalModel
from corral.store.search import MOST_RESULTS

dialect = Dialect("client", error_response)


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


class TextsBody(ModelBody):
    texts: list[str] = Field(fail_fast=True)
    query: str = ""
    dimensions: Any = None
    input_type: str | None = None
    prefix: str | None = None
    truncate: bool = False


class TextBody(ModelBody):
    text: str
    add_special: bool = False


class TokensBody(ModelBody):
    tokens: list[Any]
    """The runtime checks them, as it does the library's."""


class NameBody(Body):
    model: str


class PullBody(NameBody):
    force: bool = False
    plain_http: bool = False


class PushBody(NameBody):
    destination: str | None = None
    plain_http: bool = False


class CopyBody(NameBody):
    name: str


class PlanBody(NameBody):
    ctx: int | str | None = None
    slots: int | None = None


class NamesBody(Body):
    models: list[str] = Field(fail_fast=True)


class SearchBody(Body):
    words: str
    limit: int = Field(ge=1, le=MOST_RESULTS)


@dialect.route("GET", "/_corral/hello", right="use")
async def hello(call: Call) -> dict[str, Any]:
    """The release, since only a client of the same one may use these routes. This one stays."""
    default = call.service.default
    return {"version": corral.__version__, "model": default and shown(default)}


@dialect.route("POST", "/_corral/client/open", right="use")
async def open_model(call: Call, body: ModelBody) -> dict[str, Any]:
    """The model's facts, once it is loaded."""
    runtime, spec = call.service.runtime, _spec(call, body)
    plan, worker = await runtime.load(spec), runtime.status().of(spec)
    info = await asyncio.to_thread(info_of, spec, await runtime.files(spec), plan, worker)
    slowdown = info.slowdown and without_paths(info.slowdown)
    return asdict(replace(info, name=shown(info.name), slowdown=slowdown))


@dialect.route("POST", "/_corral/client/generate", right="use")
async def generate(call: Call, body: GenerateBody) -> Stream:
    """The library's `stream` or `stream_complete`, as a line for each chunk."""
    spec, request = _spec(call, body), await call.work(body.request)

    async def work(write: Write) -> None:
        def emit(event: Event) -> None:
            if isinstance(event, Chunk):
                write(line(encode_chunk(event)))

        await call.service.answer(spec, request, emit)

    return replace(lines(work), late_notices=lambda notices: line({"notices": notices}))


@dialect.route("POST", "/_corral/client/count", right="use")
async def count(call: Call, body: GenerateBody) -> int:
    """The library's `count_tokens`."""
    spec, request = _spec(call, body), await call.work(body.request)
    return len((await call.service.runtime.tokens.render(spec, request)).tokens)


@dialect.route("POST", "/_corral/client/embed", right="use")
async def embed(call: Call, body: TextsBody) -> Iterator[Any]:
    """The library's `embed`."""
    options = body.model_dump(include={"dimensions", "truncate", "input_type", "prefix"})
    return iter(
        (await call.service.runtime.vectors.embed(_spec(call, body), body.texts, **options)).rows
    )


@dialect.route("POST", "/_corral/client/rerank", right="use")
async def rerank(call: Call, body: TextsBody) -> list[tuple[int, float]]:
    """The library's `rerank`."""
    runtime, spec = call.service.runtime, _spec(call, body)
    return (
        await runtime.vectors.rerank(spec, body.query, body.texts, truncate=body.truncate)
    ).ranking()


@dialect.route("POST", "/_corral/client/tokenize", right="use")
async def tokenize(call: Call, body: TextBody) -> list[int]:
    """The library's `tokenize`."""
    spec = _spec(call, body)
    return await call.service.runtime.tokens.tokenize(spec, body.text, add_special=body.add_special)


@dialect.route("POST", "/_corral/client/detokenize", right="use")
async def detokenize(call: Call, body: TokensBody) -> str:
    """The library's `detokenize`."""
    return await call.service.runtime.tokens.detokenize(_spec(call, body), body.tokens)


@dialect.route("POST", "/_corral/client/list", right="use")
@threaded
def list_models(call: Call) -> list[dict[str, Any]]:
    """`corral list`."""
    damaged = call.service.runtime.store.models(damaged=True)
    named = [model for model in damaged if not model.weights and shown(model.name) == model.name]
    return [_public(in_brief(model)) for model in call.service.models() + named]


@dialect.route("POST", "/_corral/client/show", right="use")
async def show(call: Call, body: NameBody) -> dict[str, Any]:
    """`corral show`."""
    return await _described(call.service.model(body.model))


@dialect.route("POST", "/_corral/client/pull", right="manage", local=True)
async def pull(call: Call, body: PullBody) -> Stream:
    """`corral pull`."""
    call.service.check_overwrite(body.model)
    options = body.model_dump(include={"force", "plain_http"})

    async def task(progress: Progress) -> dict[str, Any]:
        model = await call.service.runtime.models.pull(body.model, progress, paths=False, **options)
        return await _described(model)

    return _reported(task)


@dialect.route("POST", "/_corral/client/push", right="destroy", local=True)
async def push(call: Call, body: PushBody) -> Stream:
    """`corral push`."""
    model, store = call.service.model(body.model), call.service.runtime.store
    name = body.destination or shown(model.name)
    send = partial(store.push, model, name, plain_http=body.plain_http)

    async def task(progress: Progress) -> dict[str, Any]:
        return {"digest": await watched(lambda report: send(progress=report), progress)}

    return _reported(task)


@dialect.route("POST", "/_corral/client/copy", right="manage", local=True)
async def copy(call: Call, body: CopyBody) -> None:
    """`corral cp`."""
    await call.service.copy(call.service.model(body.model), body.name)


@dialect.route("POST", "/_corral/client/remove", right="destroy", local=True)
async def remove(call: Call, body: NamesBody) -> list[str]:
    """`corral rm`. One unknown name leaves all of them in place."""
    models = {model.name: model for model in map(call.service.stored, body.models)}
    await call.service.remove(*models.values())
    return list(models)


@dialect.route("POST", "/_corral/client/plan", right="manage", local=True)
async def plan(call: Call, body: PlanBody) -> dict[str, Any]:
    """`corral fit`."""
    settings, sizing = body.model_dump(include={"ctx", "slots"}), call.service.runtime.sizing
    found = await watched(partial(sizing.fit, body.model, settings, paths=False), silent)
    return asdict(found) | {"reason": found.reason and without_paths(found.reason)}


@dialect.route("POST", "/_corral/client/search", right="manage", local=True)
async def search_hub(call: Call, body: SearchBody) -> list[Any]:
    """`corral search`."""
    return await watched(
        partial(search, call.service.runtime.sizing, body.words, body.limit), silent
    )


@dialect.route("POST", "/_corral/client/suggest", right="manage", local=True)
async def suggest_models(call: Call) -> list[Any]:
    """`corral search` with no words."""
    return await asyncio.to_thread(suggest, call.service.runtime.sizing)


@dialect.route("POST", "/_corral/client/ps", right="use", local=True)
async def ps(call: Call) -> list[Any]:
    """`corral ps`."""
    return [
        replace(
            model.worker.measured(),
            model=shown(model.spec.name),
            slowdown=model.worker.slowdown and without_paths(model.worker.slowdown),
        )
        for model in call.service.runtime.status().models
    ]


@dialect.route("POST", "/_corral/client/stop", right="manage", local=True)
async def stop(call: Call, body: NamesBody) -> None:
    """`corral stop`. With no names, it stops all."""
    runtime = call.service.runtime
    loaded = {model.spec.name for model in runtime.status().models}
    names = {call.service.model(name).name for name in body.models}
    for name in names - loaded:
        raise ModelNotFound(f"{shown(name)} is not loaded. `corral ps` lists what is.")
    await asyncio.gather(*map(runtime.unload, names or loaded))


def _spec(call: Call, body: ModelBody) -> Spec:
    return call.service.find(body.model, callers_settings(body.settings))


async def _described(model: LocalModel) -> dict[str, Any]:
    fields, name = await asyncio.to_thread(in_full, model), shown(model.name)
    modelfile = fields["modelfile"].replace(model.name, name, 1)
    hidden = {"files": [], "source": without_paths(fields["source"]), "modelfile": modelfile}
    return _public(fields) | hidden


def _public(fields: dict[str, Any]) -> dict[str, Any]:
    problem = fields["problem"] and without_paths(fields["problem"])
    return fields | {"name": shown(fields["name"]), "problem": problem}


def _reported(task: Callable[[Progress], Awaitable[object]]) -> Stream:
    async def work(write: Write) -> None:
        write(line(await task(paced(lambda step: write(line({"step": step}))))))

    return lines(work)
