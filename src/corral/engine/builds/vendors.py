"""The GPUs that the system shows, whether or not an engine can use them."""

from __future__ import annotations

import shutil
from pathlib import Path

from corral.engine.builds import source
from corral.planner.cores import read

_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_WHEELS = {"NVIDIA": "CUDA", "AMD": "ROCm or Vulkan", "Intel": "Vulkan"}


def find_vendors(root: Path = Path("/")) -> list[str]:
    """Those with a driver that can compute, likeliest to be fast first."""
    nodes = (root / "sys/class/drm").glob("renderD*/device/vendor")
    found = {_VENDORS.get(read(path).strip()) for path in nodes}
    # Containers, WSL and Windows show no render node for it.
    if (root / "dev/nvidiactl").exists() or shutil.which("nvidia-smi"):
        found.add("NVIDIA")
    return [vendor for vendor in _WHEELS if vendor in found]


def advise(vendors: list[str]) -> str | None:
    """What to tell someone whose engine sees no GPU."""
    if not vendors:
        return None
    return (
        f"This machine has an {vendors[0]} GPU that the engine cannot use. Install the "
        f"{_WHEELS[vendors[0]]} wheel of xllamacpp=={source.VERSION} (its README gives the index), "
        "or a `llama-server` built for it: corral engine add PATH"
    )
