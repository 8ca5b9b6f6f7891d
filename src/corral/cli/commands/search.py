"""`corral search`, and the choice of a model for a command that names none."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from corral.cli import target
from corral.cli.commands import catalogue
from corral.cli.output import JsonFlag, format_table, print_json, print_table, tell
from corral.core.errors import InvalidRequest
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    from corral.runtime.models.sizing import Sizing

_MOST_STORED = 9


def search(
    words: Annotated[
        list[str] | None, Argument(help="Of a model's name. [default: suggest good models]")
    ] = None,
    limit: Annotated[int, Option(min=1, max=50, help="Show at most this many.")] = 10,
    json: JsonFlag = False,
) -> None:
    """Find GGUF models on Hugging Face, and see which fit this machine."""
    found = _matches(" ".join(words), limit) if words else _suggestions()
    if json:
        print_json(found)
    elif not words:
        print_table([("JOB", "MODEL", "DOWNLOAD", ""), *map(_suggestion_row, found)])
        tell("\nTo chat with one: corral run MODEL. To look for others: corral search WORDS")
    elif found:
        heading = ("MODEL", "QUANTISATION", "DOWNLOAD", "FITS", "MONTHLY PULLS", "")
        print_table([heading, *map(_match_row, found)])
        tell("\nFITS goes by the files' size. For the exact plan: corral fit MODEL")
    else:
        tell("No GGUF model on Hugging Face has those words in its name. Try fewer.")


def choose_model(command: str, jobs: tuple[str, ...]) -> str:
    """Asks for one of the stored models that write text, or of the suggestions for those jobs."""
    stored = [model for model in catalogue.stored() if "generate" in model.get("abilities", ())]
    newest = sorted(stored, key=lambda model: -model["modified"])[:_MOST_STORED]
    rows: dict[str, tuple[str, ...]] = {
        model["name"]: ("stored", model["name"], "", "") for model in newest
    }
    for each in _suggestions():
        if each["job"] in jobs:
            rows.setdefault(each["reference"], _suggestion_row(each))
    heading, names = ("JOB", "MODEL", "DOWNLOAD", ""), list(rows)
    if not (names and sys.stdin and sys.stdin.isatty()):
        if names:
            tell(format_table([heading, *rows.values()]) + "\n")
        raise InvalidRequest(f"Name a model: corral {command} MODEL")
    numbered = ((number, *row) for number, row in enumerate(rows.values(), 1))
    tell(format_table([("", *heading), *numbered]) + "\n")
    while True:
        print("Type a number or any model's name, or nothing to leave: ", end="", file=sys.stderr)
        sys.stderr.flush()
        if not (answer := sys.stdin.readline().strip()):
            raise Exit
        if not answer.isdecimal():
            return answer
        if answer in map(str, range(1, len(names) + 1)):
            return names[int(answer) - 1]
        tell(f"The numbers go from 1 to {len(names)}.")


def _suggestions() -> list[dict[str, Any]]:
    if target.server():
        return list(target.ask("/_corral/suggestions"))
    from corral.runtime.models.suggestions import suggest

    return [asdict(each) for each in suggest(_sizing())]


def _matches(words: str, limit: int) -> list[dict[str, Any]]:
    if target.server():
        return list(target.ask("/_corral/search", {"words": words, "limit": limit}))
    from corral.library.bars import Bars
    from corral.runtime.models.search import search

    with Bars(enabled=sys.stderr.isatty()) as bars:
        return [asdict(each) for each in search(_sizing(), words, limit, bars)]


def _sizing() -> Sizing:
    from corral.core.configuration.config import Config
    from corral.runtime.runtime import Runtime

    return Runtime(Config()).sizing


def _suggestion_row(each: dict[str, Any]) -> tuple[str, str, str, str]:
    return each["job"], each["reference"], format_bytes(each["download_bytes"]), each["about"]


def _match_row(each: dict[str, Any]) -> tuple[str, ...]:
    return (
        each["reference"],
        each["quantisation"],
        format_bytes(each["download_bytes"]),
        f"in {each['fits_in']}" if each["fits_in"] else "no",
        f"{each['downloads']:,}",
        "gated: ask for access first" if each["gated"] else "",
    )
