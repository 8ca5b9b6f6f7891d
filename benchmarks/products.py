"""Starts and stops each product under test. All are spoken to through OpenAI's API."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys

from benchmarks.tools import native
from corral.engine.wire import Refused, Wire


class Product:
    """`model` is the path of a GGUF file."""

    name = ""

    def __init__(self, model):
        self.model = model

    def command(self, port):
        raise NotImplementedError

    @contextlib.asynccontextmanager
    async def running(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [str(part) for part in self.command(port)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ, **quiet) as process:
            try:
                self.wire = Wire(("127.0.0.1", port), "none")
                while not await self._is_up():
                    assert process.poll() is None, f"{self.name} did not start: {command}"
                    await asyncio.sleep(0.05)
                yield self
            finally:
                process.terminate()

    async def _is_up(self):
        with contextlib.suppress(OSError, Refused):
            return await self.wire.call("/health")


class LlamaServer(Product):
    name = "llama-server"

    def command(self, port):
        return [native("llama-server"), "--model", self.model, "--port", port]


class Corral(Product):
    name = "Corral"

    def command(self, port):
        return [sys.executable, "-m", "corral", "serve", "--model", self.model, "--port", port]
