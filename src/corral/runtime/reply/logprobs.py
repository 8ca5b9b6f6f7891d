"""Accounts for every token of an answer that asked for logprobs."""

from __future__ import annotations

from corral.core.events import Token
from corral.engine.client import logprobs, slot_files
from corral.engine.client.generation import Generation, Target
from corral.engine.client.prompts import Prompt


class LogprobRecorder:
    """The engine streams a character that spans several tokens as one, and skips the others.

    Those can be recovered only once the slot is idle, so from the first gap on, tokens wait here
    to keep their order. The text does not wait.
    """

    def __init__(self, target: Target, prompt: Prompt, alternatives: int, cap: int) -> None:
        self._place = target
        self._prompt = prompt
        self._alternatives = alternatives
        self._cap = cap
        self._count = 0
        self._waiting: list[Token | None] = []

    def record(self, state: Generation) -> tuple[Token, ...]:
        """The tokens that can be reported now."""
        assert state.logprobs
        self._waiting += [None] * (state.generated_tokens - self._count - 1)
        self._count = state.generated_tokens
        worker, spelled = self._place.worker, bytes(state.logprobs["bytes"])
        token = logprobs.token_from(worker, state.logprobs, spelled, self._alternatives)
        if self._waiting:
            self._waiting.append(token)
            return ()
        return (token,)

    async def rest(self, state: Generation) -> tuple[Token, ...]:
        """The tokens that had to wait, with the gaps filled."""
        total = min(state.generated_tokens, self._cap)
        waiting = self._waiting + [None] * (total - self._count)
        if not waiting:
            return ()
        worker = self._place.worker
        held = await slot_files.held_tokens(worker, self._place.slot)
        start = len(self._prompt.tokens) + total - len(waiting)
        # The slot never holds the very last token that was sampled.
        ids = held[start : start + len(waiting)]
        ids += [token.id for token in waiting[len(ids) :] if token]
        tokens = []
        for at, (known, spelled) in enumerate(zip(waiting, await worker.spell(ids), strict=False)):
            special = ids[at] in worker.vocabulary.special
            if known:
                tokens.append(Token(known.id, spelled, known.logprob, special, known.alternatives))
            elif self._prompt.images:
                # Scoring takes a prompt of token ids, which cannot hold an image.
                tokens.append(Token(ids[at], spelled, None, special))
            else:
                scored = logprobs.score(
                    self._place, held[: start + at], [ids[at]], self._alternatives
                )
                tokens += [token async for token in scored]
        return tuple(tokens)
