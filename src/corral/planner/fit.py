"""Chooses a worker's size: first the context, then the most on a GPU, then the slots."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

from corral.core.errors import DoesNotFit, Unsupported
from corral.core.settings import LoadSettings
from corral.core.units import format_bytes
from corral.gguf.header import Header
from corral.planner import defaults
from corral.planner.estimate import (
    CONTEXT_STEP,
    KV_TYPES,
    Bytes,
    Size,
    estimate,
    projector_bytes,
)
from corral.planner.machine import Machine
from corral.planner.placement import Placement, Placer, usable
from corral.planner.plan import Needs, Plan
from corral.planner.shape import Shape, shape_of


@dataclass(frozen=True, slots=True)
class Parts:
    """The headers of all that a worker loads. `weights` has one for each shard."""

    weights: tuple[Header, ...]
    projector: Header | None = None
    adapters: tuple[Header, ...] = ()
    draft: Header | None = None


def fit(parts: Parts, settings: LoadSettings, needs: Needs, machine: Machine) -> Plan:
    plan, problem = attempt(parts, settings, needs, machine)
    if problem:
        raise DoesNotFit(f"The model {problem}")
    return plan


def attempt(
    parts: Parts, settings: LoadSettings, needs: Needs, machine: Machine
) -> tuple[Plan, str | None]:
    """The plan; or, where none fits, the least that the settings allow and what is wrong."""
    return _Search(parts, settings, needs, machine).run()


class _Search:
    def __init__(
        self, parts: Parts, settings: LoadSettings, needs: Needs, machine: Machine
    ) -> None:
        self.parts, self.settings, self.needs, self.machine = parts, settings, needs, machine
        self.shape = shape_of(parts.weights, parts.adapters)
        self.speculates = (
            self.shape.generates and settings.speculate is not False and not needs.logprobs
        )
        self.draft = shape_of([parts.draft]) if parts.draft and self.speculates else None
        self.kv_type = settings.kv_type or defaults.KV_TYPE
        flash = settings.flash_attention
        self.flash_attention = defaults.FLASH_ATTENTION if flash is None else flash
        self.longest = int(self.shape.trained_context * (settings.rope_scale or 1))
        _check_model(self.shape, settings, self.longest)
        _check_gpus(settings, machine)
        if settings.batch and not self.shape.generates:
            self.longest = min(self.longest, settings.batch)

    def run(self) -> tuple[Plan, str | None]:
        settings, few = self.settings, self.settings.slots or 1
        least = settings.ctx or min(defaults.LEAST_CONTEXT, self.longest)
        limit = self.largest_context(least, settings.ctx or self.longest, few)
        wanted = defaults.CONTEXT if self.shape.generates else defaults.ENCODER_CONTEXT
        while wanted < min(self.needs.context, self.longest):
            wanted *= 2
        wanted = settings.ctx or min(wanted, self.longest)
        context = min(wanted, limit) or least

        slots = self.slots_for(context)
        placer = self.placer(context, few)
        placement = placer.best()
        # A further slot is not worth a layer on the CPU.
        while slots > few:
            wider = self.placer(context, slots).best()
            if wider.fits and wider.merit >= placement.merit:
                placement = wider
                break
            slots -= 1
        split = placement.split if any(placement.split) else ()
        plan = Plan(
            context=context,
            context_limit=limit,
            slots=slots,
            batch=self.size(context, slots).batch,
            threads=settings.threads or self.machine.cores,
            speculates=self.speculates,
            gpu_layers=sum(split),
            tensor_split=tuple(map(float, split)),
            main_gpu=split.index(max(split)) if split else 0,
            cpu_expert_layers=placement.cpu_expert_layers,
            mmap=placement.mmap,
            kv_type=self.kv_type,
            flash_attention=self.flash_attention,
            checkpoints=0 if self.shape.rewinds else defaults.CHECKPOINTS,
            devices=placement.devices,
        )
        return plan, None if limit else self.explain(placement, context, slots)

    def size(self, context: int, slots: int) -> Size:
        # An encoder reads each text in one batch.
        batch = self.settings.batch or (defaults.BATCH if self.shape.generates else context)
        return Size(context, slots, batch, self.kv_type, self.flash_attention, self.speculates)

    def placer(self, context: int, slots: int) -> Placer:
        size, projector = self.size(context, slots), Bytes()
        if self.parts.projector:
            projector = projector_bytes(self.parts.projector, self.flash_attention)
        draft = estimate(self.draft, size).total if self.draft else Bytes()
        cost = estimate(self.shape, size)
        return Placer(self.shape, cost, projector, draft, self.settings, self.machine)

    def largest_context(self, least: int, most: int, slots: int) -> int:
        """The largest that fits within those bounds, or 0."""

        def overflows(context: int) -> bool:
            return not self.placer(context, slots).best().fits

        if not overflows(most):
            return most
        steps = range(least, most, CONTEXT_STEP)
        fitting = bisect_left(steps, True, key=overflows)
        return steps[fitting - 1] if fitting else 0

    def slots_for(self, context: int) -> int:
        """How many the KV budget allows on this machine."""
        if self.settings.slots:
            return self.settings.slots
        each = max(1, estimate(self.shape, self.size(context, 1)).total.kv)
        machine, weights = self.machine, self.shape.weights_bytes
        free = machine.ram_bytes + sum(gpu.free_bytes for gpu in machine.gpus if not gpu.unified)
        budget = max(defaults.KV_BUDGET_BYTES, weights * defaults.KV_SHARE_OF_WEIGHTS)
        budget = min(budget, free * defaults.KV_SHARE_OF_FREE)
        return max(1, min(defaults.SLOTS, int(budget // each)))

    def explain(self, placement: Placement, context: int, slots: int) -> str:
        short = [x for x in placement.devices if x.total_bytes > usable(x.free_bytes)]
        amounts = [
            f"{format_bytes(x.total_bytes)} of {x.name}, where {format_bytes(usable(x.free_bytes))}"
            f" of {format_bytes(x.free_bytes)} can be used"
            for x in short
        ]
        need = ", and ".join(amounts) or "more unified memory than the GPU may use"
        least = min(defaults.LEAST_CONTEXT, context)
        if smaller := self.largest_context(least, context, slots):
            advice = f"ctx={smaller} would fit"
        elif slots > 1 and (smaller := self.largest_context(least, context, 1)):
            advice = f"ctx={smaller} with slots=1 would fit"
        elif self.settings.gpu_layers is not None and self.machine.gpus:
            advice = "Leave gpu_layers unset, or choose a smaller quantisation"
        else:
            weights = sum(device.weights_bytes for device in placement.devices)
            advice = (
                f"Its weights take {format_bytes(weights)}: choose a smaller quantisation or model"
            )
        times = f" in each of {slots} slots" if slots > 1 else ""
        return f"does not fit: with a context of {context:,}{times} it needs {need}. {advice}."


def _check_model(shape: Shape, settings: LoadSettings, longest: int) -> None:
    if settings.ctx and settings.ctx > longest:
        raise Unsupported(
            f"ctx is {settings.ctx:,}, but this model reads at most {longest:,} tokens. "
            "Lower ctx, or raise rope_scale.",
            "ctx",
        )
    if not shape.generates and settings.batch and settings.batch < (settings.ctx or 0):
        raise Unsupported("This model reads a text in one batch: raise batch to ctx.", "batch")
    block = KV_TYPES[settings.kv_type or defaults.KV_TYPE].block_elements
    if block > 1 and settings.flash_attention is False:
        raise Unsupported(f"kv_type {settings.kv_type} needs flash_attention on.", "kv_type")
    if any(length % block for length in shape.head_lengths):
        raise Unsupported(
            f"kv_type {settings.kv_type} needs heads whose length is a multiple of {block}, "
            "which this model's are not. Use f16.",
            "kv_type",
        )


def _check_gpus(settings: LoadSettings, machine: Machine) -> None:
    count, shares, main = len(machine.gpus), settings.tensor_split, settings.main_gpu
    seen = f"the engine sees {count} GPU{'s' * (count != 1)}. See: corral engine"
    if settings.gpu_layers and not count:
        raise Unsupported(f"gpu_layers is {settings.gpu_layers}, but {seen}", "gpu_layers")
    if main is not None and main >= count:
        raise Unsupported(f"main_gpu is {main}, counted from 0, but {seen}", "main_gpu")
    if shares and (len(shares) != count or not any(shares)):
        raise Unsupported(
            f"tensor_split needs a share for each GPU, not all zero, and {seen}", "tensor_split"
        )
    if shares and main is not None:
        raise Unsupported(
            "main_gpu keeps a model on one GPU and tensor_split spreads it. Set only one.",
            "main_gpu",
        )
