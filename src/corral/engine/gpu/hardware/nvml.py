"""NVIDIA's GPUs, from the management library that comes with the driver on Linux, WSL and Windows.

It makes no CUDA context, so it takes none of a GPU's memory.
"""

from __future__ import annotations

import contextlib
import logging
from typing import Any

from corral.engine.gpu.hardware.card import NVIDIA, Card

log = logging.getLogger("corral")


def cards() -> list[Card]:
    import pynvml

    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        log.debug("NVIDIA's driver does not answer: %s", error)
        return []
    found = []
    try:
        for index in range(count):
            # One that has dropped off the bus must not hide the others.
            with contextlib.suppress(pynvml.NVMLError):
                found.append(_describe(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index)))
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    return found


def _describe(nvml: Any, handle: object) -> Card:
    total, free, address = 0, None, ""
    # A GPU that shares the CPU's memory reports none.
    with contextlib.suppress(nvml.NVMLError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    with contextlib.suppress(nvml.NVMLError):
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
    cuda = nvml.nvmlSystemGetCudaDriverVersion()
    return Card(
        NVIDIA,
        nvml.nvmlDeviceGetName(handle),
        total,
        free,
        driver=nvml.nvmlSystemGetDriverVersion(),
        architecture="{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(handle)),
        cuda=(cuda // 1000, cuda % 1000 // 10),
        pci_address=address,
    )
