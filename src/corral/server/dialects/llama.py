"""llama-server's own routes. Those that it shares with OpenAI are in that dialect."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation
from starlette.responses import Response

import corral
from corral.core.errors import PromptTooLong, Unavailable
from corral.core.types.events import Chunk, Event, Prefilled, Token
from corral.core.types.reply import Reply, collect
from corral.core.types.request import Completion, Request
from corral.core.types.sampling import Integer, llama_name
from corral.core.util.tasks import in_thread, run_all
from corral.runtime.models.spec import Spec
from corral.server.dialects.openai.chat import ChatBody
from corral.server.dialects.openai.vectors import RERANK_PATHS, Inputs, InputTypeBody, as_batch
from corral.server.dialects.openai.wire import logprobs_of
from corral.server.dialects.options import (
    ModelChoice,
    Options,
    check_batch,
    progress_of,
    read_prompts,
    timings_of,
)
from corral.server.http.bodies import Body, Neutral
from corral.server.http.dialect import Call, Dialect, Stream, Write, json_response, sse
from corral.server.http.problems import Problem
from corral.server.service import shown

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    503: "unavailable_error",
}


def _error(problem: Problem) -> dict[str, Any]:
    usual = "invalid_request_error" if problem.status < 500 else "server_error"
    error = {"code": problem.status, "message": problem.message}
    error["type"] = _ERRORS.get(problem.status, usual)
    if isinstance(cause := problem.error, PromptTooLong):
        error["type"] = "exceed_context_size_error"
        error |= {"n_prompt_tokens": cause.tokens, "n_ctx": cause.limit}
    return {"error": error}


def _error_response(problem: Problem) -> Response:
    return json_response(_error(problem), problem.status)


dialect = Dialect("llama-server", _error_response)


class WritingBody(Options):
    # llama-server has no such limit either. llama.vim sends 1 with prompts that it wants read.
    ONLY: ClassVar[Neutral] = Options.ONLY | {"t_max_prompt_ms": (-1, 0)}

    n_indent: Integer = Field(default=0, ge=0)
    t_max_predict_ms: Integer = Field(default=-1, ge=-1, lt=2**63)
    n_probs: Integer = 0
    return_tokens: bool = False
    response_fields: list[str] = Field(default_factory=list)

    def completion(self, prefix: str | tuple[int, ...], suffix: str | None = None) -> Completion:
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None
        return Completion(prefix, suffix, self.n_indent, seconds)


class CompletionBody(WritingBody):
    prompt: str | list[Any]


class Extra(Body):
    IGNORED = frozenset({"time"})

    filename: str = ""
    text: str


class InfillBody(WritingBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[Extra] = Field(default_factory=list)
    prompt: str = ""


class TokenizeBody(ModelChoice):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(ModelChoice):
    tokens: list[SkipValidation[int]]
    """The runtime checks them against the vocabulary."""


class EmbeddingBody(InputTypeBody):
    content: Inputs | None = None
    input: Inputs | None = None
    embd_normalize: Literal[-1, 2] = 2


class TextsBody(ModelChoice):
    query: str
    texts: list[str]
    top_n: Integer | None = Field(default=None, ge=1)
    return_text: bool = False
    truncate: bool = False


@dialect.route("POST", "/completion", "/completions", right="use")
async def completion(call: Call, body: CompletionBody) -> Any:
    """Continue a text, token ids, a mix of both, or a list of prompts."""
    spec = body.spec(call.service)

    async def joined(prompt: Any) -> Any:
        """A mix of texts and ids, as ids."""
        if not (isinstance(prompt, list) and set(map(type, prompt)) == {str, int}):
            return prompt
        ids, tokenize = [], call.service.runtime.tokens.tokenize
        for at, part in enumerate(prompt):
            ids += [part] if type(part) is int else await tokenize(spec, part, add_special=not at)
        return ids

    given = await joined(body.prompt)
    if isinstance(given, list) and list in map(type, given):
        check_batch(len(given), body.n)
        given = [await joined(prompt) for prompt in given]
    return await _answer(call, spec, body, list(map(body.completion, read_prompts(given))))


@dialect.route("POST", "/infill", right="use")
async def infill(call: Call, body: InfillBody) -> Any:
    """Fill the gap between two texts."""
    others = "".join(f"{extra.filename}\n{extra.text}\n\n" for extra in body.input_extra)
    prompt = body.completion(others + body.input_prefix + body.prompt, body.input_suffix)
    return await _answer(call, body.spec(call.service), body, [prompt])


async def _answer(call: Call, spec: Spec, body: WritingBody, prompts: list[Completion]) -> Any:
    check_batch(len(prompts), body.n)
    logprobs = body.n_probs if body.n_probs or body.return_tokens else None
    requests = [body.request(spec, prompt, None, logprobs) for prompt in prompts]

    def piece(index: int, part: Chunk | Reply) -> dict[str, Any]:
        fields = {"index": index, "content": part.text, "tokens": [t.id for t in part.tokens]}
        logprobs = {"completion_probabilities": logprobs_of(part.tokens)} if body.n_probs else {}
        return fields | logprobs | {"stop": False}

    def result(fields: dict[str, Any], request: Request, reply: Reply) -> dict[str, Any]:
        whole = fields | _outcome(spec, request, reply) | {"model": body.model or shown(spec.name)}
        return _picked(whole, body.response_fields)

    async def stream_one(at: int, write: Write) -> None:
        chunks: dict[int, list[Chunk]] = {}

        def emit(event: Event) -> None:
            if isinstance(event, Chunk):
                chunks.setdefault(event.index, []).append(event)
                fields = piece(at * body.n + event.index, event)
                if event.finish_reason:
                    fields = result(fields, requests[at], *collect(chunks.pop(event.index)))
                write(sse(fields))
            elif isinstance(event, Prefilled):
                write(sse(piece(at * body.n + event.index, Chunk()) | progress_of(event)))

        await call.service.answer(spec, requests[at], emit)

    if body.stream:
        return Stream(
            lambda write: run_all([stream_one(at, write) for at in range(len(requests))]),
            lambda problem: sse(_error(problem)),
        )
    found = await run_all([call.service.replies(spec, request) for request in requests])
    results = [
        result(piece(at * body.n + index, reply), requests[at], reply)
        for at, replies in enumerate(found)
        for index, reply in enumerate(replies)
    ]
    return results if len(results) > 1 else results[0]


@dialect.route("POST", "/tokenize", right="use")
async def tokenize(call: Call, body: TokenizeBody) -> dict[str, Any]:
    """The token ids of `content`."""
    runtime, spec = call.service.runtime, body.spec(call.service)
    ids = await runtime.tokens.tokenize(
        spec,
        body.content,
        add_special=body.add_special,
        parse_special=body.parse_special,
        for_pieces=body.with_pieces,
    )
    if not body.with_pieces:
        return {"tokens": ids}
    return {
        "tokens": await in_thread(
            partial(list, map(_piece, await runtime.tokens.pieces(spec, ids)))
        )
    }


@dialect.route("POST", "/detokenize", right="use")
async def detokenize(call: Call, body: DetokenizeBody) -> dict[str, str]:
    """The text of token ids, under llama-server's name for it and under vLLM's."""
    text = await call.service.runtime.tokens.detokenize(body.spec(call.service), body.tokens)
    return {"content": text, "prompt": text}


@dialect.route("POST", "/apply-template", right="use")
async def apply_template(call: Call, body: ChatBody) -> dict[str, str]:
    """The prompt that a conversation becomes."""
    spec = body.spec(call.service)
    return {
        "prompt": (
            await call.service.runtime.tokens.render(
                spec, await call.work(lambda: body.chat_request(spec))
            )
        ).text
    }


@dialect.route("POST", "/embedding", "/embeddings", right="use")
async def embedding(call: Call, body: EmbeddingBody) -> Iterator[dict[str, Any]]:
    """A vector for each text."""
    spec, batch = body.spec(call.service), as_batch(body.content or body.input or "")
    found = await call.service.runtime.vectors.embed(
        spec, batch, input_type=body.kind, normalize=body.embd_normalize == 2
    )
    return ({"index": at, "embedding": [row]} for at, row in enumerate(found.rows))


@dialect.route("POST", *RERANK_PATHS, right="use", having="texts")
async def rerank_texts(call: Call, body: TextsBody) -> list[dict[str, Any]]:
    """Sort `texts` by their relevance to a query."""
    spec = body.spec(call.service)
    found = await call.service.runtime.vectors.rerank(
        spec, body.query, body.texts, truncate=body.truncate
    )
    return [
        {"index": at, "score": score} | ({"text": body.texts[at]} if body.return_text else {})
        for at, score in (await call.work(found.ranking))[: body.top_n]
    ]


@dialect.route("GET", "/props", right="use")
async def props(call: Call) -> dict[str, Any]:
    """The limits and template of the default model, or of `model` in the query."""
    runtime, spec = call.service.runtime, call.service.find(call.http.query_params.get("model"))
    files, plan = await runtime.files(spec), await runtime.load(spec)
    defaults = _settings(spec, Request(Completion("")))
    return {
        "default_generation_settings": {"n_ctx": plan.context_limit, "params": defaults},
        "total_slots": plan.slots,
        "model_alias": shown(spec.name),
        "model_path": shown(spec.name),
        "chat_template": files.template or files.header.metadata.get("tokenizer.chat_template", ""),
        "modalities": {"vision": files.projector is not None, "audio": False},
        "build_info": f"corral-{corral.__version__}",
    }


@dialect.route("GET", "/slots", right="use", local=True)
async def slots(call: Call) -> list[dict[str, Any]]:
    """The slots of the default model, or of `model` in the query. It has none until it loads."""
    query = call.http.query_params
    worker = call.service.runtime.status().of(call.service.find(query.get("model")))
    if not worker:
        return []
    if query.get("fail_on_no_slot") and worker.busy_slots >= worker.slots:
        raise Unavailable("No slot is free.")
    return [
        {"id": at, "n_ctx": worker.context, "is_processing": at < worker.busy_slots}
        for at in range(worker.slots)
    ]


@dialect.route("GET", "/lora-adapters", right="use")
async def lora_adapters(call: Call) -> list[dict[str, Any]]:
    """The adapters that a request's `lora` can scale."""
    adapters = call.service.find(call.http.query_params.get("model")).adapters
    return [{"id": at, "path": p.name, "scale": scale} for at, (p, scale) in enumerate(adapters)]


@dialect.route("POST", "/models/load", right="use", local=True)
async def load(call: Call, body: ModelChoice) -> dict[str, bool]:
    """Load a model."""
    await call.service.runtime.load(body.spec(call.service))
    return {"success": True}


@dialect.route("POST", "/models/unload", right="manage", local=True)
async def unload(call: Call, body: ModelChoice) -> dict[str, bool]:
    """Unload a model, once its requests have finished."""
    await call.service.runtime.unload(call.service.model(body.model).name)
    return {"success": True}


def _piece(token: Token) -> dict[str, Any]:
    with contextlib.suppress(UnicodeDecodeError):
        return {"id": token.id, "piece": token.bytes.decode()}
    return {"id": token.id, "piece": list(token.bytes)}


def _settings(spec: Spec, request: Request) -> dict[str, Any]:
    """Those that are set. The engine has defaults for the rest."""
    values = request.sampling.over(spec.settings).model_dump(mode="json", exclude_none=True)
    cap = {"max_tokens": values["max_tokens"]} if "max_tokens" in values else {"n_predict": -1}
    return cap | {llama_name(name): value for name, value in values.items()}


def _outcome(spec: Spec, request: Request, reply: Reply) -> dict[str, Any]:
    usage = reply.usage
    assert isinstance(request.prompt, Completion)
    ended = "word" if reply.stop else "eos"
    return {
        "stop": True,
        "stop_type": "limit" if reply.finish_reason == "length" else ended,
        "stopping_word": reply.stop or "",
        "tokens_predicted": usage.completion_tokens,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_cached": usage.cached_tokens,
        "truncated": False,
        "has_new_line": "\n" in reply.text,
        "prompt": request.prompt.prefix,
        "generation_settings": _settings(spec, request),
    } | timings_of(usage, reply.timings)


def _picked(fields: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Only the fields at `paths`, such as `timings/prompt_n`, if there are any."""
    picked = {}
    for path in paths:
        value: Any = fields
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked if paths else fields
