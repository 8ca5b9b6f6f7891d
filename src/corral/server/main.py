"""Runs the server: binds its port, starts it, and drains it on a signal."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
from collections.abc import Iterator

import uvicorn

from corral.core.config import Config
from corral.library.bars import Bars
from corral.runtime.runtime import Runtime
from corral.server import beacon, listening, succession
from corral.server.app import App
from corral.server.guard import Guard
from corral.server.service import Service

log = logging.getLogger("corral.server")

# Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 125
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(config: Config, model: str | None) -> None:
    root = logging.getLogger("corral")
    root.setLevel(min(root.getEffectiveLevel(), logging.INFO))
    config.settings = succession.with_ollamas_defaults(config.settings)
    listening.check_tls(config.settings)
    with listening.bind(config.settings) as listener:
        asyncio.run(_serve(config, model, listener))


class _Server(uvicorn.Server):
    """Drains the runtime before it closes connections, so that a cut reply gets its error."""

    def __init__(self, service: Service, token: str) -> None:
        settings = service.settings
        config = uvicorn.Config(
            Guard(App(service), settings, token),
            http=listening.impatient(settings.client_timeout),
            ws="none",
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._runtime = service.runtime
        # Uvicorn's own handlers would raise the signal again, and a drain is a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Shutting down. Running requests may finish; Ctrl-C again ends them.")
        drain = asyncio.create_task(
            self._runtime.close(self._runtime.config.settings.drain_timeout)
        )
        while not drain.done() and not self.force_exit:
            await asyncio.wait([drain], timeout=0.1)
        drain.cancel()
        await self._runtime.close()
        await super().shutdown(sockets)


async def start(runtime: Runtime, model: str | None) -> Service:
    """The service, once its default model is pulled and loaded."""
    keep_alive = succession.ollamas_keep_alive()
    with Bars() as bars:
        runtime.tune(bars)
        if runtime.config.settings.import_ollama:
            await asyncio.to_thread(succession.adopt_ollamas_models, runtime.config, runtime.store)
        default = (await runtime.obtain(model, bars)).name if model else None
        service = Service(runtime, default, keep_alive)
        if default:
            await runtime.load(service.find(None))
    return service


async def _serve(config: Config, model: str | None, listener: socket.socket) -> None:
    runtime, settings = Runtime(config, bounded=True), config.settings
    try:
        service = await start(runtime, model)
        host, port = listener.getsockname()[:2]
        certificate = str(settings.tls_cert.absolute()) if settings.tls_cert else None
        own = beacon.Beacon(
            _OWN_ADDRESS.get(host, host), port, secrets.token_hex(16), certificate, service.default
        )
        server = _Server(service, own.token)
        with beacon.lit(config.home, own):
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            log.info("Listening on %s://%s", "https" if certificate else "http", address)
            await server.serve([listener])
    finally:
        await runtime.close()
