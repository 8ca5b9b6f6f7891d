"""The commands that show what the store holds, and look after it."""

from __future__ import annotations

import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import corral
from corral.cli.output import (
    JsonFlag,
    ModelArgument,
    harmless,
    print_json,
    print_table,
    stored_names,
    tell,
)
from corral.core.units import format_bytes

if TYPE_CHECKING:
    from corral.store.model import LocalModel
    from corral.store.store import Store


def list_models(json: JsonFlag = False) -> None:
    """List the stored models."""
    models = _store().models(damaged=True)
    if json:
        print_json([_listed(model) for model in models])
        return
    rows = [("NAME", "PARAMETERS", "QUANTISATION", "SIZE", "MODIFIED", "")]
    for model in models:
        assert model.manifest
        summary, when = model.manifest.summary, time.localtime(model.modified)
        facts = (summary.parameter_size, summary.quantisation, format_bytes(model.size_bytes))
        rows.append(
            (model.name, *facts, time.strftime("%Y-%m-%d %H:%M", when), model.problem or "")
        )
    print_table(rows)


def show(
    model: ModelArgument,
    modelfile: Annotated[bool, Option("--modelfile", help="Print it as a Modelfile.")] = False,
    json: JsonFlag = False,
) -> None:
    """Describe a model. With --json, also its template and licences in full."""
    from corral.gguf.header import read_header
    from corral.store.ollama.modelfile import format_modelfile

    found = _store().get(model)
    summary, package = found.summary(), found.package
    source = found.manifest.source if found.manifest else ""
    if modelfile:
        print(harmless(format_modelfile(found.name, package)), end="")
    elif json:
        own = read_header(found.weights[0]).metadata.get("tokenizer.chat_template")
        more = {"template": package.template or own, "source": source, "files": found.files}
        print_json(_listed(found) | asdict(summary) | asdict(package) | more)
    else:
        rows = [
            ("name", found.name),
            ("architecture", summary.architecture),
            ("parameters", summary.parameter_size),
            ("quantisation", summary.quantisation),
            ("trained context", f"{summary.trained_context:,}"),
            ("abilities", ", ".join(summary.abilities)),
            ("size", format_bytes(found.size_bytes)),
            ("source", source),
            *(("file", str(path)) for path in found.files),
            ("template", package.template and "its own, in place of the GGUF's"),
            ("first context", package.context and f"{package.context:,}"),
            ("system", package.system),
            *((f"message, {role}", content) for role, content in package.messages),
            *((name, repr(value)) for name, value in package.settings.items()),
            *(("licence", text.strip().partition("\n")[0][:100]) for text in package.licenses),
            *(("note", note) for note in (*package.notes, found.problem)),
        ]
        print_table([row for row in rows if row[1]])


def remove(
    models: Annotated[list[str], Argument(help="Stored names.", autocompletion=stored_names)],
) -> None:
    """Remove models. Files that Corral does not own stay, and a running model runs on."""
    store = _store()
    for model in [store.entry(name) for name in models]:
        is_gone = store.remove(model)
        later = "" if is_gone else " It is in use, so its files stay until the next `corral prune`."
        tell(f"Removed {model.name}.{later}")


def df(json: JsonFlag = False) -> None:
    """Show the disk space that Corral takes."""
    usage = _usage()
    if json:
        print_json({f"{part}_bytes": size for part, size in usage.items()})
    else:
        print_table([(part.replace("_", " "), format_bytes(size)) for part, size in usage.items()])


def prune(json: JsonFlag = False) -> None:
    """Clear the prefix cache, unfinished downloads, and files that no model uses."""
    from corral.core.home import find_home
    from corral.runtime.cache.prefix_cache import PrefixCache

    before, store = _usage()["total"], _store()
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
    store = _store()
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


def _store() -> Store:
    """With no settings, whose checks take longer to import than a listing takes."""
    from corral.core.home import find_home
    from corral.store.store import Store

    return Store(find_home())


def _listed(model: LocalModel) -> dict[str, Any]:
    fields = {"name": model.name, "size_bytes": model.size_bytes, "modified": model.modified}
    summary = asdict(model.manifest.summary) if model.manifest else {}
    return fields | summary | {"problem": model.problem}


def _usage() -> dict[str, int]:
    from corral.core.home import find_home
    from corral.store.files import used_bytes

    home = find_home()
    models, stored = _store().used_bytes(), used_bytes(home / "models/blobs")
    stored += used_bytes(home / "models/work")
    usage = {
        "models": models,
        "unused": max(stored - models, 0),
        "prefix_cache": used_bytes(home / "cache"),
        "engines": used_bytes(home / "engines"),
    }
    return usage | {"total": sum(usage.values())}
