"""Models on Hugging Face, each judged against this machine by the size of its files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

from corral.core.util.progress import Progress
from corral.core.util.units import GIB, MIB
from corral.planner.machine import Machine
from corral.store.sources.search import Listing, search_hub

if TYPE_CHECKING:
    from corral.runtime.models.sizing import Sizing

Place: TypeAlias = Literal["GPU", "GPU and RAM", "RAM"]

# A plan would take each model's header, which is megabytes. In its place, the engine and a short
# context are allowed this much, and a share of the files' size up to a limit.
_ENGINE_BYTES = 128 * MIB
_CONTEXT_SHARE, _MOST_CONTEXT_BYTES = 0.2, 4 * GIB


@dataclass(frozen=True, slots=True)
class Match:
    reference: str
    """It has a tag where only a smaller quantisation than the usual one fits."""
    quantisation: str
    download_bytes: int
    fits_in: Place | None
    downloads: int
    gated: bool


def search(sizing: Sizing, words: str, limit: int, progress: Progress) -> list[Match]:
    """Blocks."""
    listings, machine = search_hub(words, limit, progress), sizing.whole_machine()
    return [judge(listing, machine) for listing in listings]


def judge(listing: Listing, machine: Machine) -> Match:
    usual = listing.choices[0]
    best = next((each for each in listing.choices if _place(each.size_bytes, machine)), usual)
    return Match(
        reference=listing.name if best is usual else f"{listing.name}:{best.tag}",
        quantisation=best.tag,
        download_bytes=best.size_bytes,
        fits_in=_place(best.size_bytes, machine),
        downloads=listing.downloads,
        gated=listing.is_gated,
    )


def _place(size_bytes: int, machine: Machine) -> Place | None:
    needed = size_bytes + min(size_bytes * _CONTEXT_SHARE, _MOST_CONTEXT_BYTES) + _ENGINE_BYTES
    apart = sum(gpu.free_bytes for gpu in machine.gpus if not gpu.unified)
    if needed > machine.ram_bytes + apart:
        return None
    if needed <= sum(gpu.free_bytes for gpu in machine.gpus):
        return "GPU"
    return "GPU and RAM" if machine.gpus else "RAM"
