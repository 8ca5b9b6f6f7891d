"""Scores with a yes/no reranker whose file is a plain language model's, with no head for it."""

from __future__ import annotations

import math
from contextlib import aclosing

from corral.core.errors import InvalidModel
from corral.core.types.request import Completion, Request
from corral.engine.client.prompts import Prompt
from corral.engine.client.worker import Worker
from corral.gguf import yes_no
from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.runtime.models.spec import Spec
from corral.runtime.reply.output import Output
from corral.runtime.reply.slot_holder import SlotHolder
from corral.runtime.reply.step import ReplyRoom
from corral.runtime.request.prepare import Job
from corral.runtime.workers.lease import WorkerLease
from corral.runtime.workers.pool import Pool


def is_headless_reranker(name: str, header: Header) -> bool:
    names = (name, *(str(header.metadata.get(f"general.{key}")) for key in ("name", "basename")))
    is_named = any(yes_no.is_named_reranker(header.architecture, each) for each in names)
    return is_named and mode_of(header) == "generate"


async def answer_tokens(worker: Worker) -> list[int]:
    spelled = await worker.tokenizer.encode_each(yes_no.ANSWERS)
    if any(len(tokens) != 1 for tokens in spelled):
        raise InvalidModel('The model has no tokens for "yes" and "no", so it cannot rerank.')
    return [token for (token,) in spelled]


async def chance_of_yes(pool: Pool, spec: Spec, prompt: list[int], answers: list[int]) -> float:
    """The next document finds the query in the KV cache."""
    job = Job(spec, Request(Completion(tuple(prompt))), tuple(scale for _, scale in spec.adapters))
    output, room = Output(job, 0, lambda _: None), ReplyRoom(1, 1, pausable=False)
    async with WorkerLease(pool, spec) as lease, aclosing(SlotHolder(job, output)) as slots:
        while not (slot := await slots.take(lease.model, Prompt(prompt), room)):
            await lease.replace(len(prompt) + 1)
        await slot.prefill(Prompt(prompt))
        yes, no = [
            (await slot.score_last([*prompt, token], 0))[0].logprob or 0 for token in answers
        ]
    # This is the softmax of the two, in a form that neither overflows nor loses a small chance.
    return math.exp(min(yes - no, 0)) / (1 + math.exp(-abs(yes - no)))
