"""Tells a slow load from a stuck one. A large model on a slow disk may rightly take an hour."""

from __future__ import annotations

import asyncio

from corral.engine.process.usage import cpu_seconds, family_of, loaded_bytes

# Answering health checks takes less than this.
_BUSY_SHARE = 0.02
_BUSY_BYTES = 1 << 20


async def stalled(pid: int, seconds: float) -> None:
    """Returns once the process and its children have done next to nothing for `seconds`."""
    cpu = moved = 0.0
    while True:
        await asyncio.sleep(seconds)
        family = family_of(pid)
        (cpu, moved), before = (cpu_seconds(family), loaded_bytes(family)), (cpu, moved)
        if abs(cpu - before[0]) < seconds * _BUSY_SHARE and abs(moved - before[1]) < _BUSY_BYTES:
            return
