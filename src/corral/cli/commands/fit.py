"""`corral fit`: the plan for a model, drawn against each device."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

import corral
from corral.cli import target
from corral.cli.output import JsonFlag, ModelArgument, harmless, print_json, print_table
from corral.core.util.units import format_bytes

_WIDTH = 40


def fit(
    model: ModelArgument,
    ctx: Annotated[str | None, typer.Option(help="Tokens for each request, such as 32k.")] = None,
    slots: Annotated[int | None, typer.Option(help="Requests that run at once.")] = None,
    json: JsonFlag = False,
) -> None:
    """Show whether a model fits and how it would load, without downloading it."""
    settings: dict[str, Any] = {"ctx": ctx, "slots": slots}
    if target.server():
        from corral.core.util.records import from_plain

        found = from_plain(target.ask("/_corral/fit", {"model": model, **settings}), corral.Fit)
    else:
        found = corral.fit(model, **settings)
    if json:
        print_json(asdict(found))
        return
    print(harmless(found.reason or f"{found.model} fits: {_summary(found)}."), end="\n\n")
    marks = "█▓▒░·" if sys.stdout.encoding.lower().startswith("utf") else "#=+-."
    for device in found.devices:
        print(harmless(_drawn(device, marks)))
    if found.fits and found.starting_ram_bytes < found.ram_bytes:
        start = format_bytes(found.starting_ram_bytes)
        print(
            f"\nThat is the ceiling. It starts with {start} of RAM, and grows as its caches fill."
        )
    if found.download_bytes and found.fits:
        print(f"A pull fetches about {format_bytes(found.download_bytes)}.")
    if len(found.quantisations) > 1:
        rows = [
            (
                tag,
                format_bytes(other.starting_ram_bytes + other.vram_bytes),
                format_bytes(other.ram_bytes + other.vram_bytes),
                f"yes: {_summary(other)}" if other.fits else "no",
            )
            for tag, other in found.quantisations.items()
        ]
        print()
        print_table([("QUANTISATION", "AT FIRST", "AT MOST", "FITS"), *rows])


def _summary(found: corral.Fit) -> str:
    words = f"{found.slots} slot{'s' * (found.slots > 1)} in {found.tokens:,} tokens"
    words += f", a context of {found.context:,}"
    if found.context_limit > found.context:
        words += f" growing to {found.context_limit:,}"
    if found.draft_head:
        words += f", a draft head ({found.draft_head})"
    return f"{words}, {found.gpu_layers} layers on GPU" if found.gpu_layers else words


def _drawn(device: corral.DeviceMemory, marks: str) -> str:
    sizes = {
        "weights": device.weights_bytes,
        "KV": device.kv_bytes,
        "compute": device.compute_bytes,
    } | ({"snapshots": device.snapshot_bytes} if device.snapshot_bytes else {})
    whole, bar, so_far, legend = max(device.free_bytes, device.total_bytes, 1), "", 0, []
    for mark, (name, size) in zip(marks, sizes.items(), strict=False):
        so_far += size
        bar = bar.ljust(round(_WIDTH * so_far / whole), mark)
        legend.append(f"{mark} {name} {format_bytes(size)}")
    amount = f"{format_bytes(device.total_bytes)} of {format_bytes(device.free_bytes)} free"
    return f"{device.name:8} {bar.ljust(_WIDTH, marks[-1])}  {amount}\n{'':8} {'   '.join(legend)}"
