"""Where a worker runs, in words for its user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from corral.core.configuration.settings import LoadSettings
from corral.planner.machine import Gpu
from corral.planner.plan import Plan


@dataclass(frozen=True, slots=True)
class Location:
    device: str
    slowdown: str | None = None
    """Why a GPU of this machine holds none of the model, or only a part."""
    is_outdated: Callable[[], bool] = bool
    """Whether the GPU's engine or the native kernels have arrived since."""


def device_of(plan: Plan, gpus: Sequence[Gpu]) -> str:
    """Such as `CPU`, or `2 x RTX 3090 (20 of 33 layers) and CPU`."""
    used = (gpu for gpu, layers in zip(gpus, plan.tensor_split, strict=False) if layers)
    counts = Counter(gpu.description or gpu.name for gpu in used)
    names = " and ".join(name if n == 1 else f"{n} x {name}" for name, n in counts.items())
    if plan.all_on_gpu or not names:
        return names or "CPU"
    if plan.gpu_layers < plan.layers:
        names += f" ({plan.gpu_layers} of {plan.layers} layers)"
    experts = plan.cpu_expert_layers
    return f"{names} and CPU" + (f" (the experts of {experts} layers)" if experts else "")


def shortfall(plan: Plan, settings: LoadSettings) -> str | None:
    """For an engine that has GPUs: why they do not hold the whole model."""
    if plan.all_on_gpu:
        return None
    if settings.gpu_layers is not None and settings.gpu_layers < plan.layers:
        return f"Its gpu_layers is {settings.gpu_layers}, which is slower than all of them."
    return (
        f"The GPU's free memory holds {'only a part' if plan.gpu_layers else 'none'} of it, "
        "which is slower. `corral fit` shows which quantisations would fit."
    )
