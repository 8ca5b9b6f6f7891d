"""`corral serve --ray`: replicas on a cluster, behind a gateway in this process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray import serve
from ray._private.node import Node
from ray.serve.handle import DeploymentHandle

from corral.cluster import deployments
from corral.cluster.gateway import Gateway
from corral.core.configuration.config import Config, checked
from corral.core.errors import CorralError, InvalidSetting
from corral.library.api import fetch
from corral.server.main import Server, listening_socket
from corral.store.store import Store

log = logging.getLogger("corral.server")

_NAME = "corral"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


def serve_on_ray(config: Config, model: str | None, address: str, replicas: str) -> None:
    arguments = checked(deployments.Arguments, {"replicas": replicas})
    with listening_socket(config) as listener:
        if model and address == "local":
            # Here there are progress bars, and a mistyped name is one line.
            model = (Store(config.home).find(model) or fetch(model)).name
        elif model and Path(model).exists():
            model = str(Path(model).absolute())
        with _connected(address):
            shares = _shares(arguments.replicas[1])
            handle = _deploy(arguments.model_copy(update={"model": model, **shares}))
            gateway = Gateway(handle, config.settings)
            asyncio.run(Server(gateway, config.settings, gateway.close).serve([listener]))


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    if "://" in address:
        raise InvalidSetting("--ray takes local, auto, or the head node's HOST:PORT.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    own = address == "local"
    log.info("%s Ray.", "Starting" if own else "Connecting to")
    try:
        (_start_ray if own else ray.init)(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise InvalidSetting(f"Cannot reach Ray at {address}: {_last_line(error)}") from None
    # Ray's own handler would leave the replicas running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Serve resets its logger's level, but not its filters.
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        if _NAME in serve.status().applications:
            raise InvalidSetting(f"This cluster already runs an application named {_NAME}.")
        try:
            yield
        finally:
            serve.delete(_NAME)
            if not own and not serve.status().applications:
                serve.shutdown()
    finally:
        ray.shutdown()


def _start_ray(address: str, **options: Any) -> None:
    """Without the two parts that ask the clouds' metadata addresses where they run.

    One is the search for TPUs. The other is the dashboard's process, which Ray starts for its
    usage reports even when both are off, and has no switch for.
    """
    with mock.patch.object(Node, "start_api_server"):
        ray.init(address, include_dashboard=False, resources={"TPU": 0}, **options)


def _shares(replicas: int) -> dict[str, float]:
    """The most that each replica can reserve, if they are to spread evenly over the nodes."""
    nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    if not nodes:
        raise InvalidSetting("The Ray cluster has no node with a CPU. Add a worker node.")
    per_node = math.ceil(replicas / len(nodes))

    def share(resource: str) -> float:
        part: float = min(node.get(resource, 0) for node in nodes) / per_node
        # Ray takes a fraction only below one.
        return math.floor(part) or math.floor(part * 100) / 100

    return {"cpus": share("CPU"), "gpus": share("GPU")}


def _deploy(arguments: deployments.Arguments) -> DeploymentHandle[Any]:
    log.info("Starting the replicas, once each can reserve its share of CPUs (%g).", arguments.cpus)
    try:
        return serve.run(deployments.replicas(arguments), name=_NAME, route_prefix=None)
    except RuntimeError as error:
        status = serve.status().applications[_NAME].deployments.get("Replica")
        cause = _last_line(status.message if status and status.message else error)
        raise CorralError(f"The replicas did not start: {cause}") from None


def _last_line(message: object) -> str:
    return str(message).strip().rpartition("\n")[2]
