"""`corral serve`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from corral.core.errors import InvalidSetting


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
    api_key: Annotated[
        list[str] | None, Option(help="A key that callers must send. Repeatable.")
    ] = None,
    no_auth: Annotated[
        bool, Option("--no-auth", help="Listen beyond loopback with no key.")
    ] = False,
    tls_cert: Annotated[Path | None, Option(help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, Option(help="The certificate's private key.")] = None,
    ray: Annotated[
        str | None, Option(help="Run on this Ray cluster: HOST:PORT, auto, or local to start one.")
    ] = None,
    replicas: Annotated[
        str | None, Option(help="With --ray: a count, or a range such as 1-4. [default: 1]")
    ] = None,
) -> None:
    """Serve the OpenAI, Anthropic, Ollama, TGI, Docker Model Runner and llama-server APIs."""
    from corral.core.configuration.config import Config

    flags = {"host": host, "port": port, "api_key": api_key or None, "no_auth": no_auth or None}
    config = Config(flags=flags | {"tls_cert": tls_cert, "tls_key": tls_key})
    if ray:
        from corral.cluster.main import serve_on_ray

        serve_on_ray(config, model, ray, replicas or "1")
    elif replicas:
        raise InvalidSetting("--replicas needs --ray.")
    else:
        from corral.server.main import serve

        serve(config, model)
