"""A reply is written in steps, each one request to the engine. This runs them and keeps count.

The slot keeps what the last step read and wrote, so a new step costs only its own few tokens. One
that can be resumed ends early when its tokens run out or another request waits, and then goes on.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from corral.core import limits
from corral.core.errors import PromptTooLong, Unsupported
from corral.core.request import Chat
from corral.engine.client.generation import Controls, Generation, Listener
from corral.engine.client.grammars import engine_grammar
from corral.engine.client.prompts import Prompt, Prompter
from corral.runtime.cache.scheduler import TURN_TOKENS
from corral.runtime.reply.logprobs import LogprobRecorder
from corral.runtime.reply.output import Output
from corral.runtime.reply.slot_lease import Render, ReplyRoom, SlotLease
from corral.runtime.request.prepare import Job

if TYPE_CHECKING:
    from corral.grammar import Binding

# What a step that cannot be resumed is sure to get, if the request names no cap.
_ROOM_TO_FINISH = 2048
# A repeatable reply comes in steps of this length, so that a pause between two changes nothing.
_REPEATABLE_STEP = 64
_SCORED_CHUNK = 32


class OutOfTokens(Exception):
    """The reply has reached `max_tokens`, or the end of the largest context."""


@dataclass(frozen=True, slots=True)
class Markup:
    """Text whose special tokens a step may write. With `is_whole`, they are in its grammar."""

    text: str = ""
    is_whole: bool = False


_NO_MARKUP = Markup()


@dataclass(slots=True)
class Steps:
    job: Job
    lease: SlotLease
    output: Output
    index: int
    on_accept: Callable[[int], None]
    begun: bool = False

    async def run(
        self,
        render: Render,
        listener: Listener,
        *,
        binding: Binding | None = None,
        resumable: Callable[[], bool] | None = None,
        end_at: str | None = None,
        cap: Callable[[], int | None] = lambda: None,
        markup: Markup = _NO_MARKUP,
    ) -> None:
        """Generate until the model or the listener stops. While `resumable` says so, the step may
        end early. It goes on from its tokens or, where the engine takes only text, from what
        `render` gives then. The engine runs a little past a listener's stop, but not past `cap`."""
        paused, heard, has_text = False, 0, False

        def listen(state: Generation) -> bool:
            nonlocal paused, heard, has_text
            heard, has_text = state.generated_tokens, has_text or bool(state.text)
            if not listener(state):
                return False
            if resumable and resumable() and self.lease.is_pausable:
                paused = self._must_pause(state)
            else:
                self.lease.run_to_end()
            return not paused

        resumed, outgrown = False, 0
        while True:
            prompt, controls = await self._prepare(
                render, binding, bool(resumable), resumed, markup
            )
            if len(prompt.tokens) <= outgrown:
                # Nothing that it wrote is in the prompt, so no context would ever end it.
                raise OutOfTokens
            state, paused, heard, has_text, resumed = Generation(), False, 0, False, True
            most = min(controls.max_tokens, cap() or controls.max_tokens)
            is_capped = most < controls.max_tokens
            controls = replace(controls, end_at=end_at, max_tokens=most)
            await self._generate(prompt, controls, state, listen)
            if state.ended != "limit" and not paused:
                return
            if not (resumable and resumable()):
                if is_capped:
                    return
                raise OutOfTokens
            outgrown = 0 if paused or is_capped else len(prompt.tokens)
            if has_text and not (prompt.parsed or prompt.images) and self._left() > 0:
                # A step goes on from its last whole character.
                self.output.generated_tokens -= state.generated_tokens - heard
                render = _going_on(prompt, await self._written(prompt, state.ids, heard))

    async def _written(self, prompt: Prompt, streamed: list[int], count: int) -> list[int]:
        """The engine streams only the last token of a split character, and its slot never holds
        the very last that was sampled."""
        if len(streamed) == count:
            return streamed
        held = (await self.lease.held_tokens())[len(prompt.tokens) :]
        return [*held[: count - 1], streamed[-1]]

    async def announce(self, render: Render) -> None:
        """Accept the request now, for a reply that has output before its first step."""
        if not self.begun:
            self._accept(await self.lease.fitting(render))

    async def answer(self, render: Render, binding: Binding | None) -> None:
        """A step whose text is the answer, with its tokens if the request wants logprobs."""
        if (alternatives := self.job.request.logprobs) is None:
            await self.run(
                render,
                lambda state: self.output.add_text(state.text),
                binding=binding,
                resumable=None if binding else lambda: True,
            )
            return
        chat = self.job.request.prompt
        has_images = isinstance(chat, Chat) and any(message.images for message in chat.messages)
        resumable, resumed = not binding and not has_images, False
        while True:
            prompt, controls = await self._prepare(render, binding, resumable, resumed)
            written = await self._with_logprobs(prompt, controls, alternatives, resumable)
            if written is None:
                return
            render, resumed = _going_on(prompt, written), True

    async def _with_logprobs(
        self, prompt: Prompt, controls: Controls, alternatives: int, resumable: bool
    ) -> list[int] | None:
        """The tokens that it wrote, if the answer is not finished."""
        output, worker, cap = self.output, await self.lease.worker(), controls.max_tokens
        if prompt.images and worker.plan.speculates and not worker.process.is_hooked:
            raise Unsupported(
                "On this engine, logprobs with images need speculate off.", "logprobs"
            )
        recorder, state = LogprobRecorder(worker, prompt, alternatives), Generation()
        has_more = resumable and cap < self._left()
        paused = False

        def listen(state: Generation) -> bool:
            nonlocal paused
            if state.generated_tokens > cap or not output.add_text(
                state.text, recorder.record(state)
            ):
                return False
            if not self.lease.is_pausable:
                self.lease.run_to_end()
            ends = state.ids[-1] in worker.vocabulary.special
            paused = resumable and not ends and (recorder.is_behind or self._must_pause(state))
            return not paused

        # One token more puts the last one into the slot, where the recorder can find it.
        await self._generate(
            prompt, replace(controls, max_tokens=cap + 1, logprobs=alternatives), state, listen
        )
        is_cut = not (output.stop or output.is_cut) and (
            state.generated_tokens > cap or state.ended == "limit"
        )
        # A step goes on from its last whole character.
        goes_on = paused or (is_cut and has_more and recorder.count > 0)
        total = recorder.count if goes_on else min(state.generated_tokens, cap)
        output.generated_tokens -= state.generated_tokens - total
        output.add_text("", await recorder.rest(self.lease, total))
        if is_cut and not goes_on:
            raise OutOfTokens
        return recorder.ids if goes_on else None

    def _left(self) -> int:
        return (self.job.request.sampling.max_tokens or 2**31) - self.output.generated_tokens

    def _must_pause(self, state: Generation) -> bool:
        """Only after text, since the event that ends a reply has none."""
        has_text = bool(state.text or state.reasoning)
        return has_text and self.lease.must_pause(state.generated_tokens)

    async def _prepare(
        self,
        render: Render,
        binding: Binding | None,
        resumable: bool,
        resumed: bool,
        markup: Markup = _NO_MARKUP,
    ) -> tuple[Prompt, Controls]:
        request, left = self.job.request, self._left()
        if left <= 0:
            raise OutOfTokens
        worker, grammar = await self.lease.worker(), None
        markers = worker.vocabulary.special_in(markup.text) if markup.text else {}
        if binding:
            # Only GBNF takes a control token for its spelling.
            grammar = await engine_grammar(
                worker, binding, markers.values(), portable=markup.is_whole
            )
        # A tool call cannot be resumed once it has begun.
        if resumable and not self.job.tools:
            least = min(left, TURN_TOKENS)
        else:
            least = left if request.sampling.max_tokens else _ROOM_TO_FINISH
        is_stepped = request.repeatable and resumable and not self.job.tools
        room = ReplyRoom(least, left, pausable=is_stepped if request.repeatable else resumable)
        try:
            prompt = await self.lease.reserve(render, room, self._accept)
        except PromptTooLong:
            if self.begun or self.output.calls:
                raise OutOfTokens from None
            raise
        if not self.begun and request.prompt_logprobs is not None:
            scored = await self.lease.score_prompt(prompt, request.prompt_logprobs)
            for at in range(0, len(scored), _SCORED_CHUNK):
                self.output.add_prompt_tokens(tuple(scored[at : at + _SCORED_CHUNK]))
            if self.job.only_reads:
                self.output.cached_tokens = max(len(prompt.tokens) - 1 - self.lease.read_tokens, 0)
                raise OutOfTokens
        sampling = request.sampling
        # With the same seed, a resumed step would draw the same numbers again.
        shift = self.index + limits.REPLIES * self.output.generated_tokens * resumed
        if sampling.seed is not None and shift:
            sampling = sampling.model_copy(update={"seed": sampling.seed + shift})
        space = min(self.lease.space, _REPEATABLE_STEP) if is_stepped else self.lease.space
        return prompt, Controls(sampling, space, grammar=grammar, markers=tuple(markers))

    def _accept(self, prompt: Prompt) -> None:
        if not self.begun:
            self.output.prompt_tokens = len(prompt.tokens)
            self.on_accept(len(prompt.tokens))

    async def _generate(
        self, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
    ) -> None:
        def listen(state: Generation) -> bool:
            self.output.mark_first_token()
            return listener(state)

        try:
            await self.lease.run(prompt, controls, state, listen)
        finally:
            if not self.begun:
                self.output.cached_tokens = max(len(prompt.tokens) - self.lease.read_tokens, 0)
            self.output.generated_tokens += state.generated_tokens
            self.begun = True


def _going_on(prompt: Prompt, written: list[int]) -> Render:
    """By ids: their text might split into other tokens, and has lost any invalid UTF-8."""

    async def render(_: Prompter) -> Prompt:
        return replace(prompt, tokens=prompt.tokens + written, body=None)

    return render
