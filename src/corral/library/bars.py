"""Progress on standard error: bars on a terminal, and a line for each task elsewhere."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Self

from corral.core.util.progress import Update
from corral.core.util.units import format_bytes

if TYPE_CHECKING:
    import rich.progress


class Bars:
    """A `Progress` that costs nothing, not even an import, until there is something to show."""

    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._announced: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._enabled = False
            if self._display:
                self._display.stop()

    def __call__(self, update: Update) -> None:
        with self._lock:
            if not self._enabled:
                return
            if sys.stderr.isatty() or "ipykernel" in sys.modules:
                self._draw(update)
            elif update.label not in self._announced:
                self._announced.add(update.label)
                size = (
                    f" ({format_bytes(update.total)})"
                    if update.unit == "bytes" and update.total
                    else ""
                )
                print(f"{update.label}{size}", file=sys.stderr, flush=True)

    def _draw(self, update: Update) -> None:
        if self._display is None:
            self._display = _start_display()
        if update.label not in self._tasks:
            self._tasks[update.label] = self._display.add_task(update.label, total=None, amount="")
        amount = format_bytes(update.done) if update.unit == "bytes" else ""
        task = self._tasks[update.label]
        self._display.update(task, completed=update.done, total=update.total, amount=amount)


def _start_display() -> rich.progress.Progress:
    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[amount]}"),
        progress.TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    display.start()
    return display
