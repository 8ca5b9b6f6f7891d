"""The routes behind `corral --server`, some of which the console uses too."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from pydantic import Field

from corral.core.util.progress import Progress, silent
from corral.core.util.tasks import run_cancellable, threaded
from corral.library.descriptions import in_full
from corral.runtime.models.search import search
from corral.runtime.models.suggestions import Suggestion, suggest
from corral.server.console import inventory
from corral.server.dialects.private.wire import NamedBody, dialect, lines
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call, Stream, Write, line
from corral.server.http.problems import without_paths
from corral.server.progress import paced
from corral.server.service import shown
from corral.store.model import LocalModel
from corral.store.sources.leftovers import leftovers_of
from corral.store.sources.search import MOST_RESULTS


class PullBody(NamedBody):
    force: bool = False
    plain_http: bool = False


class PushBody(NamedBody):
    destination: str | None = None
    plain_http: bool = False


class FitBody(NamedBody):
    ctx: int | str | None = None
    slots: int | None = None


class NamesBody(Body):
    models: list[str] = Field(fail_fast=True)


class SearchBody(Body):
    words: str
    limit: int = Field(ge=1, le=MOST_RESULTS)


@dialect.route("GET", "/_corral/models", right="use")
@threaded
def models(call: Call) -> list[dict[str, Any]]:
    """The models, the default one first and the damaged ones last."""
    return inventory.stored(call.service)


@dialect.route("POST", "/_corral/show", right="use")
async def show(call: Call, body: NamedBody) -> dict[str, Any]:
    """`corral show`."""
    return await _described(call.service.model(body.model))


@dialect.route("POST", "/_corral/pull", right="manage", local=True)
async def pull(call: Call, body: PullBody) -> Stream:
    """`corral pull`."""
    call.service.check_overwrite(body.model)
    options = body.model_dump(include={"force", "plain_http"})

    async def task(progress: Progress) -> dict[str, Any]:
        model = await call.service.runtime.models.pull(body.model, progress, paths=False, **options)
        return await _described(model)

    return _reported(task)


@dialect.route("POST", "/_corral/push", right="destroy", local=True)
async def push(call: Call, body: PushBody) -> Stream:
    """`corral push`."""
    model, store = call.service.model(body.model), call.service.runtime.store
    name = body.destination or shown(model.name)
    send = partial(store.push, model, name, plain_http=body.plain_http)

    async def task(progress: Progress) -> dict[str, Any]:
        return {"digest": await run_cancellable(lambda report: send(progress=report), progress)}

    return _reported(task)


@dialect.route("POST", "/_corral/remove", right="destroy", local=True)
async def remove(call: Call, body: NamesBody) -> dict[str, str]:
    """`corral rm`, and what each leaves behind. One unknown name leaves all of them in place."""
    models = {model.name: model for model in map(call.service.stored, body.models)}
    await call.service.remove(*models.values())
    return {name: await asyncio.to_thread(leftovers_of, model) for name, model in models.items()}


@dialect.route("POST", "/_corral/fit", right="manage", local=True)
async def fit(call: Call, body: FitBody) -> dict[str, Any]:
    """`corral fit`."""
    settings, sizing = body.model_dump(include={"ctx", "slots"}), call.service.runtime.sizing
    found = await run_cancellable(partial(sizing.fit, body.model, settings, paths=False), silent)
    return asdict(found) | {"reason": found.reason and without_paths(found.reason)}


@dialect.route("POST", "/_corral/search", right="manage", local=True)
async def search_hub(call: Call, body: SearchBody) -> list[Any]:
    """`corral search`."""
    return await run_cancellable(
        partial(search, call.service.runtime.sizing, body.words, body.limit), silent
    )


@dialect.route("GET", "/_corral/suggestions", right="manage", local=True)
async def suggestions(call: Call) -> list[Suggestion]:
    """Good models for this machine, by job."""
    return await asyncio.to_thread(suggest, call.service.runtime.sizing)


async def _described(model: LocalModel) -> dict[str, Any]:
    fields, name = await asyncio.to_thread(in_full, model), shown(model.name)
    modelfile = fields["modelfile"].replace(model.name, name, 1)
    hidden = {"files": [], "source": without_paths(fields["source"]), "modelfile": modelfile}
    problem = fields["problem"] and without_paths(fields["problem"])
    return fields | hidden | {"name": name, "problem": problem}


def _reported(task: Callable[[Progress], Awaitable[object]]) -> Stream:
    async def work(write: Write) -> None:
        write(line(await task(paced(lambda step: write(line({"step": step}))))))

    return lines(work)
