"""`corral service`: keeps `corral serve` running for this user."""

from __future__ import annotations

import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from corral.cli.output import JsonFlag, print_json, print_table, tell
from corral.core.errors import InvalidSetting, Unavailable

if TYPE_CHECKING:
    from corral.cli.commands.service.managers import Manager

app = typer.Typer(no_args_is_help=True, help="Keep the server running, with systemd or launchd.")

# A service starts with an almost empty environment, and these change what the server does.
_CARRIED = re.compile(
    r"(CORRAL|HF|OLLAMA|GGML)_\w+|\w+_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION|SSL_CERT_(FILE|DIR)"
    r"|(?i:(https?|all|no)_proxy)|XDG_CACHE_HOME|PIP_INDEX_URL|UV_DEFAULT_INDEX|DOCKER_CONFIG"
    r"|(LD_LIBRARY_|PYTHON|ROCM_)?PATH|VULKAN_SDK|VK_\w+|CC|CXX"
)
_PATHS = re.compile(
    r"CORRAL_(TLS_\w+|IMAGE_FOLDER)|HF_(HOME|HUB_CACHE)|OLLAMA_MODELS|SSL_CERT_FILE"
)
_START_SECONDS = 30
# Beyond its `drain_timeout`, the server stops its workers and saves their caches.
_STOP_SECONDS = 30


@app.command()
def install(
    host: Annotated[str | None, typer.Option(help="As for `corral serve`.")] = None,
    port: Annotated[int | None, typer.Option(help="As for `corral serve`.")] = None,
    model: Annotated[str | None, typer.Option(help="Keep this model loaded.")] = None,
) -> None:
    """Start the server now, at each login, and after a crash. Run it again to change it."""
    from corral.cli.commands.service.managers import Job, find_manager
    from corral.cli.opening import stored_name
    from corral.core.configuration.config import Config
    from corral.server import from_ollama
    from corral.server.http import listening

    manager, config = find_manager(), Config(flags={"host": host, "port": port})
    manager.require_own_file()
    # What would stop the service is told here, and not only in its log.
    settings = from_ollama.with_ollamas_defaults(config.settings)
    listening.check_tls(settings)
    holds_port = (_address(manager.pid()) or "").endswith(f":{settings.port}")
    listening.bind(settings.model_copy(update={"port": 0}) if holds_port else settings).close()

    flags = {"host": host, "port": port, "model": model and stored_name(model)}
    command = [sys.executable, "-P", "-m", "corral", "serve"]
    command += [f"--{name}={value}" for name, value in flags.items() if value is not None]
    environment = _environment(config.home)
    stop_seconds = round(min(settings.drain_timeout, 3600)) + _STOP_SECONDS
    manager.install(Job(command, environment, stop_seconds))
    tell(f"Wrote {manager.file}, with these variables: {', '.join(environment)}.")
    _report_start(manager)
    if advice := manager.advice():
        tell(advice)


@app.command()
def status(json: JsonFlag = False) -> None:
    """Show whether the service runs, and where its log is. Exits with 3 if it does not run."""
    from corral.cli.commands.service.managers import find_manager

    manager = find_manager()
    is_installed = manager.file.exists()
    pid = manager.pid() if is_installed else None
    address = _address(pid)
    state = "running" if address else "starting" if pid else "stopped"
    facts = {"state": state if is_installed else "not installed", "address": address, "pid": pid}
    facts |= {"file": str(manager.file), "log": manager.log} if is_installed else {}
    if json:
        print_json(facts)
    else:
        print_table([row for row in facts.items() if row[1]])
    raise typer.Exit(0 if pid else 3)


@app.command()
def remove() -> None:
    """Stop the service and remove it. Models and settings stay."""
    from corral.cli.commands.service.managers import find_manager

    manager = find_manager()
    if not manager.file.exists():
        tell("The service is not installed.")
        return
    manager.require_own_file()
    manager.remove()
    tell(f"Stopped the service, and removed {manager.file}.")


def _environment(home: Path) -> dict[str, str]:
    carried = {
        name: str(Path(value).expanduser().absolute()) if _PATHS.fullmatch(name) else value
        for name, value in sorted(os.environ.items())
        if _CARRIED.fullmatch(name) and name != "CORRAL_SERVER"
        # These say something even when they are empty.
        if value or name.endswith(("_VISIBLE_DEVICES", "_DISABLE_VULKAN"))
    }
    for name in (name for name, value in carried.items() if not value.isprintable()):
        raise InvalidSetting(f"{name} holds a character that a service's file cannot. Unset it.")
    return carried | {"CORRAL_HOME": str(home)}


def _report_start(manager: Manager) -> None:
    deadline, first = time.monotonic() + _START_SECONDS, None
    while time.monotonic() < deadline:
        pid = manager.pid()
        if first and pid != first:
            break
        if (first := pid) and (address := _address(pid)):
            tell(f"Corral is running at {address}.")
            return
        time.sleep(0.2)
    if not first or manager.pid() != first:
        raise Unavailable(f"The service does not stay up. For the cause, run: {manager.log}")
    tell(f"Corral is still starting, which is slow the first time. To follow it: {manager.log}")


def _address(pid: int | None) -> str | None:
    """Once the server with that pid is ready. This home may have others, started by hand."""
    import psutil

    from corral.core.configuration.home import find_home
    from corral.library.remote import discovery

    try:
        sockets = psutil.Process(pid).net_connections("tcp") if pid else []
    except psutil.Error:
        return None
    ports = {each.laddr.port for each in sockets if each.laddr and not each.raddr}
    return next((each.url for each in discovery.find_all(find_home()) if each.port in ports), None)
