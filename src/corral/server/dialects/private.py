"""Routes for Corral's own console. They may change with any release."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import asdict
from functools import partial
from typing import Any

from starlette.responses import Response

from corral.core.progress import silent
from corral.core.tasks import threaded, watched
from corral.planner.hardware import free_ram_bytes, total_ram_bytes
from corral.server.console import inventory
from corral.server.http.bodies import Body
from corral.server.http.dialect import NDJSON, Call, Dialect, Stream, Write, json_response, line
from corral.server.http.problems import Problem, without_paths
from corral.server.service import shown


def _error(problem: Problem) -> dict[str, Any]:
    fields = {"error": problem.message, "kind": type(error := problem.error).__name__}
    details = ("parameter", "tokens", "limit", "text")
    return fields | {name: getattr(error, name) for name in details if hasattr(error, name)}


def error_response(problem: Problem) -> Response:
    return json_response(_error(problem), problem.status)


def lines(work: Callable[[Write], Coroutine[Any, Any, object]]) -> Stream:
    return Stream(work, lambda problem: line(_error(problem)), NDJSON, lambda: b"\n")


dialect = Dialect("private", error_response)


class LoadBody(Body):
    model: str | None = None


class FitBody(Body):
    model: str


@dialect.route("POST", "/_corral/load", right="use")
async def load(call: Call, body: LoadBody) -> dict[str, Any]:
    """The model's worker, once it is loaded."""
    runtime, spec = call.service.runtime, call.service.find(body.model)
    context, worker = (await runtime.load(spec)).context, runtime.status().of(spec)
    return (asdict(worker) if worker else {}) | {"model": shown(spec.name), "context": context}


@dialect.route("POST", "/_corral/fit", right="manage", local=True)
async def fit(call: Call, body: FitBody) -> dict[str, Any]:
    """How a model would load, before it is pulled."""
    plan = partial(call.service.runtime.sizing.fit, body.model, {}, paths=False)
    found = await watched(plan, silent)
    return asdict(found) | {"reason": found.reason and without_paths(found.reason)}


@dialect.route("GET", "/_corral/status", right="use", local=True)
async def status(call: Call) -> dict[str, Any]:
    """What this machine is doing. The console asks every second."""
    service = call.service
    return {
        "loaded": inventory.loaded(service),
        "may_manage": service.caller.is_owner,
        "pulls": service.pulls.listed() if service.caller.is_owner else [],
        "notices": service.notices.recent(service.caller.id),
        "troubles": service.troubles(),
        "queued": service.runtime.intake.queued,
        "tokens": service.metrics.totals(service.caller.id),
        "ram": {"total_bytes": total_ram_bytes(), "free_bytes": free_ram_bytes()},
    }


@dialect.route("GET", "/_corral/models", right="use")
@threaded
def models(call: Call) -> list[dict[str, Any]]:
    """The models, the default one first and the damaged ones last."""
    return inventory.stored(call.service)
