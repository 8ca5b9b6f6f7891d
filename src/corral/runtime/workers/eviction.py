"""Decides which models must go for another to load. Pure: it takes values and returns values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from corral.core.errors import DoesNotFit
from corral.planner import defaults
from corral.planner.machine import Machine
from corral.planner.plan import Plan


@dataclass(frozen=True, slots=True)
class Resident:
    key: str
    ram_bytes: int
    vram_bytes: tuple[int, ...]
    busy: bool
    last_used: float


def make_room(
    machine: Machine,
    residents: Sequence[Resident],
    most: int | None,
    fit: Callable[[Machine], Plan],
    context: int = 0,
) -> tuple[list[Resident], Machine, Plan]:
    """The residents to evict, what the others leave, and the plan for that. `machine` is as if it
    had no residents.

    Sharing may cost the newcomer slots and spare tokens, but not the `context` that it needs, nor
    a GPU that an idle resident holds.
    """
    alone = fit(machine)
    least = min(alone.context, max(context, defaults.CONTEXT))
    order = sorted(residents, key=lambda resident: (resident.busy, resident.last_used))
    for count, following in enumerate(order):
        if most is not None and len(order) - count >= most:
            continue
        try:
            plan = fit(left := _without(machine, order[count:]))
        except DoesNotFit:
            continue
        if plan.context >= least and (plan.placement == alone.placement or following.busy):
            # It could grow as far as it could alone, by evicting more when the time comes.
            return order[:count], left, replace(plan, context_limit=alone.context_limit)
    return order, machine, alone


def _without(machine: Machine, residents: Sequence[Resident]) -> Machine:
    gpus = tuple(
        replace(gpu, free_bytes=max(gpu.free_bytes - _held_on(at, residents), 0))
        for at, gpu in enumerate(machine.gpus)
    )
    ram_bytes = machine.ram_bytes - sum(resident.ram_bytes for resident in residents)
    return replace(machine, ram_bytes=max(ram_bytes, 0), gpus=gpus)


def _held_on(gpu: int, residents: Sequence[Resident]) -> int:
    return sum(sum(resident.vram_bytes[gpu : gpu + 1]) for resident in residents)
