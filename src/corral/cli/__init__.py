"""The command line. Commands import what they need when they run, so that it starts fast."""

from __future__ import annotations

import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import corral
from corral.cli import target
from corral.cli.commands import (
    batch,
    bench,
    catalogue,
    engine,
    fit,
    launch,
    run,
    running,
    search,
    serve,
    service,
    store,
    upkeep,
    vectors,
)
from corral.cli.output import complain


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`--server` belongs to all commands, so it may also come after one."""
        words = args[: args.index("--")] if "--" in args else args
        for at, word in enumerate(words):
            if word.startswith("--server=") or (word == "--server" and at + 1 < len(words)):
                end = at + (2 if word == "--server" else 1)
                return super().parse_args(ctx, [*args[at:end], *args[:at], *args[end:]])
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Commands,
    help="Run open models on your own hardware.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=run.RunCommand)(run.run)
app.command()(batch.batch)
app.command()(search.search)
app.command()(serve.serve)
app.command()(launch.launch)
app.command()(store.pull)
app.command()(store.push)
app.command()(store.create)
app.command("cp")(store.copy)
app.command("import")(store.import_models)
app.command("list")(catalogue.list_models)
app.command("ls", hidden=True)(catalogue.list_models)
app.command()(catalogue.show)
app.command("rm")(upkeep.remove)
app.command()(upkeep.df)
app.command()(upkeep.prune)
app.command()(upkeep.verify)
app.command()(fit.fit)
app.command()(vectors.embed)
app.command()(vectors.rerank)
app.command()(vectors.tokenize)
app.command()(bench.bench)
app.command()(running.ps)
app.command()(running.stop)
app.command()(running.config)
app.add_typer(engine.app, name="engine")
app.add_typer(service.app, name="service")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"corral {corral.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each step, and the engine's own lines.")
    ] = False,
    server: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            show_default=False,
            help="Act on the Corral at this host or address. `local` overrides the setting.",
        ),
    ] = "",
) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("corral").setLevel(logging.DEBUG if verbose else logging.WARNING)
    is_help = not set(context.help_option_names).isdisjoint(sys.argv)
    # An empty address, as from a script's unset variable, must not pass for this machine.
    source = context.get_parameter_source("server")
    is_given = source is not None and source.name == "COMMANDLINE"
    target.choose(server if is_given else None, None if is_help else context.invoked_subcommand)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # A model may write any character, whatever the terminal can show. For a file or a pipe,
        # Windows would take its old code page.
        encoding = None if stream.isatty() and stream.encoding != "ascii" else "utf-8"
        stream.reconfigure(encoding=encoding, errors="replace")  # type: ignore[union-attr]
    command = typer.main.get_command(app)
    for flag in command.params:
        # For a default of None, which its completion flags have, Typer would import pydantic.
        flag.default = False if flag.default is None else flag.default
    try:
        # On Windows, Typer would expand a prompt's wildcards and variables.
        command(prog_name="corral", windows_expand_args=False)
    except corral.CorralError as error:
        complain(str(error))
        sys.exit(1)
    except OSError as error:
        # Output that cannot be written must not be flushed again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        complain(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
        sys.exit(1)
