"""Log-probabilities, as the model gave them: before bias, penalties, temperature and grammar."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from corral.core.errors import EngineError
from corral.core.types.events import Token
from corral.core.util.tasks import in_thread
from corral.engine.client.generation import Target
from corral.engine.client.worker import Worker
from corral.engine.hooks.board import SCORE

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


async def tokens_from(worker: Worker, rows: Sequence[bytes], alternatives: int) -> list[Token]:
    """A row with no alternatives is that of a first token, which has no logprob."""
    ids = list({id for row in rows for id, _ in SCORE.iter_unpack(row) if id >= 0})
    spelled = dict(zip(ids, await worker.pieces(ids), strict=True))
    special = worker.vocabulary.special.intersection(ids)
    spelled |= {id: worker.vocabulary.spelling(id).encode() for id in special}

    def token(row: bytes) -> Token:
        (id, logprob), *likeliest = SCORE.iter_unpack(row)
        listed = (pair for pair in likeliest[:alternatives] if pair[0] >= 0)
        others = tuple(Token(i, spelled[i], value, i in special) for i, value in listed)
        return Token(id, spelled[id], logprob if likeliest else None, id in special, others)

    return await in_thread(lambda: list(map(token, rows)))


async def force(target: Target, context: list[int], token: int, alternatives: int) -> bytes:
    """The row of the token after `context`, from any engine. It takes a decode step."""
    forced = await _force(target, context, {token: _FORCE}, alternatives)
    found = forced or await _by_decoy(target, context, token, alternatives)
    return b"".join(SCORE.pack(x["id"], x["logprob"]) for x in (found, *found["top_logprobs"]))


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
