"""`corral list` and `corral show`."""

from __future__ import annotations

import json as jsonlib
import time
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from corral.cli import target
from corral.cli.output import JsonFlag, ModelArgument, format_table, harmless, print_json, tell
from corral.core.errors import InvalidRequest
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    from corral.store.store import Store

PARTS = ("info", "license", "modelfile", "parameters", "system", "template")


def list_models(json: JsonFlag = False) -> None:
    """List the stored models. `ls` does the same."""
    models = stored()
    if json:
        print_json(models)
        return
    heading = ("NAME", "PARAMETERS", "QUANTISATION", "SIZE", "MODIFIED", "")
    print(format_table([heading, *map(_row, models)]))
    if not models:
        tell("There is no model yet. `corral search` suggests some.")


def show(
    model: ModelArgument,
    modelfile: Annotated[bool, Option("--modelfile", help="Print it as a Modelfile.")] = False,
    template: Annotated[bool, Option("--template", help="Print its chat template.")] = False,
    system: Annotated[bool, Option("--system", help="Print its system message.")] = False,
    parameters: Annotated[bool, Option("--parameters", help="Print its defaults.")] = False,
    license: Annotated[bool, Option("--license", help="Print its licences.")] = False,
    json: JsonFlag = False,
) -> None:
    """Describe a model, or print one part of it."""
    flags = {"modelfile": modelfile, "template": template, "system": system}
    flags |= {"parameters": parameters, "license": license, "json": json}
    part, *others = [name for name, is_given in flags.items() if is_given] or ["info"]
    if others:
        raise InvalidRequest(f"Give one of --{part} and --{others[0]}, not both.")
    found = described(model)
    if json:
        print_json(found)
    elif text := part_of(found, part):
        print(harmless(text), end="" if text.endswith("\n") else "\n")
    else:
        tell(f"{found['name']} has no {part} of its own.")


def stored() -> list[dict[str, Any]]:
    if target.server():
        models = sorted(target.ask("/_corral/models"), key=lambda model: model["name"].casefold())
        return [{k: v for k, v in model.items() if not k.startswith("can_")} for model in models]
    from corral.library.descriptions import in_brief

    return [in_brief(model) for model in plain_store().models(damaged=True)]


def described(reference: str) -> dict[str, Any]:
    if target.server():
        return dict(target.ask("/_corral/show", {"model": reference}))
    from corral.library.descriptions import in_full

    return in_full(plain_store().get(reference))


def part_of(model: dict[str, Any], part: str) -> str:
    """One of `PARTS` of what `described` gives. Empty if the model lacks it."""
    match part:
        case "info":
            return format_table([row for row in _facts(model) if row[1]])
        case "license":
            return "\n\n".join(model["licenses"])
        case "parameters":
            values = model["settings"] | ({"context": model["context"]} if model["context"] else {})
            return format_table([(key, jsonlib.dumps(value)) for key, value in values.items()])
    return str(model[part] or "")


def plain_store() -> Store:
    """With no settings, whose checks take longer to import than a listing takes."""
    from corral.core.configuration.home import find_home
    from corral.store.store import Store

    return Store(find_home())


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    return (
        model["name"],
        _parameter_size(model),
        model.get("quantisation", ""),
        format_bytes(model["size_bytes"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(model["modified"])),
        model["problem"] or "",
    )


def _facts(model: dict[str, Any]) -> list[tuple[str, object]]:
    return [
        ("name", model["name"]),
        ("architecture", model["architecture"]),
        ("parameters", _parameter_size(model)),
        ("quantisation", model["quantisation"]),
        ("trained context", f"{model['trained_context']:,}"),
        ("abilities", ", ".join(model["abilities"])),
        ("size", format_bytes(model["size_bytes"])),
        ("source", model["source"]),
        *(("file", path) for path in model["files"]),
        ("template", model["replaces_template"] and "its own, in place of the GGUF's"),
        ("first context", model["context"] and f"{model['context']:,}"),
        ("system", model["system"]),
        *((f"message, {role}", content) for role, content in model["messages"]),
        *((name, repr(value)) for name, value in model["settings"].items()),
        *(("licence", text.strip().partition("\n")[0][:100]) for text in model["licenses"]),
        *(("note", note) for note in (*model["notes"], model["problem"])),
    ]


def _parameter_size(model: dict[str, Any]) -> str:
    from corral.store.local.summary import Summary

    return Summary(parameters=model["parameters"]).parameter_size if "parameters" in model else ""
