"""The commands that look after the store."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument

import corral
from corral.cli import target
from corral.cli.commands.catalogue import plain_store
from corral.cli.output import JsonFlag, print_json, print_table, stored_names, tell
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    from corral.store.model import LocalModel
    from corral.store.store import Store

_IN_USE = (
    " It is in use. A server deletes its files when it is done; otherwise `corral prune` does."
)


def remove(
    models: Annotated[list[str], Argument(help="Stored names.", autocompletion=stored_names)],
) -> None:
    """Remove models. Files that Corral does not own stay, and running requests finish."""
    if server := target.server():
        for name, leftovers in target.ask("/_corral/remove", {"models": models}).items():
            tell(f"Removed {name} from {server.url}.{leftovers}")
        return
    from corral.store.sources.leftovers import leftovers_of

    store = plain_store()
    for model in [store.entry(name) for name in models]:
        is_gone = store.remove(model)
        later = "" if is_gone else _IN_USE
        tell(f"Removed {model.name}.{later}{leftovers_of(model)}")


def df(json: JsonFlag = False) -> None:
    """Show the disk space that Corral takes."""
    usage = _usage()
    if json:
        print_json({f"{part}_bytes": size for part, size in usage.items()})
    else:
        print_table([(part.replace("_", " "), format_bytes(size)) for part, size in usage.items()])


def prune(json: JsonFlag = False) -> None:
    """Clear the prefix cache, unfinished downloads, and files that no model uses."""
    from corral.core.configuration.home import find_home
    from corral.runtime.cache.prefix_cache import PrefixCache

    before, store = _usage()["total"], plain_store()
    PrefixCache(find_home(), 0).clear()
    with store.explaining():
        store.disk.prune()
    freed = max(before - _usage()["total"], 0)
    if json:
        print_json({"freed_bytes": freed})
    else:
        tell(f"Freed {format_bytes(freed)}.")


def verify(
    models: Annotated[list[str] | None, Argument(help="[default: all]")] = None,
    json: JsonFlag = False,
) -> None:
    """Check the stored files against their digests, and fetch the damaged ones again."""
    store = plain_store()
    chosen = [store.entry(name) for name in models] if models else store.models(damaged=True)
    outcomes = {model.name: _verified(store, model) for model in chosen}
    if json:
        print_json(outcomes)
    else:
        print_table([("NAME", "STATE"), *outcomes.items()])
    if damaged := [name for name, state in outcomes.items() if state not in ("intact", "repaired")]:
        raise corral.InvalidModel(f"Not repaired: {', '.join(damaged)}.")


def _verified(store: Store, model: LocalModel) -> str:
    from corral.library.api import fetch
    from corral.library.bars import Bars
    from corral.store.model import Preview

    try:
        with Bars() as bars:
            is_intact = store.verify(store.entry(model.name), bars)
        if not is_intact and not store.verify(fetch(model.name, force=True)):
            return "damaged: A file that Corral does not own has changed."
        Preview.of(store.get(model.name))
    except corral.CorralError as error:
        return f"damaged: {error}"
    return "intact" if is_intact else "repaired"


def _usage() -> dict[str, int]:
    from corral.core.configuration.home import find_home
    from corral.store.local.files import used_bytes

    home = find_home()
    models, stored = plain_store().used_bytes(), used_bytes(home / "models/blobs")
    stored += used_bytes(home / "models/work")
    usage = {
        "models": models,
        "unused": max(stored - models, 0),
        "prefix_cache": used_bytes(home / "cache"),
        "responses": used_bytes(home / "responses"),
        "engines": used_bytes(home / "engines"),
    }
    return usage | {"total": sum(usage.values())}
