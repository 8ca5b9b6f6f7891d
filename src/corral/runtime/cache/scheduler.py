"""Who runs next, in which slot, and with how many of the KV cache's tokens. This only decides.

A step's tokens are reserved before it starts, and the engine is told to stop there. So requests
that each fit never fail together. A reply that can be resumed pauses for one that is kept waiting.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from corral.runtime.cache.prefixes import State

S = TypeVar("S")

# A request goes ahead of one that came a second earlier, if it is this many tokens smaller. So a
# short one passes a batch job, and a long one waits only so long.
_TOKENS_PER_SECOND = 50


def due_after(work_tokens: int) -> float:
    return time.monotonic() + work_tokens / _TOKENS_PER_SECOND


@dataclass(eq=False, slots=True)
class Ticket:
    """One step's claim. `least`, `most` and `granted` count the prompt too."""

    prompt: State
    least: int
    most: int
    due: float
    pausable: bool = False
    may_call_tools: bool = False
    """A call cannot be resumed once it has begun."""
    alone: bool = False
    """Whether it must have the worker to itself."""
    seeded: bool = False
    """Whether it should repeat, if it happens to have the worker to itself."""
    resumed: bool = False
    """Its reply has had a turn already, so it pauses only those that went ahead of it."""
    granted: int = 0
    went_ahead: bool = False
    pause_for: Ticket | None = None


class Scheduler(Generic[S]):
    def __init__(
        self, slots: Sequence[S], tokens: int, choose: Callable[[list[S], State], S]
    ) -> None:
        self.idle = list(slots)
        self.holders: dict[S, Ticket] = {}
        self.evacuating = False
        """The worker is being replaced. Those who wait leave, and so does every pausable reply."""
        self._tokens = tokens
        self._share = tokens // len(slots)
        self._choose = choose
        self._queue: dict[Ticket, asyncio.Future[S | None]] = {}

    @property
    def busy(self) -> int:
        return len(self.holders)

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def tickets(self) -> list[Ticket]:
        return [*self.holders.values(), *self._queue]

    @property
    def unreserved(self) -> int:
        return self._tokens - sum(ticket.granted for ticket in self.holders.values())

    async def take(self, ticket: Ticket) -> S | None:
        """None if the worker is being replaced."""
        granted: asyncio.Future[S | None] = asyncio.get_running_loop().create_future()
        self._queue[ticket] = granted
        self._admit()
        try:
            return await granted
        except asyncio.CancelledError:
            self._queue.pop(ticket, None)
            if not granted.cancelled() and (slot := granted.result()) is not None:
                self.release(slot)
            self._admit()
            raise

    def renew(self, slot: S, ticket: Ticket) -> bool:
        """Keep the slot for a reply's next step, if its tokens are free and nobody waits."""
        old = self.holders[slot]
        free = self.unreserved + old.granted
        if old.pause_for or ticket.least > free:
            return False
        ticket.granted = self._offer(ticket, free, len(self.idle) + 1)
        ticket.went_ahead = bool(self._queue)
        self.holders[slot] = ticket
        self._admit()
        return True

    def release(self, slot: S) -> None:
        del self.holders[slot]
        self.idle.append(slot)
        self._admit()

    def run_to_end(self, ticket: Ticket) -> None:
        """Its step can no longer be paused, so nobody should wait for that."""
        if ticket.pausable:
            ticket.pausable = False
            self._admit()

    def evacuate(self) -> None:
        self.evacuating = True
        self._admit()

    def _admit(self) -> None:
        for holder in self.holders.values():
            holder.pause_for = None
        blocked: Ticket | None = None
        for ticket in sorted(self._queue, key=lambda waiting: waiting.due):
            if self._queue[ticket].cancelled():
                del self._queue[ticket]
            elif self.evacuating:
                self._queue.pop(ticket).set_result(None)
            elif any(holder.alone for holder in self.holders.values()):
                return
            elif self._fits(ticket):
                # One that can be paused costs the blocked one nothing by going first.
                if not blocked or ticket.pausable or self._leaves_room(ticket, blocked):
                    self._grant(ticket, went_ahead=blocked is not None)
            elif not (self.idle or ticket.alone):
                return
            elif not blocked:
                blocked = ticket
                if self._pause_others(ticket):
                    return

    def _fits(self, ticket: Ticket) -> bool:
        if ticket.alone:
            return not self.holders
        return bool(self.idle) and ticket.least <= self.unreserved

    def _leaves_room(self, ticket: Ticket, blocked: Ticket) -> bool:
        """Whether `blocked` still fits once those that came before it have ended."""
        ahead = sum(t.granted for t in self.holders.values() if t.went_ahead and not t.pausable)
        return not blocked.alone and ahead + ticket.least + blocked.least <= self._tokens

    def _grant(self, ticket: Ticket, *, went_ahead: bool) -> None:
        offer = self._offer(ticket, self.unreserved, len(self.idle))
        ticket.granted = ticket.least if went_ahead and not ticket.pausable else offer
        ticket.went_ahead = went_ahead
        slot = self._choose(self.idle, ticket.prompt)
        self.idle.remove(slot)
        self.holders[slot] = ticket
        self._queue.pop(ticket).set_result(slot)

    def _offer(self, ticket: Ticket, free: int, open_slots: int) -> int:
        """An even part of what is free. A step that cannot be resumed ends for good where its
        tokens do, so it gets up to half of all that the open slots can spare."""
        if ticket.alone:
            return ticket.most
        beyond = free - len(ticket.prompt)
        room = beyond // open_slots
        if ticket.may_call_tools or not ticket.pausable:
            room = max(room, (beyond - (open_slots - 1) * self._share // 2) // 2)
        return max(ticket.least, min(len(ticket.prompt) + room, ticket.most))

    def _pause_others(self, ticket: Ticket) -> bool:
        """Ask as few as will do, if that does let `ticket` in."""
        short = (self._tokens if ticket.alone else ticket.least) - self.unreserved
        chosen = []
        for holder in sorted(self.holders.values(), key=lambda held: -held.granted):
            if short > 0 and holder.pausable and (holder.went_ahead or not ticket.resumed):
                chosen.append(holder)
                short -= holder.granted
        if short > 0:
            return False
        for holder in chosen:
            holder.pause_for = ticket
        return True
