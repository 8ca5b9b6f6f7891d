"""Opens a model for a command: in the server that is named or runs here, or else in-process."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import corral
from corral.cli import target
from corral.cli.output import tell

if TYPE_CHECKING:
    from corral.library.remote.client import Client


@contextlib.contextmanager
def opened(
    reference: str, slots: int | None = None, keep_alive: str | None = None, **settings: Any
) -> Iterator[corral.Model]:
    """`slots` is only a hint. On this machine, any of `settings` asks for a worker of its own."""
    from corral.core.configuration.settings import ModelSettings
    from corral.library.api import load_on

    # A server would not see these.
    variables = {key: os.environ.get(f"CORRAL_{key.upper()}") for key in ModelSettings.model_fields}
    given = {key: value for key, value in variables.items() if value}
    given |= {key: value for key, value in settings.items() if value is not None}
    if not (client := target.server()) and not given:
        client, reference = _in_homes_server(reference)
    if client:
        settings = given | ({"keep_alive": keep_alive} if keep_alive else {})
    else:
        settings["slots"] = slots
        if keep_alive:
            tell("No server holds this model, so it stays loaded only until this command ends.")
    with load_on(client, reference, settings) as model:
        tell_location(model, is_served=client is not None)
        yield model


def tell_location(model: corral.Model, *, is_served: bool) -> None:
    """A script is told only of a slowdown, which a load in this process has logged itself."""
    if not (is_served or sys.stderr.isatty()):
        return
    info, named = model.info, target.server()
    place = f"{info.name} runs on: {info.device}{f', at {named.url}' if named else ''}."
    if info.slowdown and is_served:
        tell(f"{place} {info.slowdown}")
    elif not info.slowdown and sys.stderr.isatty():
        tell(place)


def stored_name(reference: str) -> str:
    """The name under which this home's server knows a model, which is pulled if need be."""
    from corral.core.configuration.home import find_home
    from corral.store.store import Store

    found = Store(find_home()).find(reference)
    return found.name if found and not found.problem else corral.pull(reference).name


def _in_homes_server(reference: str) -> tuple[Client | None, str]:
    from corral.core.configuration.home import find_home
    from corral.library.remote import discovery

    if not (record := discovery.find(find_home())):
        return None, reference
    from corral.library.remote.client import Client

    name = stored_name(reference)
    # A server takes no path but the one that it was started with.
    is_served = name == record.model or not Path(name).is_absolute()
    return (Client.of(record), name) if is_served else (None, reference)
