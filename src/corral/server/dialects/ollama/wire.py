"""The shapes that Ollama's routes share."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response

from corral.core.errors import ModelNotFound, Unsupported
from corral.server.http.dialect import NDJSON, Dialect, Stream, Write, json_response, line
from corral.server.http.problems import Problem


def _error(problem: Problem) -> dict[str, str]:
    """Clients look for Ollama's own words in these two."""
    error, message = problem.error, problem.message
    if isinstance(error, Unsupported) and error.parameter == "reasoning":
        message = "This model does not support thinking."
    elif isinstance(error, ModelNotFound) and "not found" not in message:
        message = f"model not found: {message}"
    return {"error": message}


def _error_response(problem: Problem) -> Response:
    return json_response(_error(problem), problem.status)


dialect = Dialect("Ollama", _error_response)


def lines(
    work: Callable[[Write], Coroutine[Any, Any, None]], idle: Callable[[], dict[str, Any]]
) -> Stream:
    """This format has no comments, so a heartbeat is `idle`, an object that adds nothing."""
    return Stream(
        work,
        lambda problem: line(_error(problem)),
        NDJSON,
        lambda: line(idle()),
        lambda notices: line(idle() | {"notices": notices}),
    )
