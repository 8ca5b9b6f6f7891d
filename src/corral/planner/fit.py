"""Chooses a worker's size: first the context, then the most on a GPU, then slots and tokens."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace

from corral.core.configuration.settings import LoadSettings
from corral.core.errors import DoesNotFit, Unsupported
from corral.core.util.units import format_bytes
from corral.gguf.draft_heads import DraftHead
from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.planner import defaults
from corral.planner.estimate import (
    CONTEXT_STEP,
    KV_TYPES,
    Bytes,
    Size,
    estimate,
    projector_bytes,
    state_size,
)
from corral.planner.machine import Machine
from corral.planner.placement import Placement, Placer, usable
from corral.planner.plan import DeviceMemory, Plan
from corral.planner.shape import Shape, shape_of


@dataclass(frozen=True, slots=True)
class Parts:
    """The headers of all that a worker loads. `weights` has one for each shard."""

    weights: tuple[Header, ...]
    projector: Header | None = None
    adapters: tuple[Header, ...] = ()
    draft: Header | None = None
    head: DraftHead | None = None
    """Unless the setting `draft` names it, a plan may leave it out."""


def fit(parts: Parts, settings: LoadSettings, context: int, machine: Machine) -> Plan:
    """`context` is what the longest waiting request needs, or 0."""
    plan, problem = attempt(parts, settings, context, machine)
    if problem:
        raise DoesNotFit(f"The model {problem}")
    return plan


def attempt(
    parts: Parts, settings: LoadSettings, context: int, machine: Machine
) -> tuple[Plan, str | None]:
    """The plan; or, where none fits, the least that the settings allow and what is wrong."""
    if not parts.head or settings.speculate is False:
        return _best(parts, settings, context, machine)
    is_safe = machine.can_switch_drafts or not _drafts_alone(
        shape_of(parts.weights), settings.slots
    )
    if settings.draft and not is_safe:
        raise Unsupported(
            "On this engine, a draft head for a recurrent model needs "
            f"slots={defaults.ROLLBACK_SLOTS} or fewer.",
            "draft",
        )
    if settings.draft:
        return _best(parts, settings, context, machine)
    plain, problem = _best(replace(parts, head=None), settings, context, machine)
    if problem or not is_safe:
        return plain, problem
    plan, lacks_room = _best(parts, settings, context, machine)
    # A draft head is worth some slots, but no layer on a GPU and no context that is needed.
    needed = min(max(context, defaults.CONTEXT), plain.context)
    if lacks_room or plan.placement < plain.placement or plan.context < needed:
        return plain, None
    # A longer request gets a worker without it.
    return replace(plan, context_limit=max(plan.context_limit, plain.context_limit)), None


def _drafts_alone(shape: Shape, slots: int | None) -> bool:
    return shape.rolls_back and (slots is None or slots > defaults.ROLLBACK_SLOTS)


def _best(
    parts: Parts, settings: LoadSettings, context: int, machine: Machine
) -> tuple[Plan, str | None]:
    plan, problem = _Search(parts, settings, context, machine).run()
    is_open = settings.flash_attention is None and KV_TYPES[plan.kv_type].block_elements == 1
    if is_open and not problem and (machine.kernels.flash_speedup or 1) < defaults.SLOW_FLASH:
        without = settings.model_copy(update={"flash_attention": False})
        other, _ = _Search(parts, without, context, machine).run()
        # Its scores may take tokens from the KV cache, but nothing that a request needs.
        if other.context_limit >= plan.context_limit and other.slots >= plan.slots:
            return other, None
    is_split = any(plan.vram_bytes) and not plan.all_on_gpu
    if is_split and not (problem or settings.batch) and mode_of(parts.weights[0]) == "generate":
        return _with_larger_batch(plan, parts, settings, context, machine), None
    return plan, problem


def _with_larger_batch(
    plan: Plan, parts: Parts, settings: LoadSettings, context: int, machine: Machine
) -> Plan:
    most_on_cpu = plan.devices[0].weights_bytes * (1 + defaults.LARGE_BATCH_COST)
    needed = min(max(context, defaults.CONTEXT), plan.context)
    for batch in defaults.LARGE_BATCHES:
        larger = settings.model_copy(update={"batch": batch})
        other, problem = _Search(parts, larger, context, machine).run()
        is_cheap = other.gpu_layers and other.devices[0].weights_bytes <= most_on_cpu
        if is_cheap and not problem and other.context >= needed:
            # A longer request gets a worker with the usual batch.
            return replace(other, context_limit=max(other.context_limit, plan.context_limit))
    return plan


class _Search:
    def __init__(
        self, parts: Parts, settings: LoadSettings, context: int, machine: Machine
    ) -> None:
        self.parts, self.settings, self.needed, self.machine = parts, settings, context, machine
        self.speculates = (
            mode_of(parts.weights[0]) == "generate" and settings.speculate is not False
        )
        self.head = head = parts.head if self.speculates else None
        self.shape = shape_of(parts.weights, parts.adapters, mtp=bool(head and head.kind == "mtp"))
        self.head_shape = shape_of([head.header]) if head and head.header else None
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
        while wanted < min(self.needed, self.longest):
            wanted *= 2
        context = min(settings.ctx or wanted, limit) or least

        size = self.least_size(context, few)
        smallest = placement = self.place(size)
        if smallest.fits:
            sizes = self.larger_sizes(context, smallest)
            count = bisect_left(sizes, True, key=lambda s: not self.spares(smallest, self.place(s)))
            size = sizes[count - 1] if count else size
            placement = self.place(size)
        if self.shape.generates and limit:
            context = min(size.tokens, limit)
        split = placement.split if any(placement.split) else ()
        shapes = (self.shape, self.draft, self.head_shape)
        plan = Plan(
            context=context,
            context_limit=limit,
            tokens=size.tokens,
            slots=size.slots,
            batch=size.batch,
            threads=settings.threads or self.machine.cores,
            speculates=self.speculates,
            draft_head=self.head.kind if self.head else None,
            drafts_alone=bool(self.head) and _drafts_alone(self.shape, size.slots),
            gpu_layers=sum(split),
            tensor_split=tuple(map(float, split)),
            main_gpu=split.index(max(split)) if split else 0,
            cpu_expert_layers=placement.cpu_expert_layers,
            mmap=placement.mmap,
            repacks=any(x.repacks(self.machine.kernels.mapped_types) for x in shapes if x),
            kv_type=self.kv_type,
            flash_attention=self.flash_attention,
            checkpoints=0 if self.shape.rewinds else defaults.CHECKPOINTS,
            all_on_gpu=self.is_all_on_gpu(placement),
            layers=len(self.shape.layers) + 1,
            shared_bytes=placement.shared_bytes,
            state_size=state_size(self.shape, self.kv_type, self.head_shape),
            devices=self.with_snapshots(placement, smallest),
        )
        return plan, None if limit else self.explain(placement, context, few)

    def least_size(self, context: int, slots: int) -> Size:
        """Slots share their tokens, unless the settings give each its own. So does an encoder,
        whose texts the engine schedules itself."""
        own = (self.settings.slots and self.settings.ctx) or not self.shape.generates
        # An encoder reads each text in one batch.
        batch = self.settings.batch or (defaults.BATCH if self.shape.generates else context)
        tokens = context * slots if own else context
        drafting = self.speculates, self.head is not None
        return Size(tokens, slots, batch, self.kv_type, self.flash_attention, *drafting)

    def larger_sizes(self, context: int, placement: Placement) -> list[Size]:
        """In the order in which spare memory is spent: on slots, and then on tokens until the
        longest request and a usual one in each other slot fit together."""
        settings, longest = self.settings, self.settings.ctx or self.longest
        most = settings.slots or self.most_slots(placement)
        sizes = [self.least_size(context, n) for n in range(settings.slots or 1, most + 1)]
        if not self.shape.generates:
            return sizes
        if not settings.slots:
            each = min(defaults.TOKENS_PER_SLOT, longest)
            sizes = [replace(size, tokens=max(size.tokens, size.slots * each)) for size in sizes]
        ample = longest + (most - 1) * min(defaults.CONTEXT, longest)
        step = max(ample // (64 * CONTEXT_STEP), 1) * CONTEXT_STEP
        counts = reversed(range(ample, sizes[-1].tokens, -step))
        return sizes + [replace(sizes[-1], tokens=tokens) for tokens in counts]

    def most_slots(self, placement: Placement) -> int:
        least, most = defaults.CPU_SLOTS
        if not self.shape.generates:
            return least
        is_discrete = any(device.total_bytes for device in placement.devices[1:])
        if is_discrete and self.is_all_on_gpu(placement):
            return defaults.GPU_SLOTS
        return min(max(self.machine.cores, least), most)

    def is_all_on_gpu(self, placement: Placement) -> bool:
        return placement.merit == (len(self.shape.layers) + 1, 0)

    def spares(self, smallest: Placement, larger: Placement) -> bool:
        """Whether `larger` is as fast, on the same GPUs, and leaves enough memory to others."""
        used = [bool(layers) for layers in smallest.split]
        if not larger.fits or larger.merit < smallest.merit or used != [*map(bool, larger.split)]:
            return False
        growth = [
            after.total_bytes - before.total_bytes
            for before, after in zip(smallest.devices, larger.devices, strict=True)
        ]
        ram, *gpus = smallest.devices
        spare_vram = sum(_spare(gpu) for gpu, is_used in zip(gpus, used, strict=True) if is_used)
        return (
            growth[0] <= _spare(ram) * defaults.KV_SHARE_OF_RAM
            and sum(growth[1:]) <= spare_vram * defaults.KV_SHARE_OF_VRAM
        )

    def with_snapshots(self, placement: Placement, smallest: Placement) -> tuple[DeviceMemory, ...]:
        """They get no more RAM than the KV cache itself takes."""
        size = min(
            int(_spare(smallest.devices[0]) * defaults.SNAPSHOT_SHARE_OF_RAM),
            sum(device.kv_bytes for device in placement.devices) * self.shape.generates,
        )
        if self.machine.snapshot_limit is not None:
            size = min(size, self.machine.snapshot_limit)
        ram, *gpus = placement.devices
        return (replace(ram, snapshot_bytes=size), *gpus)

    def place(self, size: Size) -> Placement:
        projector = Bytes()
        if self.parts.projector:
            projector = projector_bytes(self.parts.projector, self.flash_attention)
        # Beside a GPU, the buffer for the outputs is pinned.
        lazy = self.machine.has_lazy_memory and not self.machine.gpus
        cost = estimate(self.shape, size, self.head_shape, lazy)
        draft = cost.head
        if self.draft:
            draft = estimate(self.draft, replace(size, kv_type=defaults.DRAFT_KV_TYPE)).total
        return Placer(self.shape, cost, projector, draft, self.settings, self.machine).best()

    def largest_context(self, least: int, most: int, slots: int) -> int:
        """The largest that fits within those bounds, or 0."""

        def overflows(context: int) -> bool:
            return not self.place(self.least_size(context, slots)).fits

        if not overflows(most):
            return most
        steps = range(least, most, CONTEXT_STEP)
        fitting = bisect_left(steps, True, key=overflows)
        return steps[fitting - 1] if fitting else 0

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
        times = f" in each of {slots} slots" if slots > 1 and self.settings.ctx else ""
        return f"does not fit: with a context of {context:,}{times} it needs {need}. {advice}."


def _spare(device: DeviceMemory) -> int:
    return max(usable(device.free_bytes) - device.total_bytes, 0)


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
