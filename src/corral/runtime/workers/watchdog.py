"""Tells a hung worker from a slow one. The engine's own health route answers either way."""

from __future__ import annotations

from dataclasses import dataclass

# Reading a batch may take minutes, but not with the processor idle.
_FROZEN_SHARE = 1 / 15


@dataclass(slots=True)
class Watchdog:
    """Counts the time that it is told of, so a suspended machine or parent is no stall."""

    patience_seconds: float
    _progress: int = 0
    _cpu_seconds: float = 0.0
    _silent_seconds: float = 0.0
    _frozen_seconds: float = 0.0

    @property
    def worried(self) -> bool:
        return self._overdue() > 0.5

    def tick(
        self, seconds: float, *, working: bool, progress: int, cpu_seconds: float
    ) -> str | None:
        """Why the worker should be killed, if it should."""
        waiting = working and progress == self._progress
        self._silent_seconds = self._silent_seconds + seconds if waiting else 0
        frozen = waiting and cpu_seconds == self._cpu_seconds
        self._frozen_seconds = self._frozen_seconds + seconds if frozen else 0
        self._progress, self._cpu_seconds = progress, cpu_seconds
        if self._overdue() < 1:
            return None
        return (
            f"The engine hung: it made no progress for {self._silent_seconds:.0f} seconds, and was "
            "killed. If the model is only slow, raise `stall_timeout`."
        )

    def _overdue(self) -> float:
        return (
            max(self._silent_seconds, self._frozen_seconds / _FROZEN_SHARE) / self.patience_seconds
        )
