"""Decides which models must go for another to load. Pure: it takes values and returns values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from corral.core.errors import DoesNotFit
from corral.planner import defaults
from corral.planner.machine import Machine
from corral.planner.plan import Plan


@dataclass(frozen=True, slots=True)
class Tenant:
    key: str
    ram_bytes: int
    vram_bytes: tuple[int, ...]
    busy: bool
    last_used: float


def make_room(
    machine: Machine,
    tenants: Sequence[Tenant],
    most: int | None,
    fit: Callable[[Machine], Plan],
    context: int = 0,
) -> tuple[list[Tenant], Machine, Plan]:
    """The tenants to evict, what the others leave, and the plan for that. `machine` is as if it
    had no tenants.

    Sharing may cost the newcomer slots and spare tokens, but not the `context` that it needs, nor
    a GPU that an idle tenant holds.
    """
    alone = fit(machine)
    least = min(alone.context, max(context, defaults.CONTEXT))
    order = sorted(tenants, key=lambda tenant: (tenant.busy, tenant.last_used))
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


def _without(machine: Machine, tenants: Sequence[Tenant]) -> Machine:
    gpus = tuple(
        replace(gpu, free_bytes=max(gpu.free_bytes - _held_on(at, tenants), 0))
        for at, gpu in enumerate(machine.gpus)
    )
    ram_bytes = machine.ram_bytes - sum(tenant.ram_bytes for tenant in tenants)
    return replace(machine, ram_bytes=max(ram_bytes, 0), gpus=gpus)


def _held_on(gpu: int, tenants: Sequence[Tenant]) -> int:
    return sum(sum(tenant.vram_bytes[gpu : gpu + 1]) for tenant in tenants)
