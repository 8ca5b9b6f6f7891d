"""Brings the progress of slow work from its thread to a stream, at a pace that clients can take."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from corral.core.progress import Progress, Step
from corral.server.http.problems import without_paths

_PACE_SECONDS = 0.1


def paced(show: Callable[[Step], None]) -> Progress:
    """`show` runs on the loop, and always gets each task's first and last step."""
    loop = asyncio.get_running_loop()
    last: dict[str, tuple[float, int]] = {}

    def report(step: Step) -> None:
        now, (when, done) = time.monotonic(), last.get(step.label, (0, -1))
        if step.done != done and (step.done == step.total or now - when >= _PACE_SECONDS):
            last[step.label] = now, step.done
            loop.call_soon_threadsafe(show, replace(step, label=without_paths(step.label)))

    return report
