"""Scores with a yes/no reranker whose file is a plain language model's, with no head for it."""

from __future__ import annotations

import math

from corral.core.errors import EngineError, InvalidModel
from corral.core.events import Chunk, Event, Token
from corral.core.request import Completion, Request
from corral.core.sampling import Sampling
from corral.engine.client.worker import Worker
from corral.gguf import yes_no
from corral.gguf.header import Header
from corral.gguf.traits import mode_of
from corral.runtime.reply.generate import generate
from corral.runtime.request.prepare import Job
from corral.runtime.spec import Spec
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
    """The second answer finds the prompt in the KV cache, as the next document does the query."""
    yes, no = [await _logprob(pool, spec, prompt, token) for token in answers]
    # This is the softmax of the two, in a form that neither overflows nor loses a small chance.
    return math.exp(min(yes - no, 0)) / (1 + math.exp(-abs(yes - no)))


async def _logprob(pool: Pool, spec: Spec, prompt: list[int], token: int) -> float:
    """A logprob is taken before the bias that forces the token."""
    sampling = Sampling(temperature=0, max_tokens=1, logit_bias={token: 100})
    request = Request(Completion(tuple(prompt)), sampling, logprobs=0)
    written: list[Token] = []

    def collect(event: Event) -> None:
        if isinstance(event, Chunk):
            written.extend(event.tokens)

    await generate(pool, Job(spec, request, tuple(scale for _, scale in spec.adapters)), collect)
    if not written or written[0].id != token or written[0].logprob is None:
        raise EngineError(f"The engine gave no log-probability for token {token}.")
    return written[0].logprob
