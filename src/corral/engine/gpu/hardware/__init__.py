"""The GPUs that the system shows, whether or not an engine can use them. It needs no toolkit."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from corral.engine.gpu.hardware import nvml, registry, sysfs
from corral.engine.gpu.hardware.card import AMD, NVIDIA, Card

_HIDING = {NVIDIA: "CUDA_VISIBLE_DEVICES", AMD: "HIP_VISIBLE_DEVICES"}


def find_cards(root: Path = Path("/")) -> list[Card]:
    """The likeliest to be fast comes first. Those that the user has hidden are left out. Blocks."""
    cards = [] if _is_hidden(NVIDIA) else nvml.cards()
    # WSL shows its GPUs as one device, and only Windows knows what they are.
    if sys.platform == "win32" or (not cards and (root / "dev/dxg").exists()):
        others = registry.cards()
    else:
        others = sysfs.cards(root)
    cards += [card for card in others if not (cards and card.vendor == NVIDIA)]
    return sorted(
        (card for card in cards if not _is_hidden(card.vendor)),
        key=lambda c: (bool(c.problem), c.is_integrated, c.vendor != NVIDIA, -c.memory_bytes),
    )


def _is_hidden(vendor: str) -> bool:
    if vendor != NVIDIA and "GGML_DISABLE_VULKAN" in os.environ:
        return True
    return vendor in _HIDING and os.environ.get(_HIDING[vendor]) in ("", "-1")
