"""Embeds or scores any number of texts, a batch at a time and in order."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from corral.core.checks import limits, notices
from corral.core.errors import InvalidRequest, PromptTooLong
from corral.core.util.tasks import in_thread
from corral.engine.client import vectors
from corral.engine.client.worker import Worker
from corral.gguf import keys, yes_no
from corral.gguf.embedders import with_known_facts
from corral.gguf.header import Header
from corral.runtime.models.spec import Spec
from corral.runtime.request.admission import AdmissionControl
from corral.runtime.request.checks import check_mode, check_size
from corral.runtime.vectors import yes_no_reranker
from corral.runtime.vectors.input_types import prefix_for
from corral.runtime.workers.pool import Pool

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Text = TypeVar("Text", bound=Sized)

# Between batches, other requests get their turn and a cancellation takes effect.
_BATCH_TEXTS = 64
_BATCH_CHARACTERS = 32_768


@dataclass(frozen=True, slots=True)
class VectorRows:
    rows: NDArray[np.float32]
    tokens: int

    def ranking(self) -> list[tuple[int, float]]:
        """Where the rows are scores: each one's place and value, highest first."""
        return sorted(enumerate(self.rows.tolist()), key=lambda item: -item[1])


@dataclass(frozen=True)
class Vectors:
    pool: Pool
    admissions: AdmissionControl

    async def embed(
        self,
        spec: Spec,
        texts: Sequence[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        truncate: bool | None = False,
        normalize: bool = True,
        input_type: str | None = None,
        prefix: str | None = None,
    ) -> VectorRows:
        """A `truncate` of None is for APIs that cut unasked: a cut then gets a notice. `prefix`
        takes the place of the model's own."""
        import numpy as np

        if self.admissions.is_bounded and len(texts) > limits.TEXTS_TO_EMBED:
            raise InvalidRequest(
                f"There are {len(texts):,} inputs; the limit is {limits.TEXTS_TO_EMBED:,}.", "input"
            )
        header = (await self.pool.files(spec)).header
        check_mode(spec.name, header, "embed")
        width = header.get("embedding_length_out") or header.get("embedding_length")
        if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= width):
            raise InvalidRequest(f"dimensions should be from 1 to {width}.", "dimensions")
        if input_type and (prefix or not all(isinstance(text, str) for text in texts)):
            raise InvalidRequest("input_type cannot go with a prefix or token ids.", "input_type")
        if prefix is None or input_type:
            prefix = prefix_for(input_type, spec.name, header)
        if prefix:
            texts = [prefix + text if isinstance(text, str) else text for text in texts]
        if not texts:
            return VectorRows(np.empty((0, dimensions or width), np.float32), 0)

        async def frame(worker: Worker, batch: Sequence[Any], _: int) -> list[vectors.Framed]:
            return await vectors.frame_texts(worker, batch)

        def finish(rows: NDArray[np.float32]) -> NDArray[np.float32]:
            rows = rows[:, :dimensions]
            lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
            return rows / lengths if normalize else rows

        with self.admissions.admit(spec):
            return await _pool_all(self.pool, spec, header, texts, frame, truncate, finish)

    async def rerank(
        self,
        spec: Spec,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool | None = False,
        as_chances: bool = False,
    ) -> VectorRows:
        """Its rows are the documents' scores. With `as_chances`, a logit becomes its sigmoid."""
        import numpy as np

        header = (await self.pool.files(spec)).header
        lacks_head = yes_no_reranker.is_headless_reranker(spec.name, header)
        if not lacks_head:
            check_mode(spec.name, header, "rerank")
        check_size(len(query))
        if not query.strip():
            raise InvalidRequest("The query is empty.", "query")
        if not documents:
            return VectorRows(np.empty(0, np.float32), 0)
        if lacks_head:
            with self.admissions.admit(spec):
                return await _rerank_by_yes_no(self.pool, spec, query, documents, truncate)

        async def frame(worker: Worker, batch: Sequence[str], limit: int) -> list[vectors.Framed]:
            await _check_query(worker, query)
            return await vectors.frame_pairs(
                worker, query, batch, None if truncate is False else limit
            )

        with self.admissions.admit(spec):
            found = await _pool_all(self.pool, spec, header, documents, frame, truncate)
        scores = found.rows[:, 0]
        if as_chances and header.architecture != yes_no.ARCHITECTURE:
            scores = np.exp(-np.logaddexp(0, -scores))
        return VectorRows(scores, found.tokens)


async def _pool_all(
    pool: Pool,
    spec: Spec,
    header: Header,
    texts: Sequence[Text],
    frame: Callable[[Worker, Sequence[Text], int], Awaitable[list[vectors.Framed]]],
    truncate: bool | None,
    finish: Callable[[NDArray[np.float32]], NDArray[np.float32]] = lambda rows: rows,
) -> VectorRows:
    import numpy as np

    check_size(max(map(len, texts)))
    trained = with_known_facts(header.metadata, spec.name).get(keys.MAX_SEQ_LENGTH, sys.maxsize)
    # A causal model keeps one position free, as if it were going to write.
    spare, cuts = header.get("attention.causal", True), truncate is not False
    blocks, tokens, longest = [], 0, 0
    for start, batch in _batches(texts):
        context = 0
        while True:
            async with pool.lease(spec, context) as loaded, loaded.batches.turn(spec.caller):
                worker = loaded.worker
                limit = min(worker.plan.context_limit - spare, trained if cuts else sys.maxsize)
                batch = await _shortened(worker, batch, start, limit, cuts)
                framed = await frame(worker, batch, limit)
                inputs = [_fitted(each, at, limit, cuts) for at, each in enumerate(framed, start)]
                context = max(map(len, inputs)) + spare
                if worker.plan.covers(context):
                    loaded.needs.note_context(context)
                    blocks.append(finish(await loaded.batches.run(spec.caller, inputs)))
                    tokens += sum(map(len, inputs))
                    longest = max(longest, *map(len, framed))
                    break
    if truncate is None and longest > limit:
        _tell_of_cut(limit)
    elif not cuts and longest > trained:
        notices.notify(
            "content",
            f"A text of over {trained} tokens was read whole, though this model was made for no "
            "more. With truncate, it is cut there, as sentence-transformers does.",
        )
    rows = blocks[0] if len(blocks) == 1 else await in_thread(lambda: np.concatenate(blocks))
    return VectorRows(np.require(rows, requirements=["C", "W"]), tokens)


async def _rerank_by_yes_no(
    pool: Pool, spec: Spec, query: str, documents: Sequence[str], truncate: bool | None
) -> VectorRows:
    import numpy as np

    check_size(max(map(len, documents)))
    scores, tokens, cuts = [], 0, truncate is not False
    for start, batch in _batches(documents):
        async with pool.lease(spec) as loaded:
            worker = loaded.worker
            answers = await yes_no_reranker.answer_tokens(worker)
            # The answer takes a position too.
            limit = worker.plan.context_limit - 1
            await _check_query(worker, query)
            batch = await _shortened(worker, batch, start, limit, cuts)
            framed = await vectors.frame_prompts(worker, yes_no.qwen3_prompt(), query, batch)
        prompts = [_fitted(each, at, limit, cuts) for at, each in enumerate(framed, start)]
        if truncate is None and max(map(len, framed)) > limit:
            _tell_of_cut(limit)
        scores += [
            await yes_no_reranker.chance_of_yes(pool, spec, each, answers) for each in prompts
        ]
        tokens += sum(map(len, prompts))
    return VectorRows(np.array(scores, np.float32), tokens)


def _tell_of_cut(limit: int) -> None:
    notices.notify("truncation", f"Text past the model's limit of {limit} tokens was cut.")


async def _check_query(worker: Worker, query: str) -> None:
    if start := await vectors.overlong_start(worker, query, limit := worker.plan.context_limit):
        size = f"over {start.tokens} tokens, where the limit is {limit}"
        raise PromptTooLong(f"The query is too long: {size}. Shorten it.", start.tokens, limit)


async def _shortened(
    worker: Worker, texts: Sequence[Text], first: int, limit: int, truncate: bool
) -> list[Text]:
    """Without the ends that could never be read."""
    kept: list[Any] = []
    for number, text in enumerate(texts, first):
        start = await vectors.overlong_start(worker, text, limit) if isinstance(text, str) else None
        if start and not truncate:
            raise _too_long(number, f"over {start.tokens}", start.tokens, limit, truncate)
        kept.append(start.text if start else text)
    return kept


def _too_long(number: int, shown: str, tokens: int, limit: int, truncate: bool) -> PromptTooLong:
    remedy = "Shorten the query." if truncate else "Split it, or ask to truncate."
    message = f"Input {number} is too long: {shown} tokens, where the limit is {limit}. {remedy}"
    return PromptTooLong(message, tokens, limit)


def _fitted(framed: vectors.Framed, number: int, limit: int, truncate: bool) -> list[int]:
    if not framed:
        raise InvalidRequest(f"Input {number} is empty.", "input")
    tokens = framed.within(limit)
    if len(framed) > limit and not (truncate and len(framed) - len(framed.body) < limit):
        raise _too_long(number, str(len(framed)), len(framed), limit, truncate)
    return tokens


def _batches(texts: Sequence[Text]) -> Iterator[tuple[int, Sequence[Text]]]:
    start = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if end - start == _BATCH_TEXTS or size >= _BATCH_CHARACTERS or end == len(texts):
            yield start, texts[start:end]
            start, size = end, 0
