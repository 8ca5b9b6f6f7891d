"""Log-probabilities, as the model gave them: before bias, penalties, temperature and grammar."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Sequence
from typing import Any

from corral.core.errors import EngineError
from corral.core.events import Token
from corral.engine.client.generation import Target
from corral.engine.client.worker import Worker

# A bias that leaves the sampler no choice, and is small enough to keep a float32's precision.
_FORCE = 500.0
# How much likelier the decoy is made than the token measured against it, in nats.
_LEAD = 20.0


def token_from(
    worker: Worker, logprobs: dict[str, Any], spelled: bytes, alternatives: int
) -> Token:
    listed = logprobs.get("top_logprobs", ())[:alternatives]
    others = tuple(token_from(worker, other, bytes(other["bytes"]), 0) for other in listed)
    if special := logprobs["id"] in worker.vocabulary.special:
        # The engine gives a control token no text, since it adds none to the reply.
        spelled = worker.vocabulary.spelling(logprobs["id"]).encode()
    return Token(logprobs["id"], spelled, logprobs["logprob"], special, others)


async def score(
    target: Target, context: Sequence[int], tokens: Sequence[int], alternatives: int
) -> AsyncIterator[Token]:
    """Each of `tokens`, as the continuation of `context` and the tokens before it.

    The engine has no logprobs for a prompt, so each token is forced in a request of its own. The
    slot keeps what came before, which makes that as fast as decoding.
    """
    worker, seen = target.worker, list(context)
    for token, spelled in zip(tokens, await worker.spell(tokens), strict=True):
        logprobs: dict[str, Any] = {"id": token, "logprob": None}
        if seen:
            count = max(alternatives, 1)
            forced = await _force(target, seen, {token: _FORCE}, count)
            logprobs = forced or await _by_decoy(target, seen, token, count)
        yield token_from(worker, logprobs, spelled, alternatives)
        seen.append(token)


async def _by_decoy(target: Target, seen: list[int], token: int, count: int) -> dict[str, Any]:
    """The engine reports nothing for a token that ends inside a character. So force a whole one
    for its logprob, then let only the two compete, which gives the ratio between them."""
    decoy = (await target.worker.tokenizer.encode("a"))[-1]
    known = await _force(target, seen, {decoy: _FORCE}, count)
    if known:
        handicap = _LEAD - known["logprob"]
        bias = {decoy: _FORCE + handicap, token: _FORCE}
        if contest := await _force(target, seen, bias, 2, post_sampling_probs=True):
            shares = {entry["id"]: entry["prob"] for entry in contest["top_probs"]}
            ratio = max(shares.get(token, 0), 1e-45) / shares[decoy]
            return known | {"id": token, "logprob": min(math.log(ratio) + _LEAD, 0.0)}
    raise EngineError(f"The engine gave no log-probability for token {token}.")


async def _force(
    target: Target, seen: list[int], bias: dict[int, float], count: int, **fields: Any
) -> dict[str, Any] | None:
    body = target.fields | {
        "prompt": seen,
        "n_predict": 1,
        "n_probs": count,
        "logit_bias": list(bias.items()),
        "samplers": ["top_k"],
        "top_k": 2,
        "stream": True,
        **fields,
    }
    found: list[dict[str, Any]] = []

    def on_event(event: dict[str, Any]) -> bool:
        found.extend(event.get("completion_probabilities", ()))
        return True

    await target.worker.call("/completion", body | {"response_fields": ["stop"]}, on_event)
    return found[0] if found else None
