"""Starts a worker on one engine, and records whose fault it was if another had to take over."""

import asyncio
import logging
from pathlib import Path

from corral.core.errors import EngineError
from corral.engine.builds.engine import BuildFailure, Engine
from corral.engine.builds.engines import Engines
from corral.engine.builds.setup import warn_of_stock_kernels
from corral.engine.client.device_sampling import calibrate
from corral.engine.client.worker import Worker
from corral.engine.process.launch import Launch
from corral.engine.process.process import Crashed, Interrupted, OutOfMemory

log = logging.getLogger("corral")


async def start_worker(engines: Engines, engine: Engine, launch: Launch) -> Worker:
    if engine.program:
        engine = await asyncio.to_thread(engines.binaries.current, engine)
    try:
        return await _start(engine, launch, engines.home)
    except Crashed as error:
        # Only a second time shows that it was the engine's own doing.
        log.info("%s Trying once more.", error.cause)
    return await _start(engine, launch, engines.home)


def is_engines_fault(error: EngineError) -> bool:
    """A lack of memory or somebody's signal says nothing about the kernels or the hooks."""
    return not isinstance(error, OutOfMemory | Interrupted)


def blame(engines: Engines, engine: Engine, error: EngineError) -> None:
    """`engine` failed a load that a later one managed, so the model was not at fault."""
    cause = error.cause.rstrip(".")
    if engine.name == "native" and is_engines_fault(error):
        reason = f"they failed where the stock ones work ({cause})"
        engines.kernels.condemn(BuildFailure(reason))
        warn_of_stock_kernels(reason)
    else:
        log.warning("The engine `%s` failed, so a slower one is used. %s.", engine.name, cause)


def blame_hooks(engines: Engines, engine: Engine, error: EngineError) -> None:
    """`engine` failed a load that it managed without its hooks."""
    reason = f"a load failed with the hooks, and worked without ({error.cause.rstrip('.')})"
    failures = dict.fromkeys((library.stem for library in engine.hooks), reason)
    engines.hooks.leave_out(engine, engines.hooks.failures(engine) | failures)


async def _start(engine: Engine, launch: Launch, home: Path) -> Worker:
    worker = await Worker.start(engine, launch, home)
    try:
        worker.device_sampling = await calibrate(worker, home)
    except BaseException:
        await worker.process.stop()
        raise
    return worker
