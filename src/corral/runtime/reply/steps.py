"""A reply is written in steps, each one request to the engine. This runs them and keeps count.

The slot keeps what the last step read and wrote, so a new step costs only its own few tokens.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from corral.core.errors import PromptTooLong
from corral.engine.client.generation import Controls, Generation, Listener
from corral.engine.client.prompts import Prompt, Prompter
from corral.runtime.reply.logprobs import LogprobRecorder
from corral.runtime.reply.output import Output
from corral.runtime.reply.slot_lease import SlotLease
from corral.runtime.request.prepare import Job

if TYPE_CHECKING:
    from corral.grammar import Binding

Render: TypeAlias = Callable[[Prompter], Awaitable[Prompt]]

# Room for a step that can go on in a larger context, and for one that cannot and names no cap.
_ROOM_TO_START = 256
_ROOM_TO_FINISH = 2048


class OutOfTokens(Exception):
    """The reply has reached `max_tokens`, or the end of the largest context."""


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
    ) -> None:
        """Generate until the model or the listener stops. While `resumable` says so, a full
        context is left for a larger one, where `render` must give the prompt to go on from."""
        while True:
            state = await self._attempt(render, listener, binding, resumable is not None)
            if state.ended != "limit":
                return
            if not (self._left() and resumable and resumable() and self.lease.can_grow):
                raise OutOfTokens

    async def answer(self, render: Render, binding: Binding | None) -> None:
        """A step whose text is the answer, with its tokens if the request wants logprobs."""
        output, alternatives = self.output, self.job.request.logprobs
        if alternatives is None:
            resumable = None if binding else lambda: True
            await self.run(
                render,
                lambda state: output.add_text(state.text),
                binding=binding,
                resumable=resumable,
            )
            return
        prompt, controls = await self._prepare(render, binding, resumable=False)
        cap = controls.max_tokens
        recorder, state = (
            LogprobRecorder(self.lease.target, prompt, alternatives, cap),
            Generation(),
        )

        def listen(state: Generation) -> bool:
            if state.generated_tokens > cap:
                return False
            return output.add_text(state.text, recorder.record(state))

        # One token more puts the last one into the slot, where the recorder can find it.
        await self._generate(
            prompt, replace(controls, max_tokens=cap + 1, logprobs=alternatives), state, listen
        )
        output.generated_tokens -= max(state.generated_tokens - cap, 0)
        output.add_text("", await recorder.rest(state))
        if not output.stop and (state.generated_tokens > cap or state.ended == "limit"):
            raise OutOfTokens

    def _left(self) -> int:
        return (self.job.request.sampling.max_tokens or 2**31) - self.output.generated_tokens

    async def _attempt(
        self, render: Render, listener: Listener, binding: Binding | None, resumable: bool
    ) -> Generation:
        prompt, controls = await self._prepare(render, binding, resumable=resumable)
        state = Generation()
        await self._generate(prompt, controls, state, listener)
        return state

    async def _prepare(
        self, render: Render, binding: Binding | None, *, resumable: bool
    ) -> tuple[Prompt, Controls]:
        request, left = self.job.request, self._left()
        if left <= 0:
            raise OutOfTokens
        grammar = await self._grammar(binding) if binding else None
        if resumable and not self.job.offers:
            room = min(left, _ROOM_TO_START)
        else:
            room = left if request.sampling.max_tokens else _ROOM_TO_FINISH
        try:
            prompt = await self.lease.settle(render, room, self._accept)
        except PromptTooLong:
            if self.begun:
                raise OutOfTokens from None
            raise
        if not self.begun and request.prompt_logprobs is not None:
            async for token in self.lease.score(prompt, request.prompt_logprobs):
                self.output.add_prompt_tokens((token,))
        sampling = request.sampling
        if sampling.seed is not None and self.index:
            sampling = sampling.model_copy(update={"seed": sampling.seed + self.index})
        space = self.lease.target.worker.plan.context - len(prompt.tokens)
        return prompt, Controls(sampling, min(left, space), grammar=grammar)

    async def _grammar(self, binding: Binding) -> str:
        worker = await self.lease.worker()
        # Where the tokenizer adds a space, the engine hides each token's own from llguidance.
        if worker.has_llguidance and not worker.vocabulary.adds_space:
            return binding.grammar
        return await asyncio.to_thread(binding.portable)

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
