"""The ASGI application: reads a request, and runs its handler for as long as the client stays."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from corral.core.checks.notices import Notices, collecting
from corral.core.util.streams import batches
from corral.server.http import routes
from corral.server.http.bodies import Body, Caching
from corral.server.http.dialect import Call, Route, Stream, Write
from corral.server.http.json_response import JsonResponse
from corral.server.http.reading import as_body, read_fields
from corral.server.notices import Unsent, as_headers, is_strict
from corral.server.service import Service

# The key under which a stream's first ASGI message carries its `error_event`.
ERROR_EVENT = "corral.error_event"


class App:
    """It trusts its callers, so it belongs behind a `Guard`."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with collecting(Notices()) as notices:
            await self._exchange(scope, receive, send, notices)

    async def _exchange(self, scope: Scope, receive: Receive, send: Send, notices: Notices) -> None:
        service = self._service.for_caller(scope.get("caller", self._service.caller))
        call, route = Call(Request(scope, receive), service, routes.DIALECTS), None

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                label = route.path if route else "unknown"
                self._service.metrics.requests.labels(label, message["status"]).inc()
            await send(message)

        try:
            *others, route = routes.match(call.http)
            # The private routes stand in for the library.
            is_private = route.dialect not in routes.DIALECTS
            notices.strict = is_private or is_strict(
                call.http.headers, call.service.settings.strict
            )
            body = []
            if route.shape:
                fields = await read_fields(call.http, self._service.settings)
                route = next((other for other in others if other.having in fields), route)
                body.append(await as_body(route, fields))
        except ClientDisconnect:
            return
        except Exception as error:
            dialect = routes.dialect_of(call.http, route)
            await dialect.refuse(self._service.problem(error))(scope, receive, counted)
            return
        if body and isinstance(wishes := body[0], Caching):
            caller = replace(service.caller, cache=wishes.cache, cache_salt=wishes.cache_salt)
            call = replace(call, service=service.for_caller(caller))
        unsent = service.notices.unsent(service.caller.id, route.path, notices)
        answering = self._answer(route, call, body, unsent, counted)
        await (answering if route.uploads else while_connected(answering, receive))

    async def _answer(
        self, route: Route, call: Call, body: list[Body], unsent: Unsent, send: Send
    ) -> None:
        try:
            result = await route.handler(call, *body)
            if isinstance(result, Stream):
                await self._stream(result, call, unsent, send)
                return
            response = result if isinstance(result, Response) else await JsonResponse.of(result)
            response.headers.update(as_headers(unsent()))
        except ClientDisconnect:
            return
        except Exception as error:
            problem = await self._service.problem_with_hint(error)
            response = routes.dialect_of(call.http, route).refuse(problem)
        response.headers.update(call.headers)
        await response(call.http.scope, call.http.receive, send)

    async def _stream(self, stream: Stream, call: Call, unsent: Unsent, send: Send) -> None:
        started, ending = False, b""
        beating = _with_heartbeat(stream, self._service.settings.heartbeat)
        try:
            async with aclosing(batches(beating.work)) as written:
                async for batch in written:
                    if not started:
                        started = True
                        call.headers.update(as_headers(unsent()))
                        await send(_opening(stream, call))
                    # A heartbeat can open the stream while the model still loads.
                    late = unsent()
                    content = (stream.telling(late) if late else b"") + b"".join(batch)
                    await send({"type": "http.response.body", "body": content, "more_body": True})
        except Exception as error:
            if not started:
                raise
            ending = stream.error_event(self._service.problem(error))
        await send({"type": "http.response.body", "body": ending})


async def while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client leaves. The body must have been read."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(disconnect())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        await asyncio.wait([working])
        if not working.cancelled():
            working.result()
    finally:
        leaving.cancel()
        working.cancel()


def _opening(stream: Stream, call: Call) -> Message:
    headers = call.headers | {
        "content-type": stream.media_type,
        "cache-control": "no-cache",
        "x-accel-buffering": "no",
    }
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    return {
        "type": "http.response.start",
        "status": 200,
        "headers": encoded,
        ERROR_EVENT: stream.error_event,
    }


def _with_heartbeat(stream: Stream, seconds: float) -> Stream:
    async def work(write: Write) -> None:
        loop = asyncio.get_running_loop()
        last = loop.time()
        timer: asyncio.TimerHandle

        def noted(content: bytes) -> None:
            nonlocal last
            last = loop.time()
            write(content)

        def beat() -> None:
            nonlocal timer
            if loop.time() >= last + seconds:
                noted(stream.heartbeat())
            timer = loop.call_at(last + seconds, beat)

        timer = loop.call_later(seconds, beat)
        try:
            await stream.work(noted)
        finally:
            timer.cancel()

    return Stream(work, stream.error_event)
