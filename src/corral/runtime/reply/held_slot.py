"""What a step does with the slot that it was granted."""

from __future__ import annotations

from dataclasses import dataclass

from corral.core.checks import notices
from corral.core.errors import Unavailable
from corral.core.types.events import Token
from corral.engine.client import logprobs
from corral.engine.client.generation import Controls, Generation, Listener
from corral.engine.client.prompts import Prompt
from corral.runtime.cache.scheduler import Ticket
from corral.runtime.cache.scoring import Scoring
from corral.runtime.cache.slots import Slot
from corral.runtime.reply.output import Output
from corral.runtime.reply.step import OutOfTokens
from corral.runtime.request.prepare import Job
from corral.runtime.workers.loaded_model import LoadedModel


@dataclass(frozen=True, slots=True)
class HeldSlot:
    job: Job
    output: Output
    model: LoadedModel
    slot: Slot
    ticket: Ticket

    async def prefill(self, prompt: Prompt) -> None:
        """All but the prompt's last few tokens: shared, restored, or else read."""
        job, output = self.job, self.output
        if job.request.prompt_logprobs is not None and not output.has_begun:
            output.add_prompt_tokens(await self._score(prompt, job.request.prompt_logprobs))
            if job.only_reads:
                output.cached_tokens = max(len(prompt.tokens) - 1 - output.read_tokens, 0)
                raise OutOfTokens
        self.slot.on_progress = output.progress_reporter()
        output.read_tokens += await self.model.cache.prefiller.prefill(
            self.slot, self.ticket, prompt, reuse=not job.is_private
        )

    async def decode(
        self, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
    ) -> None:
        """One streamed call to the engine."""

        def listen(state: Generation) -> bool:
            self.output.mark_first_token()
            return listener(state)

        try:
            with self.model.cache.prefiller.decoding(self.slot, self.ticket, controls):
                await self.slot.decode(self.ticket.prompt, prompt, controls, state, listen)
        finally:
            self.slot.on_progress = None
            self.output.count(state)
        self.model.worker.has_served = True

    async def drop_overrun(self, following: Prompt) -> None:
        """Before the next step. It costs a pass, so only a reply that is to repeat pays for it."""
        if self.model.cache.prefiller.is_repeatable(self.slot, self.ticket):
            await self.slot.drop_overrun(following)

    async def score_last(self, tokens: list[int], alternatives: int) -> list[Token]:
        scope, start = self.ticket.prompt.scope, len(tokens) - 1
        rows = await self.slot.score(scope, tokens, start, max(alternatives, 1))
        return await logprobs.tokens_from(self.model.worker, rows, alternatives)

    def must_pause(self, state: Generation) -> bool:
        """Only after text, since the event that ends a reply has none. A repeatable reply pauses
        only where its steps end, which they do in any case."""
        return (
            bool(state.text or state.reasoning)
            and self.model.scheduler.must_pause(self.ticket, state.generated_tokens)
            and not self.job.request.repeatable
        )

    def run_to_end(self) -> None:
        """Called at each token of a step that cannot be resumed."""
        scheduler, ticket = self.model.scheduler, self.ticket
        scheduler.run_to_end(ticket)
        if ticket.alone and notices.are_collected() and scheduler.is_in_the_way(ticket):
            lose_repeatability("a reply under a constraint or with tools cannot pause for others")
            scheduler.stop_running_alone(ticket)

    async def _score(self, prompt: Prompt, alternatives: int) -> list[Token]:
        start = self.job.request.scored_from
        scoring = Scoring(self.ticket, prompt.tokens, start, max(alternatives, 1))
        await self.model.cache.scorer.score(self.slot, scoring, reuse=not self.job.is_private)
        self.output.read_tokens += scoring.read_tokens
        return await logprobs.tokens_from(self.model.worker, scoring.rows, alternatives)


def lose_repeatability(cause: str) -> None:
    message = f"This reply may not repeat: {cause}."
    if not (lenient := notices.lenient()):
        raise Unavailable(f"{message} Try again when the model is idle.")
    lenient.add("load", message)
