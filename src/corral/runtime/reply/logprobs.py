"""Accounts for every token of a step that asked for logprobs."""

from __future__ import annotations

from corral.core.types.events import Token
from corral.engine.client import logprobs
from corral.engine.client.generation import Generation
from corral.engine.client.prompts import Prompt
from corral.engine.client.worker import Worker
from corral.runtime.reply.held_slot import HeldSlot

# How many tokens may wait behind a drafted one before the step stops to score them.
_MOST_WAITING = 32


class LogprobRecorder:
    """The engine leaves two kinds of gap. It streams a character that spans several tokens as one,
    and skips the others. And without the hooks it may draft tokens, which come with no logprob.

    Gaps can be filled only once the slot is idle, so from the first one on, tokens wait here to
    keep their order. The text does not wait.
    """

    def __init__(self, worker: Worker, prompt: Prompt, alternatives: int) -> None:
        self._worker = worker
        self._prompt = prompt
        self._alternatives = alternatives
        self._ids: list[int | None] = []
        self._waiting: list[Token | None] = []
        self._has_drafts = False

    @property
    def count(self) -> int:
        return len(self._ids)

    @property
    def is_behind(self) -> bool:
        return self._has_drafts and len(self._waiting) >= _MOST_WAITING

    @property
    def ids(self) -> list[int]:
        """Complete once `rest` has run."""
        return [token for token in self._ids if token is not None]

    def record(self, state: Generation) -> tuple[Token, ...]:
        """The tokens that can be reported now."""
        self._skip_to(state.generated_tokens - 1)
        self._ids.append(state.ids[-1])
        if not state.logprobs:
            self._has_drafts = True
            self._waiting.append(None)
            return ()
        spelled = bytes(state.logprobs["bytes"])
        token = logprobs.token_from(self._worker, state.logprobs, spelled, self._alternatives)
        if self._waiting:
            self._waiting.append(token)
            return ()
        return (token,)

    async def rest(self, slot: HeldSlot, total: int) -> tuple[Token, ...]:
        """Those of the step's first `total` tokens that had to wait, with the gaps filled."""
        self._skip_to(total)
        if not self._waiting:
            return ()
        worker, prompt = self._worker, self._prompt.tokens
        start = self.count - len(self._waiting)
        if None in self._ids:
            # The slot never holds the very last token that was sampled.
            held = (await slot.slot.held_tokens())[len(prompt) : len(prompt) + self.count]
            self._ids[: len(held)] = held
        ids, tokens = self.ids, []
        for at, spelled in enumerate(await worker.pieces(ids[start:]), start):
            known, special = self._waiting[at - start], ids[at] in worker.vocabulary.special
            if known:
                tokens.append(Token(known.id, spelled, known.logprob, special, known.alternatives))
            elif self._prompt.images:
                # Scoring takes a prompt of token ids, which cannot hold an image.
                tokens.append(Token(ids[at], spelled, None, special))
            else:
                tokens += await slot.score_last(prompt + ids[: at + 1], self._alternatives)
        return tuple(tokens)

    def _skip_to(self, count: int) -> None:
        gap = [None] * (count - self.count)
        self._ids += gap
        self._waiting += gap
