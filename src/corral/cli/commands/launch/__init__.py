"""`corral launch`: starts a coding agent against Corral."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from corral.cli import target
from corral.cli.output import stored_names, tell
from corral.core.errors import InvalidRequest, Unsupported

if TYPE_CHECKING:
    from corral.library.remote.client import Client
    from corral.runtime.models.info import ModelInfo

# An agent's own instructions and tools can take half of this.
_ROOMY_CONTEXT = 32_768


def launch(
    agent: Annotated[Literal["claude", "codex", "opencode"], Argument(case_sensitive=False)],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGUMENTS]", help="For the agent itself.")
    ] = None,
    model: Annotated[
        str | None,
        Option(help="[default: the server's, or ask]", autocompletion=stored_names),
    ] = None,
) -> None:
    """Start a coding agent on one of Corral's models. The agent's own settings are not changed."""
    import tempfile

    from corral.cli.commands.launch.agents import AGENTS, Backend
    from corral.cli.commands.launch.lent_server import homes_server

    chosen = AGENTS[agent]
    if not (program := shutil.which(agent)):
        raise InvalidRequest(f"There is no `{agent}` on PATH. Install {chosen.title} first.")
    with contextlib.ExitStack() as stack:
        name = _model_for(agent, model)
        client = target.server() or stack.enter_context(homes_server())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="corral-agent-")))
        # Agents want a key even where the server asks for none.
        backend = Backend(client.url, client.key or "none", _loaded(client, name), folder)
        flags, variables = chosen.pointed_at(backend)
        status = _run([program, *flags, *(arguments or ())], os.environ | variables)
    raise Exit(status)


def _model_for(agent: str, reference: str | None) -> str:
    import asyncio

    from corral.cli.commands.search import choose_model
    from corral.cli.opening import stored_name
    from corral.core.configuration.home import find_home
    from corral.library.remote import discovery

    if named := target.server():
        default = asyncio.run(named.greet())["model"]
    else:
        record = discovery.find(find_home())
        default = record.model if record else None
    reference = reference or default or choose_model(f"launch {agent} --model", ("code",))
    if named:
        return reference
    if Path(name := stored_name(reference)).is_absolute() and name != default:
        raise InvalidRequest(f"A server takes no path. Name it first: corral cp {reference} NAME")
    return name


def _loaded(client: Client, name: str) -> ModelInfo:
    from corral.cli.opening import tell_location
    from corral.library.api import load_on

    with load_on(client, name, {}) as model:
        tell_location(model, is_served=True)
        info = model.info
    if "chat" not in info.abilities:
        raise Unsupported(f"{info.name} cannot chat, so it cannot drive an agent.")
    if info.context < _ROOMY_CONTEXT:
        tell(
            f"{info.name} can have a context of only {info.context:,} tokens. An agent may fill "
            "that with its own instructions, so choose a model with more if it fails."
        )
    return info


def _run(command: list[str], environment: dict[str, str]) -> int:
    import subprocess

    # Ctrl-C reaches the agent by itself, and is the agent's to act on.
    signal.signal(signal.SIGINT, lambda *_: None)
    with subprocess.Popen(command, env=environment) as process:
        for name in ("SIGTERM", "SIGHUP"):
            if number := getattr(signal, name, None):
                signal.signal(number, lambda received, _: process.send_signal(received))
        status = process.wait()
    return status if status >= 0 else 128 - status
