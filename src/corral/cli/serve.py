"""`corral serve`."""

from __future__ import annotations

from typing import Annotated

from typer import Option


def serve(
    host: Annotated[
        str | None, Option(help="The address to listen on. [default: 127.0.0.1]")
    ] = None,
    port: Annotated[
        int | None, Option(help="The port; 0 takes a free one. [default: 11434]")
    ] = None,
    model: Annotated[
        str | None, Option(help="Pull and load this model; it answers requests that name none.")
    ] = None,
) -> None:
    """Serve the stored models over HTTP."""
    from corral.core.config import Config
    from corral.server.main import serve

    serve(Config(flags={"host": host, "port": port}), model)
