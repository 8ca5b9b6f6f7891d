"""The shapes that the private routes share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response

import corral
from corral.server.http.bodies import Body
from corral.server.http.dialect import NDJSON, Dialect, Stream, Write, json_response, line
from corral.server.http.problems import HttpError, Problem


def _error(problem: Problem) -> dict[str, Any]:
    """With all that the library needs to raise it again."""
    error = problem.error
    public = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in corral.__all__)
    kind = None if isinstance(error, HttpError) else next(public, None)
    fields = {"error": problem.message, "kind": kind}
    details = ("parameter", "tokens", "limit", "text")
    return fields | {name: getattr(error, name) for name in details if hasattr(error, name)}


def _error_response(problem: Problem) -> Response:
    return json_response(_error(problem), problem.status)


def lines(work: Callable[[Write], Coroutine[Any, Any, object]]) -> Stream:
    return Stream(
        work,
        lambda problem: line(_error(problem)),
        NDJSON,
        lambda: b"\n",
        lambda notices: line({"notices": notices}),
    )


dialect = Dialect("private", _error_response)


class NamedBody(Body):
    model: str
