"""The ASGI application that passes each request to a replica, and its answer back."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from corral.cluster.affinity import Hint
from corral.cluster.replica import LOST
from corral.core.configuration.settings import Settings
from corral.core.errors import CorralError, Unavailable, Unsupported
from corral.server.http import routes
from corral.server.http.app import ERROR_EVENT, while_connected
from corral.server.http.dialect import Route
from corral.server.http.problems import Problem
from corral.server.http.reading import parse_json, read_body

_FORWARDED = ("type", "method", "path", "query_string", "request_id", "caller")
# Ray may write a call's arguments to its disk.
_KEY_HEADERS = (b"authorization", b"x-api-key")
# Work waits for a replica as long as its client does. A health check must not.
_PROBE_SECONDS = 5


class Gateway:
    """It trusts its callers, so it belongs behind a `Guard`."""

    def __init__(self, replicas: DeploymentHandle[Any], settings: Settings) -> None:
        self._exchange = replicas.options(method_name="exchange", stream=True)
        self._settings = settings
        self._running: set[object] = set()
        self._closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope, receive)
        try:
            route = routes.match(http)[-1]
            if route.local:
                raise Unsupported(
                    f"{route.method} {route.path} is about one machine, so a cluster refuses it."
                )
            if self._closing:
                raise Unavailable("Corral is shutting down.")
            body = await read_body(http, self._settings)
        except ClientDisconnect:
            return
        except CorralError as error:
            await routes.dialect_of(http).refuse(Problem.of(error))(scope, receive, send)
            return
        self._running.add(http)
        try:
            await while_connected(self._relay(route, http, body, send), receive)
        finally:
            self._running.remove(http)

    async def close(self, drain_seconds: float = 0) -> None:
        """Refuse new work, and give what runs that long to finish."""
        self._closing = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(drain_seconds):
                while self._running:
                    await asyncio.sleep(0.1)

    async def _relay(self, route: Route, http: Request, body: bytearray, send: Send) -> None:
        scope, hint, farewell = {key: http.scope[key] for key in _FORWARDED}, Hint(), None
        scope["headers"] = [pair for pair in http.scope["headers"] if pair[0] not in _KEY_HEADERS]
        with contextlib.suppress(CorralError):
            hint = Hint.of(await parse_json(body), scope["caller"].id)
        answer: Any = self._exchange.remote(scope, bytes(body), hint=hint)
        try:
            async with asyncio.timeout(_PROBE_SECONDS if route.right == "none" else None):
                async for batch in answer:
                    for message in batch:
                        if message["type"] == "http.response.start":
                            farewell = message.pop(ERROR_EVENT, b"")
                        await send(message)
        except (RayError, RayServeException, TimeoutError) as error:
            if farewell is None:
                await route.dialect.refuse(Problem.of(_cause(error)))(scope, http.receive, send)
            elif farewell:
                await send({"type": "http.response.body", "body": farewell})
        except asyncio.CancelledError:
            answer.cancel()
            raise


def _cause(error: Exception) -> Unavailable:
    if isinstance(error, BackPressureError):
        return Unavailable("The queue is full. Try again shortly.")
    return Unavailable("No replica is ready.") if isinstance(error, TimeoutError) else LOST
