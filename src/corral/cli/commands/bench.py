"""`corral bench`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

from typer import Option

from corral.cli import target
from corral.cli.output import JsonFlag, ModelArgument, print_json, print_table


def bench(
    model: ModelArgument,
    rounds: Annotated[int, Option(min=1, help="How often each trial runs.")] = 3,
    json: JsonFlag = False,
) -> None:
    """Measure a model's speed on this machine."""
    import asyncio

    from corral.core.configuration.config import Config
    from corral.engine.builds.engines import Engines
    from corral.engine.builds.setup import tune
    from corral.library.api import load_on
    from corral.library.bars import Bars
    from corral.library.bench import Bench

    if not target.server():
        # Otherwise it would time the stock kernels, beside a compiler.
        config = Config()
        with Bars() as bars:
            tune(Engines(config.home, config.settings), bars)
    with load_on(target.server(), model, {}) as loaded, Bars() as bars:
        trials = Bench(loaded._async)
        speeds = asyncio.run(trials.run(rounds, bars))
    if json:
        found = {speed.name: asdict(speed) for speed in speeds}
        print_json({"model": loaded.name, "engine": loaded.info.engine, "speeds": found})
        return
    rows = [
        (s.name, f"{s.median:.1f} {s.unit}", f"{s.least:.1f} to {s.most:.1f}", s.what)
        for s in speeds
    ]
    print_table([("TRIAL", "MEDIAN", "RANGE", "WHAT"), *rows])
