"""A reply is written in legs, each one request to the engine. This runs them and keeps count.

The slot keeps what the last leg read and wrote, so a new leg costs only its own few tokens.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from corral.core.errors import PromptTooLong
from corral.engine.generation import Controls, Generation, Listener
from corral.engine.prompts import Prompt, Prompter
from corral.runtime.draft import Draft
from corral.runtime.job import Job
from corral.runtime.ledger import Ledger
from corral.runtime.seat import Seat

if TYPE_CHECKING:
    from corral.engine.grammar import Binding

Render: TypeAlias = Callable[[Prompter], Awaitable[Prompt]]

# Room for a leg that can go on in a larger context, and for one that cannot and names no cap.
_ROOM_TO_START = 256
_ROOM_TO_FINISH = 2048


class OutOfTokens(Exception):
    """The reply has reached `max_tokens`, or the end of the largest context."""


@dataclass(slots=True)
class Legs:
    job: Job
    seat: Seat
    draft: Draft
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
            if not (self._left() and resumable and resumable() and self.seat.can_grow):
                raise OutOfTokens

    async def answer(self, render: Render, binding: Binding | None) -> None:
        """A leg whose text is the answer, with its tokens if the request wants logprobs."""
        draft, alternatives = self.draft, self.job.request.logprobs
        if alternatives is None:
            resumable = None if binding else lambda: True
            await self.run(
                render,
                lambda state: draft.add_text(state.text),
                binding=binding,
                resumable=resumable,
            )
            return
        prompt, controls = await self._prepare(render, binding, resumable=False)
        cap = controls.max_tokens
        ledger, state = Ledger(self.seat.place, prompt, alternatives, cap), Generation()

        def listen(state: Generation) -> bool:
            if state.generated_tokens > cap:
                return False
            return draft.add_text(state.text, ledger.record(state))

        # One token more puts the last one into the slot, where the ledger can find it.
        await self._generate(
            prompt, replace(controls, max_tokens=cap + 1, logprobs=alternatives), state, listen
        )
        draft.generated_tokens -= max(state.generated_tokens - cap, 0)
        draft.add_text("", await ledger.rest(state))
        if not draft.stop and (state.generated_tokens > cap or state.ended == "limit"):
            raise OutOfTokens

    def _left(self) -> int:
        return (self.job.request.sampling.max_tokens or 2**31) - self.draft.generated_tokens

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
            prompt = await self.seat.settle(render, room, self._accept)
        except PromptTooLong:
            if self.begun:
                raise OutOfTokens from None
            raise
        if not self.begun and request.prompt_logprobs is not None:
            async for token in self.seat.score(prompt, request.prompt_logprobs):
                self.draft.add_prompt_tokens((token,))
        sampling = request.sampling
        if sampling.seed is not None and self.index:
            sampling = sampling.model_copy(update={"seed": sampling.seed + self.index})
        space = self.seat.place.worker.plan.context - len(prompt.tokens)
        return prompt, Controls(sampling, min(left, space), grammar=grammar)

    async def _grammar(self, binding: Binding) -> str:
        worker = await self.seat.worker()
        # Where the tokenizer adds a space, the engine hides each token's own from llguidance.
        if worker.has_llguidance and not worker.vocabulary.adds_space:
            return binding.grammar
        return await asyncio.to_thread(binding.portable)

    def _accept(self, prompt: Prompt) -> None:
        if not self.begun:
            self.draft.prompt_tokens = len(prompt.tokens)
            self.on_accept(len(prompt.tokens))

    async def _generate(
        self, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
    ) -> None:
        def listen(state: Generation) -> bool:
            self.draft.mark_first_token()
            return listener(state)

        try:
            await self.seat.run(prompt, controls, state, listen)
        finally:
            if not self.begun:
                self.draft.cached_tokens = max(len(prompt.tokens) - self.seat.read_tokens, 0)
            self.draft.generated_tokens += state.generated_tokens
            self.begun = True
