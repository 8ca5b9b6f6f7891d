"""Who runs next, in which slot, and with how many of the KV cache's tokens. This only decides.

A step's tokens are reserved before it starts, and the engine is told to stop there. So requests
that each fit never fail together. A reply that can be resumed pauses for one that is kept waiting,
whether for tokens or for a slot. Callers take turns, however much each has asked for.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from corral.runtime.cache.prefixes import State

S = TypeVar("S")

# A request goes ahead of one that came a second earlier, if it is this many tokens smaller. So a
# short one passes a batch job, and a long one waits only so long.
_TOKENS_PER_SECOND = 50
# What a step that can be resumed is sure to get.
TURN_TOKENS = 256
# How long a step writes before it gives way, and how long a paused one waits before it asks again.
TURN_SECONDS, _PAUSE_SECONDS = 2, 10
_REVIEW_SECONDS = 0.25
# A caller with more waiting than this runs a batch job, which turns would only slow down.
_BATCH = 16
# A step with this many times another's room gives way to it even then.
_MUCH_LONGER = 4
_LONG_PROMPT = 2048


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
    """Its reply has had a turn already, so at first it pauses only those that went ahead of it."""
    caller: str = ""
    has_peers: bool = False
    """Whether other callers may come."""
    granted: int = 0
    went_ahead: bool = False
    pause_for: Ticket | None = None
    is_promised: bool = False
    """A holder gives up its slot for this one."""
    queued_at: float = 0
    writing_since: float | None = None

    @property
    def room(self) -> int:
        return self.most - len(self.prompt)

    @property
    def is_slow_to_yield(self) -> bool:
        is_long = not self.pausable and self.room > TURN_TOKENS
        return is_long or (self.writing_since is None and len(self.prompt) > _LONG_PROMPT)


def _outranks(ticket: Ticket, holder: Ticket) -> bool:
    return ticket.caller != holder.caller or holder.room > _MUCH_LONGER * ticket.room


class Scheduler(Generic[S]):
    def __init__(
        self,
        slots: Sequence[S],
        tokens: int,
        choose: Callable[[list[S], State], S],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.idle = list(slots)
        self.holders: dict[S, Ticket] = {}
        self.evacuating = False
        """The worker is being replaced. Those who wait leave, and so does every pausable reply."""
        self._tokens = tokens
        self._share = tokens // len(slots)
        self._choose = choose
        self._served: dict[str, int] = {}
        self._clock, self._reviewed_at = clock, clock()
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
        self._queue[ticket], ticket.queued_at = granted, self._clock()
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
        ticket.went_ahead, ticket.writing_since = bool(self._queue), old.writing_since
        self.holders[slot] = ticket
        self._admit()
        return True

    def release(self, slot: S) -> None:
        del self.holders[slot]
        self.idle.append(slot)
        self._admit()

    def must_pause(self, ticket: Ticket, written: int) -> bool:
        """Asked at each token. A step that others wait for still has its turn."""
        now = self._clock()
        if ticket.writing_since is None:
            ticket.writing_since = now
        if self._queue and now >= self._reviewed_at + _REVIEW_SECONDS:
            self._admit()
        if not (other := ticket.pause_for):
            return self.evacuating
        is_owed = other.is_promised or (self._has_had_turn(ticket) and _outranks(other, ticket))
        return self.evacuating or written >= TURN_TOKENS or is_owed

    def is_in_the_way(self, ticket: Ticket) -> bool:
        """For a step that runs alone and cannot pause: whether another is owed a turn."""
        if ticket.writing_since is None:
            ticket.writing_since = self._clock()
        has_waited = self._clock() >= ticket.writing_since + 2 * TURN_SECONDS
        fitting = (other.least <= self.unreserved and not other.alone for other in self._queue)
        return has_waited and bool(self.idle) and any(fitting)

    def stop_running_alone(self, ticket: Ticket) -> None:
        ticket.alone = False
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
        order, self._reviewed_at = self._in_order(), self._clock()
        for holder in self.holders.values():
            holder.pause_for = None
        blocked: Ticket | None = None
        slotless: list[Ticket] = []
        for ticket in order:
            ticket.is_promised = False
            if self._queue[ticket].cancelled():
                del self._queue[ticket]
            elif self.evacuating:
                self._queue.pop(ticket).set_result(None)
            elif self._is_taken or not (self.idle or ticket.alone):
                slotless.append(ticket)
            elif (blocked and self._is_pausing) or self._takes_last_slot(ticket):
                continue
            elif self._fits(ticket):
                # One that can be paused costs the blocked one nothing by going first.
                if not blocked or ticket.pausable or self._leaves_room(ticket, blocked):
                    self._grant(ticket, went_ahead=blocked is not None)
            elif not blocked:
                self._pause_others(blocked := ticket)
        if not self._is_pausing:
            self._free_slots(slotless)

    def _in_order(self) -> list[Ticket]:
        """A caller's place goes by how many of its steps run or come before, then by who was
        served longest ago."""
        ahead, places = Counter(ticket.caller for ticket in self.holders.values()), {}
        for ticket in sorted(self._queue, key=lambda waiting: waiting.due):
            served = self._served.get(ticket.caller, 0)
            places[ticket] = not ticket.is_promised, ahead[ticket.caller], served
            ahead[ticket.caller] += 1
        return sorted(places, key=places.__getitem__)

    @property
    def _is_taken(self) -> bool:
        # Such a step is the only holder.
        return len(self.holders) == 1 and next(iter(self.holders.values())).alone

    @property
    def _is_pausing(self) -> bool:
        return any(holder.pause_for for holder in self.holders.values())

    def _takes_last_slot(self, ticket: Ticket) -> bool:
        """One caller may not fill every slot with steps that are slow to give it up."""
        own = [h for h in self.holders.values() if h.caller == ticket.caller and h.is_slow_to_yield]
        is_last = 0 < len(own) == self.busy + len(self.idle) - 1
        return is_last and ticket.has_peers and ticket.is_slow_to_yield and not ticket.alone

    def _free_slots(self, tickets: list[Ticket]) -> None:
        """Newcomers come first, and the caller with the most slots gives one up."""
        held = Counter(holder.caller for holder in self.holders.values())
        ready = [h for h in self.holders.values() if h.pausable and self._has_had_turn(h)]
        ready.sort(key=lambda holder: (-held[holder.caller], holder.writing_since))
        waiting = Counter(ticket.caller for ticket in tickets)

        def owes(holder: Ticket, ticket: Ticket) -> bool:
            if holder.caller != ticket.caller:
                return held[holder.caller] > held[ticket.caller]
            takes_turns = holder.room > TURN_TOKENS and waiting[ticket.caller] <= _BATCH
            return takes_turns or _outranks(ticket, holder)

        for ticket in sorted(tickets, key=lambda each: each.resumed) if ready else ():
            holder = next((holder for holder in ready if owes(holder, ticket)), None)
            if holder and not (self._is_resting(ticket) or self._takes_last_slot(ticket)):
                holder.pause_for, ticket.is_promised = ticket, True
                ready.remove(holder)
                held[holder.caller] -= 1
                held[ticket.caller] += 1

    def _has_had_turn(self, holder: Ticket) -> bool:
        since = holder.writing_since
        return since is not None and self._clock() >= since + TURN_SECONDS

    def _is_resting(self, ticket: Ticket) -> bool:
        return ticket.resumed and self._clock() < ticket.queued_at + _PAUSE_SECONDS

    def _fits(self, ticket: Ticket) -> bool:
        return not self.holders if ticket.alone else ticket.least <= self.unreserved

    def _leaves_room(self, ticket: Ticket, blocked: Ticket) -> bool:
        """Whether `blocked` still fits once those that came before it have ended."""
        ahead = sum(t.granted for t in self.holders.values() if t.went_ahead and not t.pausable)
        return not blocked.alone and ahead + ticket.least + blocked.least <= self._tokens

    def _grant(self, ticket: Ticket, *, went_ahead: bool) -> None:
        offer = self._offer(ticket, self.unreserved, len(self.idle))
        ticket.granted = ticket.least if went_ahead and not ticket.pausable else offer
        ticket.went_ahead = went_ahead
        self._served[ticket.caller] = max(self._served.values(), default=0) + 1
        slot = self._choose(self.idle, ticket.prompt)
        self.idle.remove(slot)
        self.holders[slot] = ticket
        self._queue.pop(ticket).set_result(slot)

    def _offer(self, ticket: Ticket, free: int, open_slots: int) -> int:
        """An even part of what is free. A step that cannot be resumed ends for good where its
        tokens do, so it gets up to half of all that the open slots can spare."""
        if ticket.alone:
            # Others may have to be let in beside one that cannot pause.
            spared = 0 if ticket.pausable or open_slots == 1 else self._tokens // 4
            return max(ticket.least, min(ticket.most, self._tokens - spared))
        beyond = free - len(ticket.prompt)
        room = beyond // open_slots
        if ticket.may_call_tools or not ticket.pausable:
            room = max(room, (beyond - (open_slots - 1) * self._share // 2) // 2)
        return max(ticket.least, min(len(ticket.prompt) + room, ticket.most))

    def _pause_others(self, ticket: Ticket) -> None:
        """Ask as few as will do, if that does let `ticket` in."""
        short = (self._tokens if ticket.alone else ticket.least) - self.unreserved
        chosen = []
        for holder in sorted(self.holders.values(), key=lambda held: -held.granted):
            if (
                short > 0
                and holder.pausable
                and (holder.went_ahead or not self._is_resting(ticket))
            ):
                chosen.append(holder)
                short -= holder.granted
        if short > 0:
            return
        for holder in chosen:
            holder.pause_for = ticket
