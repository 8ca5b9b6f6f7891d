"""The facts of a loaded model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from corral.store.local.summary import summarise

if TYPE_CHECKING:
    from corral.engine.process.launch import Files
    from corral.planner.plan import Plan
    from corral.runtime.models.spec import Spec
    from corral.runtime.workers.status_files import Status


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a model can do, and how it was loaded."""

    name: str
    abilities: tuple[str, ...]
    """Of `generate`, `chat`, `reason`, `infill`, `vision`, `embed` and `rerank`."""
    context: int
    """The most tokens that a request can have where the model runs, with its reply."""
    trained_context: int
    dimensions: int | None
    """The length of an embedder's vectors."""
    slots: int
    """Requests that run at once."""
    engine: str
    device: str
    """Where it runs, in words."""
    slowdown: str | None
    """Why a GPU of its machine holds none of it, or only a part."""


def info_of(spec: Spec, files: Files, plan: Plan, worker: Status | None) -> ModelInfo:
    """Blocks. `worker` is None if the model was stopped as it loaded."""
    header = files.header
    if spec.load.template or spec.load.projector:
        summary = summarise([header], files.template, files.projector is not None)
    else:
        summary = spec.model.summary()
    width = header.get("embedding_length_out") or header.get("embedding_length")
    return ModelInfo(
        name=spec.name,
        abilities=summary.abilities,
        context=plan.context_limit,
        trained_context=summary.trained_context,
        dimensions=width if "embed" in summary.abilities else None,
        slots=plan.slots,
        engine=worker.engine if worker else "",
        device=worker.device if worker else "",
        slowdown=worker.slowdown if worker else None,
    )
