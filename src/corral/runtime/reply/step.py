"""A reply is written in steps: its reasoning, its answer, and each part of a tool call.

The slot keeps what the last step read and wrote, so a new step costs only its own few tokens. One
that can be resumed ends early when its tokens run out or another request waits, and then goes on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from corral.core.errors import PromptTooLong
from corral.engine.client.generation import Listener
from corral.engine.client.grammars import Grammar, engine_grammar
from corral.engine.client.prompts import Prompt, RenderPrompt
from corral.runtime.cache.scheduler import TURN_TOKENS
from corral.runtime.reply.output import Output
from corral.runtime.request.prepare import Job
from corral.runtime.workers.loaded_model import LoadedModel

if TYPE_CHECKING:
    from corral.grammar import Binding

# What a step that cannot be resumed is sure to get, if the request names no cap.
_ROOM_TO_FINISH = 2048


class OutOfTokens(Exception):
    """The reply has reached `max_tokens`, or the end of the largest context."""


@dataclass(frozen=True, slots=True)
class Markup:
    """Text whose special tokens a step may write. With `is_whole`, they are in its grammar."""

    text: str = ""
    is_whole: bool = False


@dataclass(frozen=True, slots=True)
class Step:
    """It runs until the model ends, or `listen` says so."""

    render: RenderPrompt
    listen: Listener
    binding: Binding | None = None
    resumable: Callable[[], bool] | None = None
    """While this holds, the step may pause. It goes on from its tokens or, where the engine takes
    only text, from what `render` gives then."""
    end_at: str | None = None
    cap: Callable[[], int | None] = lambda: None
    """The engine runs a little past a listener's stop, but not past this many tokens."""
    markup: Markup = field(default_factory=Markup)
    logprobs: int | None = None
    is_resumed: bool = False
    outgrown_tokens: int = 0
    """The length of its last prompt, if the context ran out after that."""


@dataclass(frozen=True, slots=True)
class ReplyRoom:
    """Tokens for a step to write in. It waits for `least`, if the model can have that many."""

    least: int
    most: int
    pausable: bool


@dataclass(frozen=True, slots=True)
class RenderedStep:
    step: Step
    prompt: Prompt
    room: ReplyRoom
    grammar: Grammar | None = None
    markers: tuple[str, ...] = ()

    @property
    def context(self) -> int:
        """The least that a worker must cover."""
        return len(self.prompt.tokens) + self.room.least


async def render(job: Job, step: Step, model: LoadedModel, output: Output) -> RenderedStep:
    """The step's prompt and grammar, in this worker's tokens."""
    if output.tokens_left <= 0:
        raise OutOfTokens
    worker, grammar, markup = model.worker, None, step.markup
    biased = job.request.sampling.logit_bias or {}
    worker.vocabulary.check([token for token in biased if isinstance(token, int)], "logit_bias")
    markers = worker.vocabulary.special_in(markup.text) if markup.text else {}
    if step.binding:
        # Only GBNF takes a control token for its spelling.
        grammar = await engine_grammar(
            worker, step.binding, markers.values(), portable=markup.is_whole
        )
    try:
        prompt = await job.length.fitting(step.render, model)
    except PromptTooLong:
        if output.has_begun or output.calls:
            raise OutOfTokens from None
        raise
    if len(prompt.tokens) <= step.outgrown_tokens:
        # Nothing that it wrote is in the prompt, so no context would ever end it.
        raise OutOfTokens
    return RenderedStep(step, prompt, _room(job, step, output.tokens_left), grammar, tuple(markers))


def _room(job: Job, step: Step, left: int) -> ReplyRoom:
    # A tool call cannot be resumed once it has begun.
    if step.resumable and not job.tools:
        return ReplyRoom(min(left, TURN_TOKENS), left, pausable=True)
    least = left if job.request.sampling.max_tokens else _ROOM_TO_FINISH
    return ReplyRoom(least, left, pausable=bool(step.resumable) and not job.request.repeatable)
