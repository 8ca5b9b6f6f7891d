"""The Ray Serve application."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from corral.cluster.gateway import Gateway
from corral.cluster.replica import Replica
from corral.core.configuration.config import Config, checked
from corral.server.http import routes
from corral.server.http.guard import Guard
from corral.server.http.problems import HttpError, Problem

# Requests in one replica. Those beyond its slots wait in its own queue, which shares prefixes.
_MOST_REQUESTS = 64
_TARGET_REQUESTS = 6
_ROUTER = {
    "request_router_class": "corral.cluster.router:PrefixRouter",
    "request_routing_stats_period_s": 2,
}


class Arguments(BaseModel):
    """Without `cpus`, each replica has a node to itself."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = None
    replicas: tuple[int, int] = (1, 1)
    cpus: float | None = Field(default=None, gt=0)
    gpus: float = Field(default=0, ge=0)

    @field_validator("replicas", mode="before")
    @classmethod
    def _count_or_range(cls, value: object) -> tuple[int, int]:
        found = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", str(value))
        least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
        if not 0 < least <= most:
            raise ValueError("should be a count such as 2, or a range such as 1-4")
        return least, most


def app(arguments: Mapping[str, Any]) -> serve.Application:
    """The application behind Ray's own HTTP proxy, for `serve run` and KubeRay."""
    front = serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=4096)
    return front(Ingress).bind(replicas(checked(Arguments, arguments)))


def replicas(arguments: Arguments) -> serve.Application:
    (least, most), settings = arguments.replicas, Config().settings
    scaling: dict[str, Any] = {"num_replicas": least}
    if least < most:
        bounds = {"min_replicas": least, "max_replicas": most}
        scaling = {"autoscaling_config": bounds | {"target_ongoing_requests": _TARGET_REQUESTS}}
    if arguments.cpus is None:
        scaling["max_replicas_per_node"] = 1
    deployment = serve.deployment(
        ray_actor_options={"num_cpus": arguments.cpus or 1, "num_gpus": arguments.gpus},
        max_ongoing_requests=_MOST_REQUESTS,
        max_queued_requests=settings.max_queue,
        graceful_shutdown_wait_loop_s=0.2,
        request_router_config=_ROUTER,
        logging_config={"enable_access_log": False},
        **scaling,
    )
    return deployment(Replica).bind(arguments.model, arguments.cpus)


class Ingress:
    def __init__(self, replicas: DeploymentHandle[Any]) -> None:
        self._settings = Config().settings
        self._app = Guard(Gateway(replicas, self._settings), self._settings)

    async def __call__(self, http: Request) -> Response:
        # Ray binds the port, so only a request shows whether it reaches beyond loopback.
        address = ipaddress.ip_address(http.scope["server"][0])
        if not (address.is_loopback or self._settings.api_key or self._settings.no_auth):
            error = HttpError(403, "Beyond loopback, set CORRAL_API_KEY or CORRAL_NO_AUTH.")
            return routes.dialect_of(http).refuse(Problem.of(error))
        return _Delegated(self._app)


class _Delegated(Response):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)
