"""Runs the server: binds its port, starts it, and drains it on a signal."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import signal
import socket
from collections.abc import Iterator

import uvicorn

from corral.core.config import Config
from corral.core.errors import InvalidSetting
from corral.library.bars import Bars
from corral.runtime.runtime import Runtime
from corral.server.app import create_app
from corral.server.service import Service

log = logging.getLogger("corral.server")


def serve(config: Config, model: str | None) -> None:
    root = logging.getLogger("corral")
    root.setLevel(min(root.getEffectiveLevel(), logging.INFO))
    with _bind(config.settings.host, config.settings.port) as listener:
        asyncio.run(_serve(config, model, listener))


class _Server(uvicorn.Server):
    """Drains the runtime before it closes connections, so that a cut reply gets its error."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            lifespan="off",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._runtime = service.runtime

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # Uvicorn's own would raise the signal again at the end, and a drain is a clean exit.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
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


async def _serve(config: Config, model: str | None, listener: socket.socket) -> None:
    runtime = Runtime(config, bounded=True)
    try:
        with Bars() as bars:
            runtime.tune(bars)
            default = None
            if model:
                default = runtime.specify(await runtime.obtain(model, bars))
                await runtime.load(default)
            host, port = listener.getsockname()[:2]
            listener.listen(2048)
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
            await _Server(Service(runtime, default.name if default else None)).serve([listener])
    finally:
        await runtime.close()


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidSetting(
                f"Port {port} is taken, perhaps by Ollama or another Corral. "
                "Stop that program, or choose another port with --port."
            ) from None
        raise InvalidSetting(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    # Accepted connections inherit this. Without it, each small event waits for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
