"""This home's server. If none runs, one is started, and stopped when its last agent has left."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

from corral.cli.output import tell
from corral.core.configuration.config import Config
from corral.core.errors import Unavailable, Unsupported
from corral.core.util.processes import apart
from corral.engine.process.scratch import Scratch, live_folders
from corral.library.remote import discovery
from corral.library.remote.client import Client


@contextlib.contextmanager
def homes_server() -> Iterator[Client]:
    config = Config()
    folder = config.home / "run" / "agents"
    presence, turn = Scratch(folder), filelock.FileLock(folder / "lock")
    try:
        with turn:
            record = discovery.find(config.home)
            if record.certificate if record else config.settings.tls_cert:
                raise Unsupported(
                    "With TLS, an agent must call the server by the name in its certificate. "
                    "Start the server, and run: corral --server https://NAME:PORT launch ..."
                )
            record = record or _start(config.home, folder)
        yield Client.of(record)
    finally:
        with turn:
            presence.remove()
            if not live_folders(folder):
                _stop(folder)


def _start(home: Path, folder: Path) -> discovery.ServerRecord:
    log = folder / "server.log"
    tell(f"No server is running, so one is started for the agent. Its log is {log}.")
    command = [sys.executable, "-P", "-m", "corral", "serve", "--host=127.0.0.1", "--port=0"]
    with log.open("wb") as output:
        # It gets none of the Ctrl-Cs that are meant for the agent.
        server = psutil.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **apart()
        )
    (folder / "server.pid").write_text(f"{server.pid} {server.create_time()}")
    while not (record := discovery.find(home)):
        if server.poll() is not None:
            lines = log.read_text(errors="replace").strip().splitlines() or ["It said nothing."]
            raise Unavailable(f"The server did not start. {lines[-1].removeprefix('error: ')}")
        time.sleep(0.05)
    return record


def _stop(folder: Path) -> None:
    file = folder / "server.pid"
    with contextlib.suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
        pid, started = file.read_text().split()
        file.unlink()
        server = psutil.Process(int(pid))
        # Another process may have been given its id since.
        if abs(server.create_time() - float(started)) < 2:
            server.terminate()
            while server.is_running() and server.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
