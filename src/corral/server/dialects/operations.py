"""Corral's own routes, for those who operate it."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from corral.server.dialects.openai.wire import error_response
from corral.server.http.dialect import Call, Dialect, json_response
from corral.server.http.openapi import describe
from corral.server.http.problems import HttpError

_DOCKERS_PORT = ":12434"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_POLICY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)

dialect = Dialect("Corral", error_response)


def _is_browsers(http: Request) -> bool:
    return "text/html" in http.headers.get("accept", "")


@dialect.route("GET", "/", right="none", when=_is_browsers)
@dialect.route("GET", "/console/{file}", right="none")
async def console(call: Call) -> Response:
    """The web console, for a request that accepts HTML."""
    name = call.http.path_params.get("file", "index.html")
    if name not in (files := _console_files()):
        raise HttpError(404, "The console has no such file.")
    headers = {"content-security-policy": _POLICY, "cache-control": "no-cache", "vary": "Accept"}
    return Response(files[name], headers=headers, media_type=_MEDIA_TYPES[name.split(".")[-1]])


@dialect.route("GET", "/", right="none")
async def greeting(call: Call) -> Response:
    """The words that Ollama's clients look for, or on port 12434 those of Docker's."""
    is_dockers = call.http.headers.get("host", "").endswith(_DOCKERS_PORT)
    return PlainTextResponse(f"{'Docker Model Runner' if is_dockers else 'Ollama'} is running")


@dialect.route("GET", "/health", "/v1/health", "/ping", right="none")
async def health(call: Call) -> Response:
    """200, or 503 while a worker hangs or keeps crashing, and during a shutdown."""
    if call.service.runtime.admissions.closed:
        return json_response({"status": "shutting down"}, 503)
    if troubles := call.service.troubles():
        shown = {"troubles": troubles} if call.service.caller.is_owner else {}
        return json_response({"status": "degraded", **shown}, 503)
    return json_response({"status": "ok"})


@dialect.route("GET", "/metrics", right="manage", local=True)
async def metrics(call: Call) -> Response:
    """Metrics for Prometheus."""
    return Response(generate_latest(call.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@dialect.route("GET", "/openapi.json", right="use")
async def openapi(call: Call) -> dict[str, Any]:
    """This document."""
    return describe([route for each in call.dialects for route in each.routes])


@functools.cache
def _console_files() -> dict[str, bytes]:
    folder = resources.files("corral.server") / "console" / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir()}
