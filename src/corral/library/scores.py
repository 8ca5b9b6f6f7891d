"""How likely a model finds each of several continuations of one text."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from corral.core.errors import InvalidRequest
from corral.core.types.events import Event
from corral.core.types.reply import Scored, collect
from corral.library.handle import Handle
from corral.library.options import completion_request
from corral.runtime.cache.prefixes import pack, shared


async def score_all(handle: Handle, context: str, continuations: Sequence[str]) -> list[Scored]:
    """A token may span the join. All are then scored from before it, so that they compare."""
    wholes = [await handle.tokenize(context + text, True) for text in ("", *continuations)]
    if not (start := min(shared(pack(wholes[0]), pack(ids)) for ids in wholes)):
        raise InvalidRequest(
            "No whole token comes before the continuations, and a text's first token has no "
            "probability. Give a longer context.",
            "context",
        )
    scored = []
    for text, ids in zip(continuations, wholes[1:], strict=True):
        request = completion_request(ids, {"prompt_logprobs": 1})
        events: list[Event] = []
        await handle.generate(replace(request, scored_from=start), events.append)
        tokens = collect(events)[0].prompt_tokens
        is_greedy = all(token.logprob == token.alternatives[0].logprob for token in tokens)
        scored.append(Scored(text, math.fsum(t.logprob or 0 for t in tokens), is_greedy, tokens))
    return scored
