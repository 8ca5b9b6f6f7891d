"""Decides which device holds each layer."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from corral.core.configuration.settings import LoadSettings
from corral.planner import defaults
from corral.planner.estimate import Bytes, Estimate, added
from corral.planner.machine import Machine
from corral.planner.plan import DeviceMemory
from corral.planner.shape import Shape


def usable(free_bytes: int) -> int:
    return max(0, int(free_bytes * (1 - defaults.MARGIN_SHARE)) - defaults.MARGIN_BYTES)


@dataclass(frozen=True, slots=True)
class Placement:
    split: tuple[int, ...]
    """Layers on each GPU. The CPU has the first ones, and the output counts as the last."""
    cpu_expert_layers: int
    mmap: bool
    devices: tuple[DeviceMemory, ...]
    fits: bool
    shared_bytes: int = 0
    """The part of the RAM that integrated GPUs take."""

    @property
    def merit(self) -> tuple[int, int]:
        return sum(self.split), -self.cpu_expert_layers


class Placer:
    """Once any layer is on a GPU, the engine puts the projector on the first GPU and spreads the
    draft model like the main one. Each GPU in use keeps room for all of the draft."""

    def __init__(
        self,
        shape: Shape,
        estimate: Estimate,
        projector: Bytes,
        draft: Bytes,
        settings: LoadSettings,
        machine: Machine,
    ) -> None:
        self._shape, self._estimate = shape, estimate
        self._projector, self._draft = projector, draft
        self._settings, self._machine = settings, machine
        self._count = len(shape.layers) + 1
        asked = self._count if settings.gpu_layers is None else settings.gpu_layers
        self._wanted = min(asked, self._count) if machine.gpus else 0
        self._driver = Bytes(compute=max((gpu.driver_bytes for gpu in machine.gpus), default=0))

    def best(self) -> Placement:
        """The fastest placement that fits. Where none does, the one that says most about why."""
        tried = []
        for placement in self._candidates():
            if placement.fits:
                return placement
            tried.append(placement)
        return tried[0]

    def _candidates(self) -> Iterator[Placement]:
        """From the fastest to the slowest."""
        wanted, fixed = self._wanted, self._settings.gpu_layers is not None
        if wanted:
            # Each token reads few experts, so they lose least by staying on the CPU.
            steps = range(self._count if any(x.experts_bytes for x in self._shape.layers) else 1)

            def is_enough(moved: int) -> bool:
                return sum(self._split(wanted, moved)) == wanted

            moved = 0 if is_enough(0) else bisect_left(steps, True, 1, key=is_enough)
            if moved in steps:
                yield self._cost(self._split(wanted, moved), moved)
            if fixed:
                yield self._cost(self._by_shares(wanted), 0)
                return
            yield self._cost(self._split(wanted, 0), 0)
        yield self._cost((0,) * len(self._machine.gpus), 0)

    def _overhead(self, moved: int) -> Bytes:
        """What each GPU in use takes beside its layers. Each keeps room for all of the cache."""
        cache = Bytes((self._settings.moe_cache_size or 0) if moved else 0)
        return added(self._draft, self._driver, cache, Bytes(compute=self._estimate.scratch_bytes))

    def _split(self, wanted: int, moved: int) -> tuple[int, ...]:
        """As many of the last `wanted` layers as the GPUs hold."""
        rooms = [usable(gpu.free_bytes) - sum(self._overhead(moved)) for gpu in self._machine.gpus]
        rooms[0] -= sum(self._projector)
        if self._settings.main_gpu is not None:
            rooms = [room if i == self._settings.main_gpu else -1 for i, room in enumerate(rooms)]
        # What the last n layers take, for each n.
        tail = list(accumulate(map(sum, reversed(self._on_gpu(moved))), initial=0))[: wanted + 1]
        split = [0] * len(rooms)
        if self._settings.tensor_split:
            fitting = (
                shares
                for shares in map(self._by_shares, range(wanted, 0, -1))
                if _holds(shares[::-1], rooms[::-1], tail)
            )
            return next(fitting, tuple(split))
        # One GPU is faster than several, which take turns.
        if max(rooms) >= tail[-1]:
            split[rooms.index(max(rooms))] = wanted
            return tuple(split)
        for index in reversed(range(len(rooms))):
            placed = sum(split)
            split[index] = max(0, bisect_right(tail, tail[placed] + rooms[index]) - 1 - placed)
        return tuple(split)

    def _by_shares(self, layers: int) -> tuple[int, ...]:
        settings, gpus = self._settings, self._machine.gpus
        shares: Sequence[float] = settings.tensor_split or [gpu.free_bytes + 1 for gpu in gpus]
        if settings.main_gpu is not None:
            shares = [index == settings.main_gpu for index in range(len(gpus))]
        sums = list(accumulate(shares, initial=0.0))
        ends = [round(layers * (part / sums[-1])) for part in sums]
        return tuple(ends[index + 1] - ends[index] for index in range(len(gpus)))

    def _on_gpu(self, moved: int) -> list[Bytes]:
        """What each layer would take of a GPU, with the experts of the first `moved` left out."""
        layers = self._estimate.layers
        lighter = [
            Bytes(cost.weights - layer.experts_bytes, cost.kv)
            for cost, layer in zip(layers[:moved], self._shape.layers, strict=False)
        ]
        return [
            *lighter,
            *layers[moved:],
            added(self._estimate.output, Bytes(self._shape.tied_bytes)),
        ]

    def _cost(self, split: tuple[int, ...], moved: int) -> Placement:
        estimate, machine, on_gpu = self._estimate, self._machine, self._on_gpu(moved)
        first = self._count - sum(split)
        experts = sum(layer.experts_bytes for layer in self._shape.layers[first:moved])
        on_cpu = added(Bytes(experts), *[*estimate.layers, estimate.output][:first])
        repacks = self._shape.repacks(machine.kernels.mapped_types)
        repacked = int(on_cpu.weights * sum(self._shape.repackable.values())) * repacks
        mmap = self._settings.mmap
        if mmap is None:
            mmap = defaults.MMAP and not repacked
        scratch = estimate.scratch_bytes if first or moved else estimate.staging_bytes
        ram = added(estimate.host, on_cpu, Bytes(repacked * mmap, compute=scratch))
        if not any(split):
            ram = added(ram, self._projector, self._draft)
        gpus, fits, shared_bytes = [], True, 0
        for index, (gpu, count) in enumerate(zip(machine.gpus, split, strict=True)):
            cost = (
                added(self._overhead(moved), *on_gpu[first : first + count]) if count else Bytes()
            )
            if not index and any(split) and any(self._projector):
                cost = added(cost, self._projector, Bytes() if count else self._driver)
            first += count
            fits &= sum(cost) <= usable(gpu.free_bytes)
            if gpu.unified:
                ram, shared_bytes, cost = added(ram, cost), shared_bytes + sum(cost), Bytes()
            gpus.append(DeviceMemory(gpu.name, gpu.free_bytes, *cost))
        fits &= sum(ram) <= usable(machine.ram_bytes)
        devices = (DeviceMemory("RAM", machine.ram_bytes, *ram), *gpus)
        return Placement(split, moved, mmap, devices, fits, shared_bytes)


def _holds(counts: Sequence[int], rooms: Sequence[int], tail: Sequence[int]) -> bool:
    ends = accumulate(counts)
    return all(
        not count or tail[end] - tail[end - count] <= room
        for count, room, end in zip(counts, rooms, ends, strict=True)
    )
