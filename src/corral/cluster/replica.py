"""One replica: the ordinary runtime and application, within its share of its node."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import ray
from ray import serve
from starlette.types import Message, Scope

from corral.cluster.affinity import Hint, model_key
from corral.core.configuration.config import Config
from corral.core.errors import Unavailable
from corral.core.util.streams import batches
from corral.planner.cores import usable_cores
from corral.planner.hardware import total_ram_bytes
from corral.runtime.runtime import Runtime
from corral.server.http.app import ERROR_EVENT, App
from corral.server.http.problems import Problem
from corral.server.main import start
from corral.server.service import shown

LOST = Unavailable("The replica that served this request has stopped. Send it again.")


class Replica:
    """Ray awaits its constructor and its destructor."""

    async def __init__(self, model: str | None, cpus: float | None) -> None:  # type: ignore[misc]
        self._runtime = Runtime(Config(flags=_share(cpus)), bounded=True)
        self._service = await start(self._runtime, model)
        self._app = App(self._service)
        self._id = serve.get_replica_context().replica_id.unique_id

    async def __del__(self) -> None:
        await self._runtime.close()

    async def exchange(self, scope: Scope, body: bytes, hint: Hint) -> AsyncIterator[list[Message]]:
        """The ASGI messages that answer a request. `hint` is for the router."""
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})

        async def work(emit: Callable[[Message], None]) -> None:
            async def send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    message["headers"].append((b"x-corral-replica", self._id.encode()))
                # Should this process die, the gateway can still end the stream in its dialect.
                if ERROR_EVENT in message:
                    message[ERROR_EVENT] = message[ERROR_EVENT](Problem.of(LOST))
                emit(message)

            await self._app(scope, unread.get, send)

        async with aclosing(batches(work)) as messages:
            async for batch in messages:
                yield batch

    async def record_routing_stats(self) -> dict[str, Any]:
        service = self._service
        models = await asyncio.to_thread(service.models)
        loaded = self._runtime.status().models
        slots = {model_key(shown(model.spec.name)): model.worker.slots for model in loaded}
        if service.default and (key := model_key(shown(service.default))) in slots:
            slots[""] = slots[key]
        return {"stored": [model_key(shown(model.name)) for model in models], "slots": slots}

    async def check_health(self) -> None:
        if troubles := self._runtime.status().troubles:
            raise Unavailable(" ".join(troubles))


def _share(cpus: float | None) -> dict[str, int]:
    """Threads and memory in proportion to the reserved CPUs, unless the node's settings say."""
    if cpus is None:
        return {}
    own_node = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == own_node)
    part = cpus / node["Resources"]["CPU"]
    share = {
        "threads": max(min(int(usable_cores() * part), int(cpus)), 1),
        "memory_limit": int(total_ram_bytes() * part),
    }
    given = Config().in_force(None)
    return {key: value for key, value in share.items() if key not in given}
