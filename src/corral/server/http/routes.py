"""Finds the route for a request, among those of all dialects."""

from __future__ import annotations

import re

from starlette.requests import Request
from starlette.routing import compile_path

from corral.server.dialects import (
    anthropic,
    docker,
    llama,
    ollama,
    openai,
    operations,
    private,
    tgi,
)
from corral.server.http.dialect import Dialect, Route
from corral.server.http.problems import HttpError

DIALECTS = [
    module.dialect for module in (openai, anthropic, ollama, tgi, docker, llama, operations)
]
# Where routes collide, the one with a test is asked first.
ROUTES = sorted(
    (route for dialect in (*DIALECTS, private.dialect) for route in dialect.routes),
    key=lambda route: not (route.when or route.having),
)

_SOCKET_PREFIX = "/exp/vDD4.40"
_ALIAS = re.compile(r"^/(?:engines(?:/llama\.cpp)?|anthropic)(?=/v1/|/rerank$)")
_FIXED: dict[str, list[Route]] = {}
_PATTERNS: list[tuple[re.Pattern[str], Route]] = []
for _route in ROUTES:
    if "{" in _route.path:
        _PATTERNS.append((compile_path(_route.path)[0], _route))
    else:
        _FIXED.setdefault(_route.path, []).append(_route)


def match(http: Request) -> list[Route]:
    """The routes that may be meant. If there are several, the body decides."""
    path = http.scope["path"].removeprefix(_SOCKET_PREFIX).rstrip("/") or "/"
    found = _at(path) or _at(_ALIAS.sub("", path))
    if not found:
        raise HttpError(404, f"Corral has no route {path[:200]}. /openapi.json lists its routes.")
    methods = {route.method for route, _ in found}
    method = "GET" if http.method == "HEAD" and "HEAD" not in methods else http.method
    chosen: list[Route] = []
    for route, parameters in found:
        if route.method == method and (not route.when or route.when(http)):
            http.scope["path_params"] = parameters
            chosen.append(route)
            if not route.having:
                return chosen
    raise HttpError(405, f"{path[:200]} takes {', '.join(sorted(methods))}, not {http.method}.")


def dialect_of(http: Request, route: Route | None = None) -> Dialect:
    """Whose shape an error should have, even where no route matches."""
    # Corral's own client uses public routes too.
    if "x-corral-client" in http.headers:
        return private.dialect
    try:
        return (route or match(http)[-1]).dialect
    except HttpError:
        path = http.scope["path"]
        if "anthropic-version" in http.headers or "/v1/messages" in path:
            return anthropic.dialect
        return ollama.dialect if path.startswith("/api/") else openai.dialect


def _at(path: str) -> list[tuple[Route, dict[str, str]]]:
    found: list[tuple[Route, dict[str, str]]] = [(route, {}) for route in _FIXED.get(path, ())]
    matches = ((route, pattern.match(path)) for pattern, route in _PATTERNS)
    return found + [(route, hit.groupdict()) for route, hit in matches if hit]
