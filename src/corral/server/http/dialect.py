"""What a dialect is made of: routes, an error shape, and the ways in which a route can answer."""

from __future__ import annotations

import typing
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import orjson
from starlette.requests import Request
from starlette.responses import Response

from corral.core.util.tasks import in_named_thread
from corral.server.http.bodies import Body
from corral.server.http.problems import Problem
from corral.server.rights import Right
from corral.server.service import Service

Write: TypeAlias = Callable[[bytes], None]
T = TypeVar("T")
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

# A smaller body is read in less time than a thread takes to answer.
SMALL_BYTES = 32 * 1024
NDJSON = "application/x-ndjson"
_SSE = "text/event-stream"


@dataclass(frozen=True, slots=True)
class Call:
    http: Request
    service: Service
    dialects: Sequence[Dialect]
    """The public ones that this server speaks."""
    headers: dict[str, str] = field(default_factory=dict)
    """Added to the response."""

    async def work(self, build: Callable[[], T]) -> T:
        """For work that grows with the body, which leaves the event loop unless that is small."""
        length = self.http.headers.get("content-length", "")
        is_small = length.isdecimal() and int(length) < SMALL_BYTES
        return build() if is_small else await in_named_thread("bodies", build)


@dataclass(frozen=True, slots=True)
class Stream:
    """A streamed answer. A failure before its first write is an ordinary error response."""

    work: Callable[[Write], Coroutine[Any, Any, object]]
    error_event: Callable[[Problem], bytes]
    media_type: str = _SSE
    heartbeat: Callable[[], bytes] = lambda: b": keep-alive\n\n"
    """What clients skip. It is sent during a silence, so that no proxy gives up."""
    late_notices: Callable[[list[str]], bytes] | None = None
    """What clients skip, for notices that come after the headers. Server-sent events need none."""

    def telling(self, notices: list[str]) -> bytes:
        if self.late_notices:
            return self.late_notices(notices)
        return b": notices " + dumps(notices) + b"\n\n" if self.media_type == _SSE else b""


@dataclass(frozen=True, slots=True)
class Route:
    dialect: Dialect
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    shape: type[Body] | None
    right: Right
    when: Callable[[Request], bool] | None = None
    """Of routes that collide, this one takes the requests whose headers pass this test."""
    having: str | None = None
    """Of routes that collide, this one takes the bodies with this field."""
    local: bool = False
    """It is about one machine's store or memory, so a cluster refuses it."""
    uploads: bool = False
    """The handler reads the body itself."""


class Dialect:
    def __init__(self, name: str, error_response: Callable[[Problem], Response]) -> None:
        self.name = name
        self.routes: list[Route] = []
        self._error_response = error_response

    def route(
        self, method: str, *paths: str, right: Right, **traits: Any
    ) -> Callable[[Handler], Handler]:
        """Register `handler(call)` or `handler(call, body: SomeBody)`. It returns JSON data, a
        `Response` or a `Stream`. `traits` are fields of `Route`."""

        def register(handler: Handler) -> Handler:
            shape = typing.get_type_hints(handler).get("body")
            self.routes += [
                Route(self, method, path, handler, shape, right, **traits) for path in paths
            ]
            return handler

        return register

    def refuse(self, problem: Problem) -> Response:
        response = self._error_response(problem)
        response.headers.update(problem.headers)
        return response


def dumps(data: object) -> bytes:
    return orjson.dumps(data, option=orjson.OPT_SERIALIZE_NUMPY)


def sse(data: object) -> bytes:
    return b"data: " + dumps(data) + b"\n\n"


def named_sse(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + sse({"type": kind, **fields})


def line(data: object) -> bytes:
    return dumps(data) + b"\n"


def json_response(content: object, status: int = 200) -> Response:
    return Response(dumps(content), status, media_type="application/json")
