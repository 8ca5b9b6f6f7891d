"""`corral engine`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from corral.cli.output import JsonFlag, print_json, print_table, tell
from corral.core.errors import EngineError, InvalidRequest
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    from corral.engine.builds.binaries import Binaries
    from corral.engine.builds.engines import Engines

app = typer.Typer(invoke_without_command=True)

Name = Annotated[str, typer.Argument(help="An engine's name, as `corral engine` shows it.")]
NameOption = Annotated[str, typer.Option(help="What to call it.")]


@app.callback()
def show(context: typer.Context, json: JsonFlag = False) -> None:
    """Show the engines, devices and CPU features in use."""
    if context.invoked_subcommand:
        return
    from corral.core.configuration.config import Config
    from corral.engine.builds.status import report

    config = Config()
    status = report(config.home, config.settings)
    if json:
        print_json(status)
        return
    origin = status["program"] or "xllamacpp"
    rows: list[tuple[str, Any]] = [
        ("Engine", f"{status['engine']}: llama.cpp, from {origin} {status['version']}"),
        ("Problem", status["problem"]),
        *(("GPU", card["summary"]) for card in status["gpus"]),
        ("GPU build", status["gpu_build"]),
        ("Fallback", ", ".join(status["chain"][1:])),
        ("Kernels", status["kernels"]),
        *(
            (f"Own {name.replace('_', ' ')}", ", ".join(kinds))
            for name, kinds in status["own_kernels"].items()
        ),
        ("Hooks", ", ".join(status["hooks"])),
        *(("Left out", f"{name}: {why}") for name, why in status["hooks_left_out"].items()),
        ("Llguidance", "yes" if status["has_llguidance"] else "no"),
        ("Threads", status["threads"]),
    ]
    for device in status["devices"]:
        size = format_bytes(device["total_bytes"])
        rows.append(("Device", f"{device['name']}: {device['description']}, {size}"))
    rows.append(("Features", " ".join(status["features"])))
    for binary in status["binaries"]:
        size = f", {format_bytes(binary['disk_bytes'])}" if binary["disk_bytes"] else ""
        rows.append(("Binary", f"{binary['name']}: {binary['version']}{size}, {binary['program']}"))
    rows += [("Disk", format_bytes(status["disk_bytes"])), ("Advice", status["advice"])]
    print_table([row for row in rows if row[1]])


@app.command()
def tune() -> None:
    """Build, test and use kernels made for this CPU, and the hooks."""
    from corral.engine.builds import setup
    from corral.library.bars import Bars

    engines = _engines()
    try:
        with Bars() as bars:
            setup.tune(engines, bars, again=True)
    except EngineError as error:
        raise EngineError(f"No native kernels: {error.cause}.", error.log) from None
    tell("Native kernels are ready.")


@app.command()
def install(
    backend: Annotated[
        Literal["cuda", "rocm", "vulkan"] | None,
        typer.Argument(case_sensitive=False, help="[default: the best for this machine's GPU]"),
    ] = None,
) -> None:
    """Get, test and use an engine for the GPU. The first run does this by itself."""
    from corral.engine.builds import setup
    from corral.library.bars import Bars

    engines = _engines()
    with Bars() as bars:
        build = engines.gpu.install(backend, bars)
        setup.tune(engines, bars)
    if chosen := engines.binaries.chosen:
        tell(f"Installed {build.name}. To use it, not {chosen.name}: corral engine use builtin")
    else:
        tell(f"Models will load on the GPU, with {build.name}.")


@app.command()
def add(
    path: Annotated[str, typer.Argument(help="The binary, its folder, or its name on PATH.")],
    name: NameOption = "custom",
) -> None:
    """Test a llama-server binary, and register it."""
    import os
    import shutil

    program = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
    if program.is_dir():
        program /= "llama-server"
    elif not program.exists():
        program = Path(shutil.which(path) or program)
    if not program.is_file():
        raise InvalidRequest(f"There is no program at {program}.", "path")
    engine = _binaries().add(name, program.absolute())
    tell(f"Added llama-server {engine.version}. To serve with it: corral engine use {name}")


@app.command()
def use(name: Name) -> None:
    """Load models on this engine from now on. `builtin` is the one that comes with Corral."""
    _binaries().use(name)
    tell(f"Models will load on {name}.")


@app.command()
def update(
    image: Annotated[
        str | None, typer.Argument(help="An OCI image. Default: the last one, or llama.cpp's.")
    ] = None,
    name: NameOption = "image",
    plain_http: Annotated[
        bool, typer.Option("--plain-http", help="Reach the registry without TLS.")
    ] = False,
) -> None:
    """Install, test and use the llama-server in an OCI image."""
    from corral.engine.builds import update as images
    from corral.library.bars import Bars

    binaries = _binaries()
    with Bars() as bars:
        is_new = images.update(binaries, name, image, bars, plain_http=plain_http)
    tell(f"Installed a new {name}." if is_new else f"{name} is up to date.")
    use(name)


@app.command("rm")
def remove(name: Name) -> None:
    """Forget an engine. Its files go only if Corral installed them. `gpu` is the GPU's."""
    if name == "gpu":
        _engines().gpu.remove()
        tell("Removed gpu. The next run gets it again, unless the setting `gpu_install` is off.")
    else:
        _binaries().remove(name)
        tell(f"Removed {name}.")


def _engines() -> Engines:
    from corral.core.configuration.config import Config
    from corral.engine.builds.engines import Engines

    config = Config()
    return Engines(config.home, config.settings)


def _binaries() -> Binaries:
    from corral.core.configuration.home import find_home
    from corral.engine.builds.binaries import Binaries

    return Binaries(find_home())
