"""The GPUs on Linux's PCI bus."""

from __future__ import annotations

import os
import re
from pathlib import Path

from corral.engine.gpu.hardware.card import AMD, INTEL, NO_NVIDIA_DRIVER, NVIDIA, PCI_VENDORS, Card
from corral.planner.cores import read

# Displays, and accelerators that have no output.
_CLASSES = ("0x03", "0x12")
_INTELS_OWN_ADDRESS = "0000:00:02.0"
_NAME_LISTS = ("usr/share/hwdata/pci.ids", "usr/share/misc/pci.ids")


def cards(root: Path) -> list[Card]:
    found = []
    for device in sorted((root / "sys/bus/pci/devices").glob("*")):
        kind = read(device / "class")
        vendor = kind.startswith(_CLASSES) and PCI_VENDORS.get(_number(device / "vendor"))
        # Intel's NPUs are accelerators too.
        if vendor and (vendor == AMD or kind.startswith(_CLASSES[0])):
            found.append(_describe(root, device, vendor))
    return found


def _describe(root: Path, device: Path, vendor: str) -> Card:
    node = next((path.name for path in device.glob("drm/renderD*")), "")
    memory = _number(device / "mem_info_vram_total")
    module = Path(os.path.realpath(device / "driver")).name if (device / "driver").exists() else ""
    version = read(root / "sys/module" / module / "version") or read(
        root / "proc/sys/kernel/osrelease"
    )
    # AMD's driver names the maker of the memory chips only for a card that has its own.
    is_apu = vendor == AMD and bool(memory) and not (device / "mem_info_vram_vendor").exists()
    return Card(
        vendor,
        read(device / "product_name").strip() or _listed_name(root, device, vendor),
        memory,
        memory - _number(device / "mem_info_vram_used") if memory else None,
        driver=module and f"{module} {version}".strip(),
        architecture=_gfx_target(root, node),
        pci_address=device.name,
        is_integrated=is_apu or (vendor == INTEL and device.name == _INTELS_OWN_ADDRESS),
        problem=NO_NVIDIA_DRIVER if vendor == NVIDIA else _access_problem(root, node),
    )


def _access_problem(root: Path, node: str) -> str | None:
    path = root / "dev/dri" / node
    if not (node and path.exists()):
        return "it has no driver, or its device in /dev/dri is not within reach of this process"
    if not os.access(path, os.R_OK | os.W_OK):
        return f"this user may not open /dev/dri/{node}, which usually takes the group `render`"
    return None


def _gfx_target(root: Path, node: str) -> str:
    for path in (root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        values = dict(re.findall(r"(\w+) (\d+)", read(path)))
        version = int(values.get("gfx_target_version", 0))
        if version and node == f"renderD{values.get('drm_render_minor')}":
            return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    return ""


def _listed_name(root: Path, device: Path, vendor: str) -> str:
    maker, product = (f"{_number(device / name):04x}" for name in ("vendor", "device"))
    listing = next(filter(None, (read(root / path) for path in _NAME_LISTS)), "")
    # A vendor's line is followed by an indented one for each of its products.
    found = re.search(rf"^{maker} .*\n(?:[\t#].*\n)*?\t{product} +(.*)", listing, re.M)
    if not found:
        return f"{vendor} GPU {maker}:{product}"
    sold_as = re.search(r"\[(.*)\]", found[1])
    return f"{vendor} {sold_as[1] if sold_as else found[1]}"


def _number(path: Path) -> int:
    try:
        return int(read(path), 0)
    except ValueError:
        return 0
