"""`corral engine`."""

from __future__ import annotations

import typer

from corral.cli.output import JsonFlag, print_json, print_table, tell
from corral.core.errors import EngineError
from corral.core.units import format_bytes

app = typer.Typer(invoke_without_command=True)


@app.callback()
def show(context: typer.Context, json: JsonFlag = False) -> None:
    """Show the engine, devices and CPU features in use."""
    if context.invoked_subcommand:
        return
    from dataclasses import asdict

    from corral.core.config import Config
    from corral.engine.engines import Engines
    from corral.engine.probe import probe_wheel
    from corral.planner.cores import usable_cores

    config = Config()
    engines = Engines(config.home, native=config.settings.native)
    engine = engines.chain()[0]
    probe = probe_wheel(engine.kernels)
    if engine.kernels:
        kernels = "native, built for this CPU"
    elif not config.settings.native:
        kernels = "stock (the setting `native` is off)"
    elif failure := engines.kernels.failure:
        kernels = f"stock (no native ones: {failure})"
    else:
        kernels = "stock (the first run builds native ones, as does `corral engine tune`)"
    if json:
        report = {"engine": engine.name, "version": engine.version, "kernels": kernels}
        print_json(report | {"threads": usable_cores(), **asdict(probe)})
        return
    print_table(
        [
            ("Engine", f"llama.cpp, from xllamacpp {engine.version}"),
            ("Kernels", kernels),
            ("Threads", usable_cores()),
            *(
                ("Device", f"{d.name}: {d.description}, {format_bytes(d.total_bytes)}")
                for d in probe.devices
            ),
            ("Features", " ".join(probe.features)),
        ]
    )


@app.command()
def tune() -> None:
    """Build, test and use kernels made for this CPU."""
    from corral.core.home import find_home
    from corral.engine.kernels import Kernels
    from corral.library.bars import Bars

    kernels = Kernels(find_home())
    try:
        with Bars() as bars:
            kernels.build(bars, again=kernels.library is None)
    except EngineError as error:
        raise EngineError(f"No native kernels: {error.cause}.", error.log) from None
    tell("Native kernels are ready.")
