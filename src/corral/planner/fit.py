"""Chooses a worker's size."""

from __future__ import annotations

from corral.core.settings import LoadSettings
from corral.gguf.header import Header
from corral.gguf.traits import count_of, mode_of
from corral.planner.plan import Needs, Plan

_START_CONTEXT = 4096
_SLOTS = 4


def fit(header: Header, settings: LoadSettings, needs: Needs, cores: int) -> Plan:
    count_of(header, "block_count")
    limit = settings.ctx or count_of(header, "context_length")
    context = settings.ctx or _START_CONTEXT
    while context < min(needs.context, limit):
        context *= 2
    context = min(context, limit)
    # An encoder reads each text in one batch.
    batch = settings.batch or 512 if mode_of(header) == "generate" else context
    return Plan(context, limit, settings.slots or _SLOTS, batch, settings.threads or cores)
