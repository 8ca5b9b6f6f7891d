"""The commands that look after the store."""

from __future__ import annotations

import time
from typing import Annotated

import typer

import corral
from corral.cli.output import JsonFlag, ModelArgument, print_json, print_table, tell
from corral.core.units import format_bytes


def pull(
    model: ModelArgument,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it is too large to run here.")
    ] = False,
) -> None:
    """Fetch a model, or bring it up to date."""
    stored = corral.pull(model, force=force)
    tell(f"{stored.name} is ready ({format_bytes(stored.size_bytes)}).")


def list_models(json: JsonFlag = False) -> None:
    """List the stored models."""
    from corral.core.home import find_home
    from corral.store.store import Store

    models = Store(find_home()).models()
    if json:
        print_json(
            [{"name": m.name, "size_bytes": m.size_bytes, "modified": m.modified} for m in models]
        )
        return
    rows = [
        (m.name, format_bytes(m.size_bytes), time.strftime("%F %R", time.localtime(m.modified)))
        for m in models
    ]
    print_table([("NAME", "SIZE", "MODIFIED"), *rows])
