"""Sizes a model against this machine without loading it, or even downloading it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from corral.core.configuration.config import Config
from corral.core.configuration.settings import LoadSettings
from corral.core.errors import DoesNotFit
from corral.core.util.progress import Progress
from corral.engine.builds import forecast
from corral.engine.builds.engines import Engines
from corral.gguf.header import read_header
from corral.planner.fit import Parts, attempt
from corral.planner.hardware import free_ram_bytes, this_machine, total_ram_bytes
from corral.planner.machine import Machine
from corral.planner.plan import DeviceMemory, Plan
from corral.runtime.models.drafting import with_drafter
from corral.runtime.models.gpu_hints import hints_among, within_reach
from corral.store.model import Preview
from corral.store.store import Store


@dataclass(frozen=True, slots=True)
class Fit:
    """How a model would load. Where it does not fit, the figures are the least that it needs."""

    model: str
    fits: bool
    reason: str | None
    """Why it does not fit, and what would."""
    context: int
    """The most tokens in one request, with its reply."""
    context_limit: int
    """The most that the context could grow to here."""
    slots: int
    gpu_layers: int
    ram_bytes: int
    vram_bytes: int
    devices: tuple[DeviceMemory, ...]
    quantisations: Mapping[str, Fit]
    """Each tag that the source offers, smallest first. Empty for a model that is here already."""
    tokens: int = 0
    """Tokens in the KV cache, which all slots share."""
    draft_head: str | None = None
    """The kind of head that would draft for it, such as `mtp`."""
    starting_ram_bytes: int = 0
    """What it takes once loaded. `ram_bytes` is the ceiling, with every cache full."""
    download_bytes: int = 0
    """About what a pull fetches. 0 for a model that is here, and among `quantisations`."""


class Sizing:
    """Its methods block, on the disk, the network or the engine."""

    def __init__(self, config: Config, store: Store, engines: Engines) -> None:
        self._config, self._store, self._engines = config, store, engines

    def fit(
        self,
        reference: str,
        overrides: Mapping[str, Any],
        progress: Progress,
        *,
        paths: bool = True,
    ) -> Fit:
        # A mistyped setting is reported before the network is asked.
        self._config.for_model(reference, overrides)
        preview = self._store.preview(
            reference, progress=progress, check=self.require_room, paths=paths
        )
        settings = self._config.for_model(preview.name, overrides, preview.package.settings).load
        draft = self._store.preview(settings.draft, progress=progress) if settings.draft else None
        parts = Parts(
            preview.weights,
            read_header(settings.projector) if settings.projector else preview.projector,
            (*preview.adapters, *(read_header(path) for path, _ in settings.adapters)),
        )
        drafter = draft.weights[0] if draft else preview.draft_head
        parts = with_drafter(preview.name, parts, settings, drafter)
        machine = self._as_loads_see(self._machine(free_ram_bytes()), parts, settings)
        own = [name for name, value in overrides.items() if value is not None]
        hints = hints_among(preview.package.settings, own, self._config.in_force(preview.name))
        settings = within_reach(parts, settings, hints, preview.package.context, machine)
        return _judge(preview, parts, settings, machine)

    def require_room(self, preview: Preview) -> None:
        """Refuses a model that could not run even with all of the RAM to itself."""
        parts = Parts(preview.weights, preview.projector, preview.adapters)
        settings, machine = LoadSettings(speculate=False), self._machine(total_ram_bytes())
        # Asking of the engine may start a process, which a model with room to spare can do without.
        if not attempt(parts, settings, 0, replace(machine, ram_bytes=machine.ram_bytes // 2))[1]:
            return
        found = _judge(preview, parts, settings, self._as_loads_see(machine, parts, settings))
        if not found.fits:
            tags = [tag for tag, other in found.quantisations.items() if other.fits]
            others = f" These would fit: {', '.join(tags)}." if tags else ""
            raise DoesNotFit(
                f"{found.reason}{others} To fetch it anyway: corral pull --force {preview.name}"
            )

    def whole_machine(self) -> Machine:
        """With all of its RAM, and its GPUs."""
        return self._with_gpus(self._machine(total_ram_bytes()))

    def _machine(self, ram_bytes: int) -> Machine:
        return this_machine(ram_bytes, self._config.settings)

    def _as_loads_see(self, machine: Machine, parts: Parts, settings: LoadSettings) -> Machine:
        """A check, a pull and a load must come to one verdict."""
        engine = forecast.expected_engine(self._engines)
        kernels = forecast.describe_cpu(self._engines, engine, parts, settings)
        return forecast.with_engine(self._with_gpus(machine), engine, kernels)

    def _with_gpus(self, machine: Machine) -> Machine:
        return replace(machine, gpus=forecast.expected_gpus(self._engines))


def _judge(preview: Preview, parts: Parts, settings: LoadSettings, machine: Machine) -> Fit:
    def judged(parts: Parts) -> Fit:
        plan, problem = attempt(parts, settings, preview.package.context, machine)
        return Fit(
            model=preview.name,
            fits=problem is None,
            reason=problem and f"{preview.name} {problem}",
            context=plan.context,
            context_limit=plan.context_limit,
            slots=plan.slots,
            gpu_layers=plan.gpu_layers,
            ram_bytes=plan.ram_bytes,
            vram_bytes=sum(plan.vram_bytes),
            devices=plan.devices,
            quantisations={},
            tokens=plan.tokens,
            draft_head=plan.draft_head,
            starting_ram_bytes=plan.ram_bytes - _later_bytes(plan, machine),
        )

    own_bytes = preview.variants.get(preview.variant or "", 1)
    by_size = sorted(preview.variants.items(), key=lambda item: item[1])
    others = {tag: judged(_scaled(parts, size / own_bytes)) for tag, size in by_size}
    return replace(judged(parts), quantisations=others, download_bytes=preview.download_bytes)


def _later_bytes(plan: Plan, machine: Machine) -> int:
    """With the hook, a KV cache on the CPU takes memory only as it fills."""
    ram, is_lazy = plan.devices[0], machine.has_lazy_memory and not plan.shared_bytes
    return ram.snapshot_bytes + ram.kv_bytes * is_lazy


def _scaled(parts: Parts, ratio: float) -> Parts:
    """Stands in for another quantisation, whose own header would be megabytes more to fetch."""
    shards = (
        replace(h, tensors=[replace(t, size_bytes=int(t.size_bytes * ratio)) for t in h.tensors])
        for h in parts.weights
    )
    return replace(parts, weights=tuple(shards))
