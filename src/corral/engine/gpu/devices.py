"""The GPUs that an engine can use, and how much of their memory is free.

Asking the engine takes a process, and seconds for its driver to start. So its list is kept, and
the free memory comes from the drivers' own counters wherever they have one.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from corral.core.util.records import cache_record, read_record
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import Device, list_devices, probe_wheel, usable_gpus
from corral.engine.gpu.hardware import find_cards
from corral.engine.gpu.hardware.card import Card
from corral.planner.hardware import total_ram_bytes
from corral.planner.machine import Gpu


@dataclass(frozen=True, slots=True)
class _Listing:
    devices: list[Device]


class Devices:
    def __init__(self, home: Path) -> None:
        self._folder = home / "engines" / "devices"
        # What each engine said to this process, with its own models' memory counted as free.
        self._asked: dict[str, list[Device]] = {}

    def gpus(self, engine: Engine, held_bytes: Sequence[int] = ()) -> tuple[Gpu, ...]:
        """In the order in which a plan counts them, as if `held_bytes` of each were free. Blocks.

        Raises EngineError if the engine cannot say.
        """
        if not engine.may_use_gpus:
            return ()
        cards = find_cards()
        path = self._path(engine, cards)
        devices = self._asked.get(engine.identity) or _read(path, cards)
        if not devices:
            devices = usable_gpus(_ask(engine))
            cache_record(path, _Listing(devices))
            self._asked[engine.identity] = devices = [
                replace(device, free_bytes=device.free_bytes + held)
                for device, held in _beside(devices, held_bytes)
            ]
        return tuple(
            _as_gpu(device, _card_of(device, cards), held)
            for device, held in _beside(devices, held_bytes)
        )

    def forget(self, engine: Engine) -> None:
        """After a load that failed, since the list may be why. Blocks."""
        if engine.may_use_gpus:
            self._asked.pop(engine.identity, None)
            with contextlib.suppress(OSError):
                self._path(engine, find_cards()).unlink()

    def _path(self, engine: Engine, cards: Sequence[Card]) -> Path:
        hardware = [(card.model, card.driver, card.pci_address) for card in cards]
        chosen = sorted(pair for pair in os.environ.items() if "DEVICE" in pair[0])
        key = json.dumps([engine.identity, hardware, chosen])
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def expected_gpus(cards: Sequence[Card]) -> tuple[Gpu, ...]:
    """What an engine that is not here yet is likely to list."""
    usable = [card for card in cards if not card.problem]
    alike = (c for c in usable if (c.vendor, c.is_integrated) == (usable[0].vendor, False))
    return tuple(
        Gpu(f"GPU{at}", card.free_bytes or card.memory_bytes, description=card.model)
        for at, card in enumerate(alike)
        if card.memory_bytes
    )


def _ask(engine: Engine) -> Sequence[Device]:
    if engine.program:
        return list_devices(engine.program)
    return probe_wheel(None, engine.build).devices


def _beside(devices: Sequence[Device], amounts: Sequence[int]) -> list[tuple[Device, int]]:
    padded = [*amounts, *[0] * len(devices)]
    return list(zip(devices, padded, strict=False))


def _read(path: Path, cards: Sequence[Card]) -> list[Device]:
    """Another process's list will do only if none of its figures for free memory is needed."""
    devices = (read_record(path, _Listing) or _Listing([])).devices
    pairs = ((device, _card_of(device, cards)) for device in devices)
    is_known = all(
        _is_shared(d, card) or (card and card.free_bytes is not None) for d, card in pairs
    )
    return devices if is_known else []


def _card_of(device: Device, cards: Sequence[Card]) -> Card | None:
    """A binary gives no addresses, so its GPUs are known by name, or by there being only one."""
    usable = [card for card in cards if not card.problem]
    if device.pci_address:
        alike = [card for card in usable if card.pci_address == device.pci_address]
    else:
        alike = [card for card in usable if card.model in device.description]
    if not alike and len(usable) == 1 and usable[0].vendor.lower() in device.description.lower():
        return usable[0]
    return alike[0] if len(alike) == 1 else None


def _is_shared(device: Device, card: Card | None) -> bool:
    """Whether its memory is the RAM. Firmware may instead set most of the RAM aside for it."""
    if card and card.memory_bytes >= total_ram_bytes():
        return False
    is_apples = device.name.startswith(("MTL", "Metal")) and "Apple" in device.description
    return device.kind == "igpu" or is_apples or bool(card and card.is_integrated)


def _as_gpu(device: Device, card: Card | None, held_bytes: int) -> Gpu:
    if _is_shared(device, card):
        # What is free is the RAM's affair. This is only the most that the GPU may take of it.
        return Gpu(device.name, device.total_bytes, True, device.description)
    is_counted = card and card.free_bytes is not None
    free = (card.free_bytes or 0) + held_bytes if card and is_counted else device.free_bytes
    return Gpu(device.name, min(free, device.total_bytes), description=device.description)
