"""Opens a model for a command: in this home's server if one runs, and otherwise right here."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import corral
from corral.cli.output import tell

if TYPE_CHECKING:
    from corral.cli.remote import RemoteModel

Opened: TypeAlias = "corral.Model | RemoteModel"


@contextlib.contextmanager
def opened(reference: str, slots: int | None = None, **settings: Any) -> Iterator[Opened]:
    """`slots` is only a hint. Any of `settings` asks for a worker of the command's own."""
    if not any(value is not None for value in settings.values()) and (remote := _served(reference)):
        _tell_location(remote.name, *remote.load())
        yield remote
    else:
        with corral.load(reference, slots=slots, **settings) as model:
            # A load has logged a slowdown itself, with the device.
            if (status := model._async._handle.status) and not status.slowdown:
                _tell_location(model.name, status.device, None)
            yield model


def _tell_location(name: str, device: str, slowdown: str | None) -> None:
    """A script is told only of a slowdown."""
    if slowdown or sys.stderr.isatty():
        tell(f"{name} runs on: {device}. {slowdown or ''}".rstrip())


def _served(reference: str) -> RemoteModel | None:
    from corral.core.home import find_home
    from corral.core.settings import ModelSettings
    from corral.server import discovery
    from corral.store.store import Store

    # The server would not see these.
    if any(os.environ.get(f"CORRAL_{name.upper()}") for name in ModelSettings.model_fields):
        return None
    if not (server := discovery.find(home := find_home())):
        return None
    from corral.cli.remote import RemoteModel

    found = Store(home).find(reference)
    name = found.name if found and not found.problem else corral.pull(reference).name
    # A server takes no path but the one that it was started with.
    return (
        RemoteModel(server, name) if name == server.model or not Path(name).is_absolute() else None
    )
