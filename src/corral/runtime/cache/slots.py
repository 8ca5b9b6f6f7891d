"""Who gets a slot next, and which one. This only decides; `reuse.py` talks to the engine."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from corral.runtime.cache.prefixes import State

# Fewer tokens than this are read sooner than they are found, saved or restored.
FEW_TOKENS = 64
# A request goes ahead of one that came a second earlier, if it is this many tokens smaller. So a
# short one passes a batch job, and a long one waits only so long.
_TOKENS_PER_SECOND = 50


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    state: State = field(default_factory=State)
    saved: int = 0
    """How many of its tokens the disk has too."""
    used: float = 0.0

    def forget(self) -> None:
        self.state, self.saved = State(), 0


@dataclass(eq=False, slots=True)
class Ticket:
    prompt: State
    due: float
    alone: bool = False
    """Whether it must have the worker to itself."""

    @classmethod
    def issue(cls, prompt: State, work_tokens: int, *, alone: bool = False) -> Ticket:
        return cls(prompt, time.monotonic() + work_tokens / _TOKENS_PER_SECOND, alone)


def choose(idle: list[Slot], prompt: State) -> Slot:
    """The slot that has most of the prompt, unless that trades a conversation for a few tokens."""

    def merit(slot: Slot) -> tuple[int, float]:
        gain = slot.state.serves(prompt)
        wasteful = gain < FEW_TOKENS <= len(slot.state) - gain
        return -1 if wasteful else gain, -slot.used

    return max(idle, key=merit)


class Slots:
    def __init__(self, count: int) -> None:
        self.all = [Slot(number) for number in range(count)]
        self.idle = list(self.all)
        self._holders: dict[Slot, Ticket] = {}
        self._queue: dict[Ticket, asyncio.Future[Slot]] = {}

    @property
    def busy(self) -> int:
        return len(self._holders)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def tickets(self) -> list[Ticket]:
        return [*self._holders.values(), *self._queue]

    async def take(self, ticket: Ticket) -> Slot:
        granted: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        self._queue[ticket] = granted
        self._admit()
        try:
            return await granted
        except asyncio.CancelledError:
            self._queue.pop(ticket, None)
            if not granted.cancelled():
                self.release(granted.result())
            self._admit()
            raise

    def borrow(self, slot: Slot) -> None:
        """Hold an idle slot for upkeep, which counts as neither a request nor a use."""
        self.idle.remove(slot)

    def release(self, slot: Slot) -> None:
        if self._holders.pop(slot, None):
            slot.used = time.monotonic()
        self.idle.append(slot)
        self._admit()

    def _admit(self) -> None:
        while self.idle and self._queue:
            ticket = min(self._queue, key=lambda waiting: waiting.due)
            if self._holders and any(t.alone for t in (ticket, *self._holders.values())):
                return
            granted = self._queue.pop(ticket)
            if not granted.cancelled():
                slot = choose(self.idle, ticket.prompt)
                self.idle.remove(slot)
                self._holders[slot] = ticket
                granted.set_result(slot)
