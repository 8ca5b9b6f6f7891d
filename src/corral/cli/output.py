"""What the commands print. Answers go to standard output, all else to standard error."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer


def stored_names(incomplete: str) -> list[str]:
    """For the shell's completion."""
    from corral.core.configuration.home import find_home
    from corral.store.store import Store

    return [
        model.name for model in Store(find_home()).models() if model.name.startswith(incomplete)
    ]


JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MODEL_HELP = "A stored name, a path, or a model on Hugging Face or in a registry."
ModelArgument = Annotated[str, typer.Argument(help=MODEL_HELP, autocompletion=stored_names)]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """`text` with nothing that a terminal would act on. Each character is judged alone, so it
    makes no difference where a stream is cut."""
    return _CONTROLS.sub(lambda found: "␛" if found[0] == "\x1b" else "", text)


def tell(message: str) -> None:
    print(harmless(message), file=sys.stderr, flush=True)


def complain(message: str) -> None:
    tell(f"error: {message}")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print(format_table(rows))


def format_table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[" ".join(harmless(str(cell)).splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
