"""Scores a prompt as it is read, in pieces. What prompts have in common is scored once."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from cachetools import LRUCache
from xxhash import xxh3_128_digest

from corral.core.util.tasks import Signal
from corral.core.util.units import MIB
from corral.engine.client.prompts import Prompt
from corral.engine.hooks.board import SCORE
from corral.runtime.cache.prefill import Prefiller
from corral.runtime.cache.prefixes import Kind, State, first, pack
from corral.runtime.cache.scheduler import Ticket
from corral.runtime.cache.slots import Slot

_REMEMBERED_BYTES = 16 * MIB
# What Python takes for a row, beyond its own bytes.
_ROW_BYTES = 200
# Most continuations are shorter than this.
_LAST_TOKENS = 64


@dataclass(eq=False, slots=True)
class Scoring:
    """A prompt's tokens from `start` on, with at least one alternative each."""

    ticket: Ticket
    tokens: list[int]
    start: int
    alternatives: int
    rows: list[bytes] = field(default_factory=list)
    read_tokens: int = 0

    @property
    def position(self) -> int:
        return self.start + len(self.rows)


class Scorer:
    def __init__(self, prefiller: Prefiller) -> None:
        self._prefiller = prefiller
        # By all the tokens up to theirs.
        self._rows = LRUCache[bytes, bytes](_REMEMBERED_BYTES, lambda row: _ROW_BYTES + len(row))
        self._running: list[Scoring] = []
        self._changed = Signal()

    async def score(self, slot: Slot, scoring: Scoring, *, reuse: bool) -> None:
        """Fills its rows. The prompt's last token is left unread."""
        keys = await asyncio.to_thread(_keys, scoring) if reuse else []
        if not scoring.start:
            scoring.rows.append(SCORE.pack(scoring.tokens[0], 0))
        self._running.append(scoring)
        try:
            while self._has_leader(scoring):
                await self._changed.wait()
            scoring.rows += map(
                self._rows.__getitem__, takewhile(self._rows.__contains__, keys[scoring.position :])
            )
            if scoring.position < len(scoring.tokens):
                await self._prepare(slot, scoring, reuse=reuse)
                await self._read(slot, scoring, keys)
            self._remember(keys[scoring.start :], scoring.rows)
        finally:
            self._running.remove(scoring)
            self._changed.notify()

    def _remember(self, keys: Sequence[bytes], rows: Sequence[bytes]) -> None:
        # A row is of no use without those before it, so they count as used later.
        for key, row in reversed(list(zip(keys, rows, strict=False))):
            self._rows.setdefault(key, row)

    def _has_leader(self, scoring: Scoring) -> bool:
        """Whether an earlier prompt is on its way through a start that they share."""
        for other in self._running[: self._running.index(scoring)]:
            common = other.ticket.prompt.shared(scoring.ticket.prompt)
            if common >= self._prefiller.costs.few_tokens and other.position < common:
                return True
        return False

    async def _prepare(self, slot: Slot, scoring: Scoring, *, reuse: bool) -> None:
        """Up to the first token without a score, it is read like any prompt with a seed."""
        start, whole = scoring.position, scoring.ticket.prompt
        context = State(whole.scope, first(whole.tokens, start))
        is_ready = start > 1 and slot.contents.serves(context) == start - 1
        ticket = replace(scoring.ticket, prompt=context, seeded=not is_ready)
        prompt = Prompt(scoring.tokens[:start])
        scoring.read_tokens = await self._prefiller.prefill(slot, ticket, prompt, reuse=reuse)
        scoring.read_tokens += len(whole) - 1 - slot.contents.serves(context)

    async def _read(self, slot: Slot, scoring: Scoring, keys: list[bytes]) -> None:
        worker, tokens = self._prefiller.worker, scoring.tokens
        piece = max(worker.process.board.most_rows, 1) if worker.process.board else 1
        # A recurrent model goes back only to where it was saved, and choices part near the end.
        fork = len(tokens) - max(piece, _LAST_TOKENS) // piece * piece
        saves = keys and worker.plan.checkpoints and fork - scoring.position >= _LAST_TOKENS
        while (start := scoring.position) < len(tokens):
            if saves and start == fork:
                await self._prefiller.snapshots.save(slot, Kind.TURN)
            end = start + ((len(tokens) - start) % piece or piece)
            scope = scoring.ticket.prompt.scope
            rows = await slot.score(scope, tokens[:end], start, scoring.alternatives)
            scoring.rows += rows
            self._remember(keys[start:end], rows)
            self._changed.notify()


def _keys(scoring: Scoring) -> list[bytes]:
    key, keys = f"{scoring.alternatives} {scoring.ticket.prompt.scope}".encode(), []
    for token in scoring.tokens:
        keys.append(key := xxh3_128_digest(key + pack((token,))))
    return keys
