"""A model's prompts and tokens, with no reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from corral.core.checks import limits
from corral.core.configuration.settings import Settings
from corral.core.errors import InvalidRequest
from corral.core.types.events import Token
from corral.core.types.request import Request
from corral.engine.client.overlong import overlong_start
from corral.engine.client.prompts import Prompt
from corral.runtime.models.spec import Spec
from corral.runtime.reply.rendering import first_prompt
from corral.runtime.request.admission import AdmissionControl
from corral.runtime.request.checks import check_request, check_size
from corral.runtime.request.prepare import prepare
from corral.runtime.workers.pool import Pool


@dataclass(frozen=True)
class Tokens:
    pool: Pool
    admissions: AdmissionControl
    settings: Settings

    async def render(self, spec: Spec, request: Request) -> Prompt:
        """The prompt that the model would read first."""
        check_request(request)
        with self.admissions.admit(spec):
            job = await prepare(spec, await self.pool.files(spec), request, self.settings)
            return await first_prompt(self.pool, job)

    async def tokenize(
        self,
        spec: Spec,
        text: str,
        *,
        add_special: bool,
        parse_special: bool = True,
        for_pieces: bool = False,
    ) -> list[int]:
        """With `for_pieces`, a text that `pieces` would refuse is not tokenized to its end."""
        with self.admissions.admit(spec):
            check_size(len(text))
            async with self.pool.lease(spec) as loaded:
                tokenize = partial(loaded.worker.tokenizer.encode, parse_special=parse_special)
                is_limited = self.admissions.is_bounded and for_pieces
                if is_limited and await overlong_start(tokenize, text, limits.LISTED_PIECES):
                    raise _too_many_pieces()
                return await tokenize(text, add_special=add_special)

    async def pieces(self, spec: Spec, tokens: Sequence[int]) -> list[Token]:
        if self.admissions.is_bounded and len(tokens) > limits.LISTED_PIECES:
            raise _too_many_pieces()
        with self.admissions.admit(spec):
            async with self.pool.lease(spec) as loaded:
                vocabulary = loaded.worker.vocabulary
                vocabulary.check(tokens, "tokens")
                pieces = dict(zip(tokens, await loaded.worker.pieces(tokens), strict=True))
                known = {
                    id: Token(id, p, None, id in vocabulary.special) for id, p in pieces.items()
                }
                return [known[id] for id in tokens]

    async def detokenize(self, spec: Spec, tokens: Sequence[int]) -> str:
        with self.admissions.admit(spec):
            check_size(len(tokens))
            async with self.pool.lease(spec) as loaded:
                loaded.worker.vocabulary.check(tokens, "tokens")
                return await loaded.worker.detokenize(tokens)


def _too_many_pieces() -> InvalidRequest:
    return InvalidRequest(
        f"The text has over {limits.LISTED_PIECES:,} tokens, which is the limit for a list with "
        "their spellings. Send it in parts."
    )
