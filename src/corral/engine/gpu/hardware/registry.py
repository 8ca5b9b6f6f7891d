"""The display adapters in Windows's registry. `reg.exe` reads it from WSL too."""

from __future__ import annotations

import re
import subprocess
import sys

from corral.core.util.units import GIB
from corral.engine.gpu.hardware.card import NO_NVIDIA_DRIVER, NVIDIA, PCI_VENDORS, Card

_ADAPTERS = r"HKLM\SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
# The registry does not say which adapters are integrated, but those report little memory.
_MOST_SET_ASIDE = 2 * GIB
_ON_WSL = "WSL gives Corral only NVIDIA's GPUs, so run it on Windows itself"


def cards() -> list[Card]:
    try:
        # It fails on one key that only the system may read, after it has listed the rest.
        listing = subprocess.run(
            ["reg.exe", "query", _ADAPTERS, "/s"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    keys = re.split(r"^HKEY_", listing.decode(errors="replace"), flags=re.M)
    return [card for key in keys if (card := _describe(key))]


def _describe(key: str) -> Card | None:
    values = dict(re.findall(r"^ {4}(\S+) {4}REG_\w+ {4}(.*?)\r?$", key, re.M))
    maker = re.match(r"pci\\ven_([0-9a-f]{4})", values.get("MatchingDeviceId", ""), re.I)
    if not (vendor := maker and PCI_VENDORS.get(int(maker[1], 16))):
        return None
    size = re.fullmatch(r"0x([0-9a-f]+)", values.get("HardwareInformation.qwMemorySize", ""), re.I)
    memory = int(size[1], 16) if size else 0
    problem = None if sys.platform == "win32" else _ON_WSL
    return Card(
        vendor,
        values.get("DriverDesc", f"{vendor} GPU"),
        memory,
        driver=values.get("DriverVersion", ""),
        is_integrated=vendor != NVIDIA and memory <= _MOST_SET_ASIDE,
        problem=NO_NVIDIA_DRIVER if vendor == NVIDIA else problem,
    )
