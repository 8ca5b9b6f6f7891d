"""Hands out a worker's slots, first come first served, each to the prompt it knows best."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field


@dataclass(slots=True)
class Slot:
    number: int
    tokens: list[int] = field(default_factory=list)


def shared_length(left: Sequence[int], right: Sequence[int]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))


class Slots:
    def __init__(self, count: int) -> None:
        self._idle = [Slot(number) for number in range(count)]
        self._turn = asyncio.Semaphore(count)
        self._count = count
        self._takers = 0

    @property
    def busy(self) -> int:
        return self._count - len(self._idle)

    @property
    def waiting(self) -> int:
        return self._takers - self.busy

    @asynccontextmanager
    async def take(self, tokens: list[int]) -> AsyncIterator[Slot]:
        self._takers += 1
        try:
            async with self._turn:
                slot = max(self._idle, key=lambda idle: shared_length(idle.tokens, tokens))
                self._idle.remove(slot)
                slot.tokens = tokens
                try:
                    yield slot
                finally:
                    self._idle.append(slot)
        finally:
            self._takers -= 1
