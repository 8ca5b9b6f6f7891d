"""One GPU, as its driver or the system describes it."""

from __future__ import annotations

from dataclasses import dataclass

from corral.core.util.units import format_bytes

NVIDIA, AMD, INTEL = "NVIDIA", "AMD", "Intel"
PCI_VENDORS = {0x10DE: NVIDIA, 0x1002: AMD, 0x8086: INTEL}
NO_NVIDIA_DRIVER = "NVIDIA's driver is not installed, or not within reach of this process"


@dataclass(frozen=True, slots=True)
class Card:
    vendor: str
    model: str
    memory_bytes: int = 0
    """Its own memory. 0 where it has none, or the driver does not say."""
    free_bytes: int | None = None
    driver: str = ""
    architecture: str = ""
    """NVIDIA's compute capability, such as `8.9`, or AMD's target, such as `gfx1100`."""
    cuda: tuple[int, int] | None = None
    """The newest version of CUDA that its driver supports."""
    pci_address: str = ""
    is_integrated: bool = False
    problem: str | None = None
    """Why no engine can use it."""

    def __str__(self) -> str:
        facts = (
            self.model,
            "integrated" if self.is_integrated else "",
            format_bytes(self.memory_bytes) if self.memory_bytes else "",
            f"compute capability {self.architecture}" if self.cuda else self.architecture,
            self.driver and f"driver {self.driver}",
            "CUDA {}.{}".format(*self.cuda) if self.cuda else "",
        )
        return ", ".join(filter(None, facts))
