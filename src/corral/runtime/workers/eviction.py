"""Decides which models must go for another to load. Pure: it takes values and returns values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from corral.core.errors import DoesNotFit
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
    machine: Machine, tenants: Sequence[Tenant], most: int | None, fit: Callable[[Machine], Plan]
) -> tuple[list[Tenant], Plan]:
    """The tenants to evict, and the plan to load then. `machine` is as if it had no tenants.

    Sharing may cost the newcomer slots, but no context, and no GPU that an idle tenant holds.
    """
    alone = fit(machine)
    order = sorted(tenants, key=lambda tenant: (tenant.busy, tenant.last_used))
    for count, following in enumerate(order):
        if most is not None and len(order) - count >= most:
            continue
        try:
            plan = fit(_without(machine, order[count:]))
        except DoesNotFit:
            continue
        placed = (plan.gpu_layers, plan.cpu_expert_layers) == (
            alone.gpu_layers,
            alone.cpu_expert_layers,
        )
        if plan.context >= alone.context and (placed or following.busy):
            # It could grow as far as it could alone, by evicting more when the time comes.
            return order[:count], replace(plan, context_limit=alone.context_limit)
    return order, alone


def _without(machine: Machine, tenants: Sequence[Tenant]) -> Machine:
    gpus = tuple(
        replace(gpu, free_bytes=max(gpu.free_bytes - held_on(at, tenants), 0))
        for at, gpu in enumerate(machine.gpus)
    )
    ram_bytes = machine.ram_bytes - sum(tenant.ram_bytes for tenant in tenants)
    return replace(machine, ram_bytes=max(ram_bytes, 0), gpus=gpus)


def held_on(gpu: int, tenants: Sequence[Tenant]) -> int:
    return sum(sum(tenant.vram_bytes[gpu : gpu + 1]) for tenant in tenants)
