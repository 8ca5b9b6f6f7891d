"""The engines that this home can run, best first, and the fall from one to the next."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from corral.core.errors import EngineError
from corral.core.progress import Progress
from corral.engine import source
from corral.engine.kernels import Kernels
from corral.engine.launch import Launch
from corral.engine.worker import Worker

log = logging.getLogger("corral")


@dataclass(frozen=True, slots=True)
class Engine:
    name: str
    version: str
    kernels: Path | None = None


STOCK = Engine("stock", source.VERSION)


class Engines:
    def __init__(self, home: Path, *, native: bool) -> None:
        self._home = home
        self._native = native
        self.kernels = Kernels(home)

    @property
    def wants_tuning(self) -> bool:
        return self._native and self.kernels.untried

    def tune(self, progress: Progress) -> None:
        """Build the native kernels. A failure is worth one line, since the stock ones work."""
        try:
            self.kernels.build(progress)
        except EngineError as error:
            _warn_stock(error.cause)

    def chain(self) -> list[Engine]:
        library = self.kernels.library if self._native else None
        return [Engine("native", source.VERSION, library), STOCK] if library else [STOCK]

    async def start(self, launch: Launch) -> Worker:
        *better, last = self.chain()
        failure = None
        for engine in better:
            try:
                return await Worker.start(launch, engine.kernels, self._home)
            except EngineError as error:
                failure = error
        worker = await Worker.start(launch, last.kernels, self._home)
        if failure:
            # Only now is it known that the model was not to blame.
            reason = f"they failed where the stock ones work ({failure.cause.rstrip('.')})"
            self.kernels.condemn(reason)
            _warn_stock(reason)
        return worker


def _warn_stock(reason: str) -> None:
    log.warning(
        "Using the stock kernels, not native ones: %s. `corral engine tune` tries again.",
        reason.rstrip("."),
    )
