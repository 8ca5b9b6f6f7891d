"""What all dialects share: reading a body, streaming, and noticing that the client has left."""

from __future__ import annotations

import asyncio
import inspect
import typing
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import orjson
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, model_validator
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from corral.core.units import MIB, format_bytes
from corral.core.validation import validated
from corral.runtime.streams import batches
from corral.server.problems import HttpError, Problem
from corral.server.service import Service

Write: TypeAlias = Callable[[bytes], None]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

_MAX_BODY_BYTES = 96 * MIB


class Body(BaseModel):
    """A request's JSON. An unknown field is refused by name, and a null is an absent field."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True, slots=True)
class Call:
    http: Request
    service: Service


@dataclass(frozen=True, slots=True)
class Stream:
    """A streamed answer. A failure before its first write is an ordinary error response."""

    work: Callable[[Write], Coroutine[Any, Any, object]]
    error_event: Callable[[Problem], bytes]
    media_type: str = "text/event-stream"


def sse(data: object) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def json_response(content: object, status: int = 200) -> Response:
    return Response(
        orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY),
        status,
        media_type="application/json",
    )


class Dialect:
    def __init__(self, name: str, error_response: Callable[[Problem], Response]) -> None:
        self.router = APIRouter(tags=[name])
        self.error_response = error_response

    def route(self, method: str, *paths: str) -> Callable[[Handler], Handler]:
        """Register `handler(call)` or `handler(call, body: SomeBody)`. It returns JSON data, a
        `Response` or a `Stream`."""

        def register(handler: Handler) -> Handler:
            shape = typing.get_type_hints(handler).get("body")

            async def answer(request: Request) -> Response:
                return _Answer(self, handler, shape, Call(request, request.app.state.service))

            for path in paths:
                self.router.add_api_route(
                    path,
                    answer,
                    methods=[method],
                    name=handler.__name__,
                    description=inspect.getdoc(handler),
                )
            return handler

        return register


class _Answer(Response):
    """Runs a handler for as long as its client is there."""

    def __init__(
        self,
        dialect: Dialect,
        handler: Callable[..., Awaitable[Any]],
        shape: type[Body] | None,
        call: Call,
    ) -> None:
        super().__init__()
        self._dialect, self._handler, self._shape, self._call = dialect, handler, shape, call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = (
                [validated(self._shape, await _read_json(self._call.http))] if self._shape else []
            )
        except ClientDisconnect:
            return
        except Exception as error:
            await self._dialect.error_response(Problem.of(error))(scope, receive, send)
            return
        answering = asyncio.create_task(self._answer(body, scope, receive, send))
        leaving = asyncio.create_task(_disconnect(receive))
        leaving.add_done_callback(lambda _: answering.cancel())
        try:
            await asyncio.wait([answering])
            if not answering.cancelled():
                answering.result()
        finally:
            leaving.cancel()

    async def _answer(self, body: list[Body], scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self._handler(self._call, *body)
            if isinstance(result, Stream):
                await _send_stream(result, send)
                return
        except Exception as error:
            result = self._dialect.error_response(Problem.of(error))
        response = result if isinstance(result, Response) else json_response(result)
        await response(scope, receive, send)


async def _read_json(request: Request) -> dict[str, Any]:
    content = bytearray()
    async for block in request.stream():
        content += block
        if len(content) > _MAX_BODY_BYTES:
            raise HttpError(413, f"The request's body is over {format_bytes(_MAX_BODY_BYTES)}.")
    try:
        fields = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise HttpError(400, "The request's body should be a JSON object.")
    return fields


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_stream(stream: Stream, send: Send) -> None:
    started, ending = False, b""
    try:
        async with aclosing(batches(stream.work)) as written:
            async for batch in written:
                if not started:
                    started = True
                    headers = [
                        (b"content-type", stream.media_type.encode()),
                        (b"cache-control", b"no-cache"),
                        (b"x-accel-buffering", b"no"),
                    ]
                    await send({"type": "http.response.start", "status": 200, "headers": headers})
                await send(
                    {"type": "http.response.body", "body": b"".join(batch), "more_body": True}
                )
    except Exception as error:
        if not started:
            raise
        ending = stream.error_event(Problem.of(error))
    await send({"type": "http.response.body", "body": ending})
