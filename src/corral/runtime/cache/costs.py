"""What it costs one worker to read tokens and to move their state, as measured while it runs."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from corral.planner.plan import StateSize
from corral.runtime.cache.prefixes import State, first

# Until a decode step has been timed.
_FEW_TOKENS_AT_FIRST = 64
# A shorter prefill measures the step more than the tokens.
_LEAST_SAMPLE_TOKENS = 16
# A move that was too slow is not made, and so not timed again. After this long it is.
_STALE_SECONDS = 300
_REMEMBERED_LOSSES = 64


class Rate:
    """Seconds for each token or byte: a mean in which recent and large samples weigh most."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._amount = self._largest = self._sampled_at = 0.0
        self.each: float | None = None

    def add(self, amount: float, seconds: float) -> None:
        self._largest, self._sampled_at = max(self._largest, amount), self._clock()
        weight = min(self._amount, 3 * self._largest)
        self._amount = weight + amount
        self.each = ((self.each or 0) * weight + seconds) / self._amount

    def expect(self, amount: float) -> float:
        """0 where the samples are too old or too small to tell, so that it is tried and timed."""
        if amount > 4 * self._largest or self._clock() - self._sampled_at > _STALE_SECONDS:
            return 0
        return amount * (self.each or 0)


@dataclass(slots=True)
class _Loss:
    start: State
    missed: bool = False


class Costs:
    def __init__(self, size: StateSize, clock: Callable[[], float] = time.monotonic) -> None:
        self._size = size
        self._prefill = Rate(clock)
        self.save, self.restore, self.verify = Rate(clock), Rate(clock), Rate(clock)
        self.step_seconds: float | None = None
        """One pass over the weights, which is the least that any call to the engine may wait."""
        self._losses: deque[_Loss] = deque(maxlen=_REMEMBERED_LOSSES)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= _LEAST_SAMPLE_TOKENS and seconds > 0:
            self._prefill.add(tokens, seconds)

    def note_decode(self, tokens: int, seconds: float) -> None:
        """Other requests only ever slow a step down, so the estimate rises slowly."""
        if tokens > 0 and seconds > 0:
            self.step_seconds = min(seconds / tokens, 1.1 * (self.step_seconds or math.inf))

    def note_loss(self, state: State, kept: int) -> None:
        """A slot gives up all but `kept` tokens of `state`."""
        middle = (kept + len(state) + 1) // 2
        self._losses.append(_Loss(State(state.scope, first(state.tokens, middle))))

    def note_prompt(self, prompt: State) -> None:
        for loss in self._losses:
            if loss.start.scope == prompt.scope and prompt.tokens.startswith(loss.start.tokens):
                loss.missed = True

    @property
    def return_chance(self) -> float:
        """How often a lost state was asked for again. It starts from the hope that all are."""
        return 1 - sum(not loss.missed for loss in self._losses) / (_REMEMBERED_LOSSES + 1)

    @property
    def few_tokens(self) -> int:
        """Fewer than this are read sooner than the engine is asked twice for anything else."""
        return self.tokens_in(2) or _FEW_TOKENS_AT_FIRST

    def tokens_in(self, steps: float) -> int | None:
        """How many are read in the time of so many decode steps."""
        if not (self.step_seconds and self._prefill.each):
            return None
        return math.ceil(steps * self.step_seconds / self._prefill.each)

    def read_seconds(self, tokens: int) -> float:
        return tokens * self._prefill.each if self._prefill.each else math.inf

    def save_seconds(self, tokens: int) -> float:
        return self.save.expect(self._size.bytes_of(tokens))

    def restore_seconds(self, tokens: int, *, from_disk: bool = False) -> float:
        size = self._size.bytes_of(tokens)
        return self.restore.expect(size) + from_disk * self.verify.expect(size)

    def restore_pays(self, gain: int, size: int, *, from_disk: bool = False) -> bool:
        """Whether to restore a state of `size` tokens, to be spared reading `gain` of them."""
        seconds = self.restore_seconds(size, from_disk=from_disk)
        return gain >= self.few_tokens and seconds < self.read_seconds(gain)

    def save_pays(self, gain: int, size: int, uses: float = 1) -> bool:
        """The same for saving one that is expected to be restored `uses` times."""
        spared = uses * (self.read_seconds(gain) - self.restore_seconds(size))
        return gain >= self.few_tokens and self.save_seconds(size) < spared
