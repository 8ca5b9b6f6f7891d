"""Serves a model for the length of a self-test."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from corral.core.configuration.settings import LoadSettings
from corral.engine.builds.engine import Engine
from corral.engine.client.worker import Worker
from corral.engine.process.launch import Files, Launch
from corral.gguf.header import read_header
from corral.planner.plan import Plan


@contextlib.asynccontextmanager
async def serving(engine: Engine, model: Path, plan: Plan, home: Path) -> AsyncIterator[Worker]:
    launch = Launch(Files(model, read_header(model)), LoadSettings(), plan)
    worker = await Worker.start(engine, launch, home)
    try:
        yield worker
    finally:
        await worker.process.stop()
