"""Brings the progress of slow work from its thread to a stream, at a pace that clients can take."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from corral.core.util.progress import Progress, Update
from corral.server.http.problems import without_paths

_PACE_SECONDS = 0.1


def paced(show: Callable[[Update], None]) -> Progress:
    """`show` runs on the loop, and always gets each task's first and last step."""
    loop = asyncio.get_running_loop()
    last: dict[str, tuple[float, int]] = {}

    def report(update: Update) -> None:
        now, (when, done) = time.monotonic(), last.get(update.label, (0, -1))
        if update.done != done and (update.done == update.total or now - when >= _PACE_SECONDS):
            last[update.label] = now, update.done
            loop.call_soon_threadsafe(show, replace(update, label=without_paths(update.label)))

    return report
