"""Settings about GPUs that came with a model or a request, so were not written for this machine.

They hold where they can. `corral fit` and a load both settle that here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable

from corral.core.configuration.settings import LoadSettings
from corral.core.errors import Unsupported
from corral.planner.fit import Parts, attempt
from corral.planner.machine import Machine

NAMES = frozenset({"gpu_layers", "main_gpu"})


def hints_among(foreign: Iterable[str], *own: Iterable[str]) -> frozenset[str]:
    """The names in `foreign` that are about GPUs, and that the user has not set too."""
    return NAMES.intersection(foreign).difference(*own)


def within_reach(
    parts: Parts, settings: LoadSettings, hints: Collection[str], context: int, machine: Machine
) -> LoadSettings:
    """Without those of `hints` that this machine cannot meet."""
    for dropped in ((), {"main_gpu"}.intersection(hints)) if hints else ():
        kept = settings.model_copy(update=dict.fromkeys(dropped))
        with contextlib.suppress(Unsupported):
            if attempt(parts, kept, context, machine)[1] is None:
                return kept
    return settings.model_copy(update=dict.fromkeys(hints))
