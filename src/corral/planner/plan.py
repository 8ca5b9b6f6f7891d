"""What a request needs from a worker, and what a worker is started with."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Needs:
    """`context` is a wish: a worker that is as large as it can be also meets a larger one."""

    context: int = 0
    logprobs: bool = False

    def __or__(self, other: Needs) -> Needs:
        return Needs(max(self.context, other.context), self.logprobs or other.logprobs)


@dataclass(frozen=True, slots=True)
class Plan:
    context: int
    """Tokens in each slot."""
    context_limit: int
    """The most that `context` could grow to, for this model on this machine."""
    slots: int
    batch: int
    threads: int
    speculates: bool = False

    def covers(self, needs: Needs) -> bool:
        roomy = self.context >= min(needs.context, self.context_limit)
        return roomy and not (needs.logprobs and self.speculates)
