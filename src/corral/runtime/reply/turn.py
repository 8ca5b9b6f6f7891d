"""What decides a reply's steps has to work with."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from corral.core.types.request import Chat
from corral.engine.client.prompts import RenderPrompt
from corral.runtime.reply.output import Output
from corral.runtime.reply.step import Step
from corral.runtime.request.prepare import Job
from corral.runtime.workers.lease import WorkerLease


@dataclass(frozen=True, slots=True)
class Turn:
    job: Job
    lease: WorkerLease
    output: Output
    run: Callable[[Step], Awaitable[None]]

    async def answer(self, render: RenderPrompt) -> None:
        """Runs a step whose text is the answer, with its tokens if the request wants logprobs."""
        request, binding = self.job.request, self.job.binding
        has_images = isinstance(request.prompt, Chat) and any(
            message.images for message in request.prompt.messages
        )
        # With logprobs it goes on from token ids, which cannot hold an image.
        resumable = not (binding or (has_images and request.logprobs is not None))
        await self.run(
            Step(
                render,
                lambda state: self.output.add_text(state.text),
                binding,
                resumable=(lambda: True) if resumable else None,
                logprobs=request.logprobs,
            )
        )

    async def accept(self, render: RenderPrompt) -> None:
        """Accept the request now, for a reply that has output before its first step."""
        if not self.output.has_begun:
            self.output.accept(await self.job.length.fitting(render, self.lease.model))
