"""Docker Model Runner. Its inference routes are OpenAI's and Anthropic's, under `/engines`."""

from __future__ import annotations

import html
import json
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, ClassVar

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

import corral
from corral.core.configuration.settings import Duration
from corral.core.errors import InvalidRequest, ModelNotFound, Unsupported
from corral.core.types.sampling import Integer
from corral.core.util.progress import Progress, Update
from corral.core.util.tasks import threaded
from corral.core.util.units import format_bytes
from corral.server.dialects.openai import models as openai_models
from corral.server.http.bodies import Body, Neutral
from corral.server.http.dialect import Call, Dialect, Stream, Write, json_response
from corral.server.http.problems import HttpError
from corral.server.progress import paced
from corral.server.service import Service, shown, tagged
from corral.store.local.files import used_bytes
from corral.store.local.package import Package
from corral.store.model import LocalModel

_BACKEND = "llama.cpp"
_MODES = {"generate": "completion", "embed": "embedding", "rerank": "reranking"}

dialect = Dialect(
    "Docker Model Runner", lambda problem: PlainTextResponse(problem.message + "\n", problem.status)
)


def _engines(path: str) -> tuple[str, str]:
    return f"/engines{path}", f"/engines/{_BACKEND}{path}"


class PullBody(Body):
    ONLY: ClassVar[Neutral] = {"bearer-token": ("",)}

    reference: str = Field(alias="from")


class RepackageBody(Body):
    target: str
    context_size: Integer = Field(default=0, ge=0, le=2**24)


class UnloadBody(Body):
    IGNORED = frozenset({"backend"})

    all: bool = False
    models: list[str] = Field(default_factory=list)


class Speculation(Body):
    IGNORED = frozenset({"num_tokens", "min_acceptance_rate"})

    draft_model: str = ""


class Tuning(Body):
    ONLY: ClassVar[Neutral] = {"reasoning-budget": (-1,)}


class ConfigureBody(Body):
    IGNORED = frozenset({"mode"})
    # Flags for the engine could name any file, so only typed settings are taken.
    ONLY: ClassVar[Neutral] = {"runtime-flags": ([],), "raw-runtime-flags": ("",)}

    model: str
    context_size: Integer = Field(default=-1, alias="context-size")
    keep_alive: Duration | None = None
    speculative: Speculation | None = None
    llamacpp: Tuning | None = None


class PreloadBody(Body):
    """The rest of the body is never run."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = None


@dialect.route("GET", "/models", right="use")
@threaded
def models(call: Call) -> list[dict[str, Any]]:
    """List the models."""
    return [_entry(same) for same in _by_id(call.service).values()]


@dialect.route("GET", "/models/{name:path}", right="use")
@threaded
def model(call: Call) -> dict[str, Any]:
    """Describe a model, named or given by its id."""
    if call.http.query_params.get("remote") == "true":
        raise Unsupported("remote is not supported. Use: corral fit", "remote")
    if call.http.path_params["name"].endswith("/export"):
        raise Unsupported("export is not supported. Push the model to a registry.")
    found = _named(call)[0]
    return _entry(_by_id(call.service).get(found.digest, [found]))


@dialect.route("POST", "/models/create", right="manage", local=True)
async def pull(call: Call, body: PullBody) -> Stream:
    """Fetch a model, with progress."""
    runtime = call.service.runtime
    call.service.check_overwrite(body.reference)
    return _reported(
        call, "pull", lambda report: runtime.models.pull(body.reference, report, paths=False)
    )


@dialect.route("POST", "/models/{name:path}/push", right="destroy", local=True)
async def push(call: Call) -> Stream:
    """Send a model to the registry in its name, with progress."""
    found = (await threaded(_named)(call))[0]
    return _reported(call, "push", lambda progress: call.service.push(found, progress))


@dialect.route("POST", "/models/{name:path}/tag", right="manage", local=True)
async def tag(call: Call) -> Response:
    """Give a model the further name `repo:tag`, from the query."""
    query = call.http.query_params
    if not query.get("repo") or not query.get("tag"):
        raise InvalidRequest("The query needs both repo and tag.")
    found = await threaded(_named)(call)
    await call.service.copy(found[0], target := f"{query['repo']}:{query['tag']}")
    return json_response({"message": f"Tagged as {target}", "target": target}, 201)


@dialect.route("POST", "/models/{name:path}/repackage", right="manage", local=True)
async def repackage(call: Call, body: RepackageBody) -> Response:
    """Copy a model, with another starting context."""
    package = Package(context=body.context_size)
    found = await threaded(_named)(call)
    made = await call.service.copy(found[0], body.target, package)
    fields = {"message": f"Repackaged as {body.target}", "target": body.target}
    return json_response(fields | {"id": f"sha256:{made.digest}"}, 201)


@dialect.route("DELETE", "/models/purge", right="destroy", local=True)
async def purge(call: Call) -> Response:
    """Remove every model."""
    await call.service.remove(*await threaded(call.service.runtime.store.models)(damaged=True))
    return Response()


@dialect.route("DELETE", "/models/{name:path}", right="destroy", local=True)
async def delete(call: Call) -> list[dict[str, str]]:
    """Remove a name, or with `force=true` all names of an id."""
    found = await threaded(_named)(call)
    if len(found) > 1 and call.http.query_params.get("force") != "true":
        raise HttpError(409, "That id has several names. Remove one of them, or use force.")
    await call.service.remove(*[call.service.stored(shown(each.name)) for each in found])
    actions = [{"Untagged": tagged(each.name)} for each in found]
    is_gone = found[0].digest not in await threaded(_by_id)(call.service)
    return actions + [{"Deleted": f"sha256:{found[0].digest}"}] * is_gone


def _is_archive(http: Request) -> bool:
    return "tar" in http.headers.get("content-type", "")


@dialect.route("POST", "/models/load", right="manage", when=_is_archive, local=True)
async def load_archive(call: Call) -> None:
    """A tar archive is refused."""
    raise Unsupported("Loading a tar archive is not supported. Use: corral import")


@dialect.route("GET", *_engines("/v1/models"), right="use")
@threaded
def engine_models(call: Call) -> dict[str, Any]:
    """List the models in OpenAI's shape."""
    data = [openai_models.entry(each) | {"dmr": _config(each)} for each in call.service.models()]
    return {"object": "list", "data": data}


def _only_preloads(http: Request) -> bool:
    return http.headers.get("x-preload-only") == "true"


@dialect.route("POST", "/v1/chat/completions", "/v1/completions", right="use", when=_only_preloads)
@dialect.route("POST", "/v1/embeddings", right="use", when=_only_preloads)
async def preload(call: Call, body: PreloadBody) -> Response:
    """With the header `X-Preload-Only: true`, only load the model."""
    await call.service.runtime.load(call.service.find(body.model))
    return Response()


@dialect.route("POST", *_engines("/_configure"), right="manage", local=True)
async def configure(call: Call, body: ConfigureBody) -> Response:
    """Set a model's context, keep-alive and draft model until the server stops, and load it."""
    service, draft = call.service, body.speculative and body.speculative.draft_model
    given = {
        "ctx": body.context_size if body.context_size > 0 else None,
        "keep_alive": body.keep_alive,
        "draft": service.model(draft).name if draft else None,
    }
    settings = {key: value for key, value in given.items() if value is not None}
    service.configured[service.find(body.model, settings).name] = settings
    service.load_later(service.find(body.model))
    return Response(status_code=202)


@dialect.route("GET", "/engines/_configure", right="use", local=True)
@threaded
def configurations(call: Call) -> list[dict[str, Any]]:
    """What `_configure` has set."""
    service, wanted = call.service, call.http.query_params.get("model")
    listed = []
    for each in [service.model(wanted)] if wanted else service.models():
        if (settings := service.configured.get(each.name)) is not None:
            config = {"context-size": settings.get("ctx"), "keep_alive": _stay(settings)}
            if draft := settings.get("draft"):
                config["speculative"] = {"draft_model": shown(draft)}
            fields = {
                "Backend": _BACKEND,
                "Model": tagged(each.name),
                "ModelID": f"sha256:{each.digest}",
            }
            given = {key: value for key, value in config.items() if value}
            listed.append(fields | {"Mode": _mode(each), "Config": given})
    return listed


@dialect.route("GET", "/engines/status", right="use")
async def status(call: Call) -> dict[str, str]:
    """Whether the engine runs."""
    troubles = call.service.troubles()
    running = f"Running: Corral {corral.__version__}"
    return {_BACKEND: f"Error: {' '.join(troubles)}" if troubles else running}


@dialect.route("GET", "/engines/ps", right="use", local=True)
async def ps(call: Call) -> list[dict[str, Any]]:
    """List the loaded models."""
    started = time.time() - time.monotonic()
    return [
        {
            "backend_name": _BACKEND,
            "model_name": shown(loaded.spec.name),
            "mode": _mode(loaded.spec.model),
            "last_used": datetime.fromtimestamp(started + loaded.last_used, UTC),
            "in_use": loaded.in_use,
            "keep_alive": _stay(vars(loaded.spec.settings)),
        }
        for loaded in call.service.runtime.status().models
    ]


@dialect.route("GET", "/engines/df", right="use", local=True)
@threaded
def df(call: Call) -> dict[str, int]:
    """The disk space of the models and the engines."""
    runtime = call.service.runtime
    engines = used_bytes(runtime.config.home / "engines")
    return {"models_disk_usage": runtime.store.used_bytes(), "default_backend_disk_usage": engines}


@dialect.route("POST", "/engines/unload", right="manage", local=True)
async def unload(call: Call, body: UnloadBody) -> dict[str, int]:
    """Unload those of the named models, or of all, that are idle."""
    named = {call.service.model(name).name for name in set(body.models)}
    idle = [
        loaded.spec.name for loaded in call.service.runtime.status().models if not loaded.in_use
    ]
    chosen = [name for name in idle if body.all or name in named]
    for name in chosen:
        await call.service.runtime.unload(name)
    return {"unloaded_runners": len(chosen)}


@dialect.route("GET", "/version", right="use")
async def version(call: Call) -> dict[str, str]:
    """Corral's version."""
    return {"version": corral.__version__}


def _reported(call: Call, mode: str, task: Callable[[Progress], Awaitable[object]]) -> Stream:
    is_json = call.http.headers.get("accept") == "application/json"
    totals: dict[str, int] = {}

    def encode(kind: str, message: str, **fields: Any) -> bytes:
        text = json.dumps({"type": kind, "message": message, "mode": mode, **fields})
        return f"{text if is_json else html.escape(text)}\n".encode()

    async def work(write: Write) -> None:
        def show(update: Update) -> None:
            # Nothing is written before the transfer starts, so an unknown model is still a 404.
            if update.unit == "bytes" and update.total:
                totals[update.label] = update.total
                own_id = f"sha256:{update.sha256}" if update.sha256 else update.label
                layer = {"id": own_id, "size": update.total, "current": update.done}
                write(encode("progress", update.label, total=sum(totals.values()), layer=layer))

        await task(paced(show))
        write(encode("success", f"Model {mode}ed successfully"))

    return Stream(
        work,
        lambda problem: encode("error", problem.message),
        "application/json" if is_json else "text/plain; charset=utf-8",
        lambda: b"\n",
    )


def _by_id(service: Service) -> dict[str, list[LocalModel]]:
    groups: dict[str, list[LocalModel]] = {}
    for each in service.models():
        groups.setdefault(each.digest, []).append(each)
    return groups


def _named(call: Call) -> list[LocalModel]:
    """One model for a name, and all that share it for an id."""
    name = call.http.path_params["name"]
    start, groups = name.removeprefix("sha256:"), _by_id(call.service)
    if len(start) >= 12 and (same := [g for id, g in groups.items() if id.startswith(start)]):
        return same[0]
    try:
        return [call.service.model(name)]
    except ModelNotFound:
        # To Docker, a bare name is in the namespace ai.
        if "/" in name or not (found := call.service.runtime.store.find(f"ai/{name}", paths=False)):
            raise
        return [found]


def _mode(model: LocalModel) -> str:
    return _MODES[model.summary().abilities[0]]


def _stay(settings: dict[str, Any]) -> str | None:
    if (seconds := settings.get("keep_alive")) is None:
        return None
    return "-1" if seconds > 1e9 else f"{seconds:.0f}s"


def _config(model: LocalModel) -> dict[str, Any]:
    summary = model.summary()
    return {
        "format": "gguf",
        "quantization": summary.quantisation,
        "parameters": summary.parameter_size,
        "architecture": summary.architecture,
        "size": format_bytes(model.size_bytes),
        "context_size": model.package.context or summary.trained_context,
        "context_window": summary.trained_context,
    }


def _entry(same: list[LocalModel]) -> dict[str, Any]:
    first = same[0]
    fields = {"id": f"sha256:{first.digest}", "tags": [tagged(each.name) for each in same]}
    return fields | {"created": int(first.modified), "config": _config(first)}
