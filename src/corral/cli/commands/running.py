"""`corral ps`, `corral stop` and `corral config`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from corral.cli import target
from corral.cli.commands import catalogue
from corral.cli.output import JsonFlag, print_json, print_table, tell
from corral.core.errors import InvalidSetting, ModelNotFound
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    from pathlib import Path

    from corral.runtime.workers.status_files import Status


def ps(json: JsonFlag = False) -> None:
    """List the loaded models, whether a server or a program holds them."""
    from dataclasses import asdict

    from corral.core.configuration.home import find_home
    from corral.runtime.workers import status_files

    if target.server():
        statuses = _loaded_in_server()
    else:
        statuses = [status.measured() for status in status_files.loaded(find_home()).values()]
    statuses.sort(key=lambda status: status.model)
    if json:
        print_json([asdict(status) for status in statuses])
        return
    heading = ("MODEL", "PID", "ENGINE", "CONTEXT", "SLOTS BUSY", "RAM", "GPU", "UNLOADS")
    print_table([(*heading, "RUNS ON"), *map(_row, statuses)])
    for status in statuses:
        if status.slowdown:
            tell(f"{status.model}: {status.slowdown}")


def stop(
    models: Annotated[list[str] | None, Argument(help="[default: all that are loaded]")] = None,
) -> None:
    """Unload models, once their running requests have finished."""
    from corral.core.configuration.home import find_home
    from corral.runtime.workers import status_files

    if target.server():
        running = {status.model for status in _loaded_in_server()}
        names = {catalogue.described(model)["name"] for model in models or ()}
        _require_loaded(names, running)
        for name in names or running:
            target.ask("/models/unload", {"model": name})
        return
    home = find_home()
    loaded = status_files.loaded(home)
    names = {_stored_name(home, model) or model for model in models or ()}
    _require_loaded(names, {name for status in loaded.values() for name in status.names})
    chosen = {folder: s for folder, s in loaded.items() if not names or names & {*s.names}}
    for folder, status in chosen.items():
        status_files.ask_to_stop(folder)
        if status.busy_slots:
            tell(f"Waiting for {status.model} to finish its requests.")
    while chosen.keys() & status_files.loaded(home):
        time.sleep(0.05)


def config(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL] [KEY=VALUE]...", help="An empty value removes the setting."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Show or change the lasting settings of a model, or with no model named, of all."""
    from corral.core.checks.validation import suggest
    from corral.core.configuration.config import NAMES, Config, normal_key
    from corral.core.configuration.config_writer import store_settings
    from corral.core.configuration.home import find_home
    from corral.store.store import Store

    home, pairs, model = find_home(), list(arguments or ()), None
    if pairs and "=" not in pairs[0]:
        target.require_here("`corral config MODEL`")
        reference = pairs.pop(0)
        model = Store(home).get(reference).name
    changes = {}
    for pair in pairs:
        written, equals, value = pair.partition("=")
        if not equals:
            raise InvalidSetting(f"{pair} should be written as KEY=VALUE.")
        if (key := normal_key(written)) not in NAMES:
            raise InvalidSetting(f"{written} is not a setting.{suggest(key, NAMES)}")
        changes[key] = value
    if changes:
        store_settings(home, model, changes)
    values = Config(home).in_force(model)
    if values.get("api_key"):
        values["api_key"] = "(hidden)"
    if json:
        print_json(values)
    elif values:
        print_table(list(values.items()))
    else:
        tell("Nothing is set, so Corral plans everything.")
    if named := target.address():
        tell(f"These are this machine's settings. Commands act on {named}, which has its own.")


def _loaded_in_server() -> list[Status]:
    from corral.core.util.records import from_plain
    from corral.runtime.workers.status_files import Status

    loaded = target.ask("/_corral/status")["loaded"]
    return [from_plain(fields, Status) for fields in loaded if fields["own"]]


def _require_loaded(names: set[str], loaded: set[str]) -> None:
    for name in names - loaded:
        raise ModelNotFound(f"{name} is not loaded. `corral ps` lists what is.")


def _stored_name(home: Path, reference: str) -> str | None:
    from corral.store.store import Store

    model = Store(home).find(reference)
    return model.name if model else None


def _row(status: Status) -> tuple[object, ...]:
    if status.expires_at is None:
        unloads = "-"
    else:
        minutes, seconds = divmod(max(round(status.expires_at - time.time()), 0), 60)
        unloads = f"in {minutes}m{seconds:02}s"
    return (
        ", ".join(status.names),
        status.pid,
        status.engine,
        status.context,
        f"{status.busy_slots} of {status.slots}",
        f"{format_bytes(status.used_bytes)} of {format_bytes(status.ram_bytes)}",
        format_bytes(status.vram_bytes) if status.vram_bytes else "-",
        unloads,
        status.device,
    )
