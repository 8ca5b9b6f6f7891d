"""The pool at one moment. This is all that the server, the cluster and the library see of it."""

from __future__ import annotations

from dataclasses import dataclass

from corral.runtime.models.spec import Spec
from corral.runtime.workers.status_files import Status


@dataclass(frozen=True, slots=True)
class ModelStatus:
    spec: Spec
    worker: Status
    in_use: bool
    last_used: float
    """On the monotonic clock."""


@dataclass(frozen=True, slots=True)
class PoolStatus:
    models: tuple[ModelStatus, ...]
    loads: int
    crashes: int
    troubles: tuple[str, ...]
    """What is wrong with the workers, a sentence for each."""

    def of(self, spec: Spec) -> Status | None:
        return next((model.worker for model in self.models if model.spec.key == spec.key), None)
