"""Runs the server: binds its port, starts it, and drains it on a signal."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import signal
import socket
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from corral.core.configuration.config import Config
from corral.core.configuration.settings import Settings
from corral.library.bars import Bars
from corral.library.remote import discovery
from corral.runtime.runtime import Runtime
from corral.server import from_ollama
from corral.server.http import listening
from corral.server.http.app import App
from corral.server.http.connections import Acceptor, Connection, room_for_connections
from corral.server.http.guard import Guard
from corral.server.response_store import ResponseStore
from corral.server.service import Service
from corral.store.local.upgrades import upgrade_all

log = logging.getLogger("corral.server")

# Longer than clients and load balancers keep an idle connection, so that they close it first.
_IDLE_SECONDS = 125
_OWN_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(config: Config, model: str | None) -> None:
    with listening_socket(config) as listener:
        asyncio.run(_serve(config, model, listener))


def listening_socket(config: Config) -> socket.socket:
    """It comes first, so that a taken port or a bad certificate costs no download."""
    root = logging.getLogger("corral")
    root.setLevel(min(root.getEffectiveLevel(), logging.INFO))
    config.settings = from_ollama.with_ollamas_defaults(config.settings)
    listening.check_tls(config.settings)
    return listening.bind(config.settings)


class Server(uvicorn.Server):
    """Calls `close` before it closes connections, so that a reply that is cut gets its error."""

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        close: Callable[[float], Coroutine[Any, Any, None]],
        token: str | None = None,
    ) -> None:
        config = uvicorn.Config(
            Guard(app, settings, token),
            http="httptools",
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
        self._close, self._settings = close, settings
        self._accepting: list[asyncio.Task[None]] = []

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Uvicorn's own would raise the signal again at the end, and a drain is a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        seconds, config = self._settings.client_timeout, self.config
        connect = partial(
            Connection, seconds=seconds, config=config, server_state=self.server_state, app_state={}
        )
        tls = {"ssl": config.ssl, "ssl_handshake_timeout": seconds} if config.ssl else {}
        acceptor = Acceptor(connect, room_for_connections(), **tls)
        for listener in sockets or ():
            self._accepting.append(asyncio.create_task(acceptor.accept(listener)))
            host, port = listener.getsockname()[:2]
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            log.info("Listening on %s://%s", "https" if self.config.is_ssl else "http", address)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Shutting down. Running requests may finish; Ctrl-C again ends them.")
        drain = asyncio.create_task(self._close(self._settings.drain_timeout))
        while not drain.done() and not self.force_exit:
            await asyncio.wait([drain], timeout=0.1)
        drain.cancel()
        await self._close(0)
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        await super().shutdown(sockets)


async def start(runtime: Runtime, model: str | None) -> Service:
    """The service, once its default model is pulled and loaded."""
    keep_alive = from_ollama.ollamas_keep_alive()
    with Bars() as bars:
        runtime.models.loader.prepare_engines(bars)
        await asyncio.to_thread(runtime.cache.trim)
        await asyncio.to_thread(upgrade_all, runtime.store, bars)
        if runtime.config.settings.import_ollama:
            await asyncio.to_thread(from_ollama.adopt_ollamas_models, runtime.config, runtime.store)
        default = (await runtime.models.obtain(model, bars)).name if model else None
        service = Service(runtime, default, keep_alive)
        if default:
            await runtime.load(service.find(None))
        runtime.models.loader.start_tuning()
    service.follow_removals()
    return service


async def _serve(config: Config, model: str | None, listener: socket.socket) -> None:
    runtime, settings = Runtime(config, bounded=True), config.settings
    try:
        service = await start(runtime, model)
        host, port = listener.getsockname()[:2]
        certificate = str(settings.tls_cert.absolute()) if settings.tls_cert else None
        own = discovery.ServerRecord(
            _OWN_ADDRESS.get(host, host), port, secrets.token_hex(16), certificate, service.default
        )
        service.responses = ResponseStore(config.home, settings)
        expiring = asyncio.create_task(service.responses.keep_expiring())
        with discovery.published(config.home, own):
            await Server(App(service), settings, runtime.close, own.token).serve([listener])
        expiring.cancel()
    finally:
        await runtime.close()
