"""Embeddings, and reranking in the shape that Cohere, Jina and llama-server share."""

from __future__ import annotations

import base64
from typing import Any, Literal

from pydantic import Field, StrictInt

from corral.core.errors import InvalidRequest
from corral.core.types.sampling import Integer
from corral.server.dialects.openai import wire
from corral.server.dialects.options import ModelChoice
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call
from corral.server.service import shown

Inputs = str | list[str] | list[StrictInt] | list[list[StrictInt]]
RERANK_PATHS = ("/v1/rerank", "/v1/reranking", "/rerank", "/reranking")


def as_batch(inputs: Inputs) -> list[Any]:
    if not inputs:
        raise InvalidRequest("input is empty.", "input")
    return [inputs] if isinstance(inputs, str) or isinstance(inputs[0], int) else list(inputs)


class InputTypeBody(ModelChoice):
    """Cohere and Voyage have the first name, and sentence-transformers the second."""

    input_type: str | None = None
    prompt_name: str | None = None

    @property
    def kind(self) -> str | None:
        return self.prompt_name or self.input_type


class EmbeddingsBody(InputTypeBody):
    IGNORED = wire.BOOKKEEPING

    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    prefix: str | None = None
    dimensions: Integer | None = None
    truncate: bool = False


@wire.dialect.route("POST", "/v1/embeddings", right="use")
async def embeddings(call: Call, body: EmbeddingsBody) -> dict[str, Any]:
    """A unit vector for each text."""
    spec = body.spec(call.service)
    found = await call.service.runtime.vectors.embed(
        spec,
        as_batch(body.input),
        input_type=body.kind,
        prefix=body.prefix,
        dimensions=body.dimensions,
        truncate=body.truncate,
    )
    packed = body.encoding_format == "base64"
    rows = (
        base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row
        for row in found.rows
    )
    return {
        "object": "list",
        "model": body.model or shown(spec.name),
        "data": (
            {"object": "embedding", "index": at, "embedding": row} for at, row in enumerate(rows)
        ),
        "usage": {"prompt_tokens": found.tokens, "total_tokens": found.tokens},
    }


class Document(Body):
    text: str


class RerankBody(ModelChoice):
    query: str
    documents: list[str | Document]
    top_n: Integer | None = Field(default=None, ge=1)
    return_documents: bool = False
    truncate: bool | None = False


@wire.dialect.route("POST", *RERANK_PATHS, right="use")
async def rerank(call: Call, body: RerankBody) -> dict[str, Any]:
    """Sort `documents` by their relevance to a query."""
    return await _ranked(call, body)


async def _ranked(call: Call, body: RerankBody, *, as_chances: bool = False) -> dict[str, Any]:
    spec = body.spec(call.service)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    found = await call.service.runtime.vectors.rerank(
        spec, body.query, texts, truncate=body.truncate, as_chances=as_chances
    )
    results = (
        {"index": at, "relevance_score": score}
        | ({"document": {"text": texts[at]}} if body.return_documents else {})
        for at, score in (await call.work(found.ranking))[: body.top_n]
    )
    return {
        "object": "list",
        "model": body.model or shown(spec.name),
        "results": results,
        "usage": {"prompt_tokens": found.tokens, "total_tokens": found.tokens},
    }


class CohereBody(RerankBody):
    IGNORED = frozenset({"priority"})

    truncate: bool | None = None


@wire.dialect.route("POST", "/v2/rerank", right="use")
async def rerank_for_cohere(call: Call, body: CohereBody) -> dict[str, Any]:
    """As Cohere's API has it: scores run from 0 to 1, and a long document is cut."""
    return {"id": wire.new_id("rerank-")} | await _ranked(call, body, as_chances=True)
