"""The commands that bring models into the store, and send them on."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import corral
from corral.cli import target
from corral.cli.output import JsonFlag, ModelArgument, print_json, tell
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    from corral.store.model import LocalModel
    from corral.store.store import Store

PlainHttp = Annotated[bool, Option("--plain-http", help="Reach the registry without TLS.")]
NewName = Annotated[str, Argument(help="Such as my-model or my-model:v2.")]


def open_store() -> Store:
    from corral.core.configuration.config import Config
    from corral.store.store import Store

    config = Config()
    return Store(config.home, config.settings)


def pull(
    model: ModelArgument,
    force: Annotated[bool, Option("--force", help="Even if it cannot run here.")] = False,
    plain_http: PlainHttp = False,
) -> None:
    """Fetch a model, or bring it up to date."""
    if target.server():
        options = {"force": force, "plain_http": plain_http}
        pulled = target.watch("/_corral/pull", {"model": model, **options})
        if not pulled["source"]:
            tell(f"{pulled['name']} was made there, so it was not pulled.")
        _tell_ready(pulled["name"], pulled["size_bytes"], pulled["notes"])
        return
    from corral.library.api import fetch

    stored = fetch(model, force=force, plain_http=plain_http)
    if stored.manifest and not stored.manifest.source:
        tell(f"{stored.name} was made here, so it was not pulled. Remove it first to replace it.")
    _report(stored)


def push(
    model: ModelArgument,
    destination: Annotated[
        str | None, Argument(help="host/path[:tag]. [default: the model's name]")
    ] = None,
    plain_http: PlainHttp = False,
) -> None:
    """Send a model to an OCI registry."""
    from corral.library.bars import Bars

    if target.server():
        body = {"model": model, "destination": destination, "plain_http": plain_http}
        digest = target.watch("/_corral/push", body)["digest"]
    else:
        store = open_store()
        model = (found := store.get(model)).name
        with Bars() as bars:
            digest = store.push(found, destination or model, progress=bars, plain_http=plain_http)
    tell(f"Pushed {destination or model}.")
    print(digest)


def copy(model: ModelArgument, name: NewName) -> None:
    """Give a model, or a GGUF file where it lies, another name. No weights are copied."""
    if server := target.server():
        target.ask("/api/copy", {"source": model, "destination": name})
        tell(f"{name} is ready at {server.url}.")
        return
    from corral.store.local import creation

    store = open_store()
    _report(creation.create(store, name, store.get(model)))


def create(
    name: NewName,
    file: Annotated[Path, Option("--file", "-f", help="The Modelfile.")] = Path("Modelfile"),
) -> None:
    """Make a model from a Modelfile."""
    from corral.library.api import fetch
    from corral.library.bars import Bars
    from corral.store.local import creation
    from corral.store.ollama.modelfile import read_modelfile

    creation.check_name(name)
    store, modelfile = open_store(), read_modelfile(file)
    reference, *projectors = modelfile.bases
    base = store.find(reference) or fetch(reference)
    extras = [*map(Path, projectors), *modelfile.adapters]
    with Bars() as bars:
        made = creation.create(
            store, name, base, modelfile.package, extras, bars, modelfile.prompting
        )
    _report(made)


def import_models(
    places: Annotated[
        list[Path] | None,
        Argument(
            help="Stores, folders or GGUF files. "
            "[default: those of Ollama, LM Studio and Hugging Face]"
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Adopt the models that other programs hold, without changing them."""
    from corral.library.bars import Bars
    from corral.store.local import creation, imports

    store, adopted, kept, skipped = open_store(), [], [], {}
    for place in places or imports.usual_places():
        for found in imports.find_models(place.expanduser().absolute()):
            try:
                with Bars() as bars:
                    model = creation.adopt(store, found, bars)
            except corral.CorralError as error:
                skipped[found.name] = str(error)
                tell(f"Skipped {found.name}: {error}")
                continue
            if model:
                adopted.append(model.name)
                _report(model)
            else:
                kept.append(name := store.get(found.name, paths=False).name)
                tell(f"{name} is here already.")
    if json:
        print_json({"imported": adopted, "already_here": kept, "skipped": skipped})
    if not adopted and not kept:
        if places or skipped:
            raise corral.ModelNotFound("No usable GGUF model was found.")
        tell("No GGUF model was found in the usual places. Name a folder to look in.")


def _report(model: LocalModel) -> None:
    _tell_ready(model.name, model.size_bytes, model.package.notes)


def _tell_ready(name: str, size_bytes: int, notes: Sequence[str]) -> None:
    for note in notes:
        tell(f"Note: {note}")
    tell(f"{name} is ready ({format_bytes(size_bytes)}).")
