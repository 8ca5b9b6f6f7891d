"""What a worker was started for beyond its settings, and whether anyone still wants that."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from corral.core.checks import notices
from corral.planner.plan import Plan
from corral.runtime.models import gpu_hints
from corral.runtime.models.spec import Spec

# A need lapses after this long, or this many times the load's own time, so reloads stay rare.
_LAPSE_SECONDS = 60
_LAPSE_LOADS = 20


class Needs:
    """`usual` is the plan that the worker would have had if no request had needed more context."""

    def __init__(
        self,
        plan: Plan,
        usual: Plan,
        preferences: Mapping[str, Any],
        load_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._plan, self._usual, self._preferences, self._clock = plan, usual, preferences, clock
        self._lapse_seconds = max(_LAPSE_SECONDS, _LAPSE_LOADS * load_seconds)
        self._context_at = self._preferences_at = clock()

    def note_context(self, context: int) -> None:
        if not self._usual.covers(context):
            self._context_at = self._clock()

    def note_preferences(self, spec: Spec) -> None:
        if spec.preferences == self._preferences:
            self._preferences_at = self._clock()

    def tell_unmet(self, spec: Spec) -> None:
        """Call it in the request's own task, since a worker is handed over in another's."""
        wanted = spec.preferences.items() if spec.preferences != self._preferences else ()
        if unmet := [f"{name}={value}" for name, value in wanted if not self._meets({name: value})]:
            notices.notify(
                "load",
                "The model keeps its worker for other requests, so one that asked for "
                f"{', '.join(unmet)} runs without. To make that last, use `corral config`.",
            )

    def context_has_lapsed(self, context: int) -> bool:
        """Whether anything was given up for a context that is no longer asked for."""
        plan, usual = self._plan, self._usual
        is_worse = plan.slots < usual.slots or plan.placement < usual.placement
        is_worse |= bool(usual.draft_head and not plan.draft_head)
        return is_worse and usual.covers(context) and self._has_lapsed(self._context_at)

    def asks_for_change(self, spec: Spec) -> bool:
        """The first request to state preferences has them, until it stops asking."""
        if not self._preferences:
            return not self._meets(spec.preferences)
        return spec.preferences != self._preferences and self._has_lapsed(self._preferences_at)

    def _meets(self, preferences: Mapping[str, Any]) -> bool:
        plan = self._plan
        return all(
            getattr(plan, name, False) == value
            or (name == "gpu_layers" and plan.all_on_gpu and value > plan.gpu_layers)
            or (name in gpu_hints.NAMES and not plan.vram_bytes)
            for name, value in preferences.items()
        )

    def _has_lapsed(self, last_wanted: float) -> bool:
        return self._clock() - last_wanted > self._lapse_seconds
