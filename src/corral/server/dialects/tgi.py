"""Text Generation Inference. Its requests name no model, so they go to the default one."""

from __future__ import annotations

import codecs
import json
import secrets
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator
from starlette.responses import Response

import corral
from corral.core.checks import limits
from corral.core.checks.json_size import check_json
from corral.core.errors import InvalidRequest
from corral.core.types.events import Chunk, Event, Token
from corral.core.types.reply import Reply, collect
from corral.core.types.request import Completion, Constraint, JsonSchema, Regex, Request
from corral.core.types.sampling import Integer, Number, Sampling
from corral.core.util.tasks import threaded
from corral.runtime.models.spec import Spec
from corral.server.dialects.openai.chat import ChatBody
from corral.server.dialects.openai.wire import logprob_of
from corral.server.http.bodies import Body, Caching, Neutral, lifted, read_sampling
from corral.server.http.dialect import Call, Dialect, Stream, Write, json_response, sse
from corral.server.http.problems import Problem
from corral.server.service import shown

_ERRORS = {
    400: (422, "validation"),
    401: (401, "unauthorized"),
    404: (404, "not_found"),
    422: (424, "generation"),
    500: (424, "generation"),
    503: (429, "overloaded"),
}


def _error(problem: Problem) -> tuple[dict[str, str], int]:
    status, kind = _ERRORS.get(problem.status, (problem.status, "validation"))
    return {"error": problem.message, "error_type": kind}, status


def _error_response(problem: Problem) -> Response:
    return json_response(*_error(problem))


dialect = Dialect("TGI", _error_response)


class Grammar(Body):
    type: Literal["json", "regex", "json_schema"]
    value: str | dict[str, Any]

    def constraint(self) -> Constraint:
        if is_text := self.type != "regex" and isinstance(self.value, str):
            check_json([str(self.value)], "grammar")
        try:
            value = json.loads(str(self.value)) if is_text else self.value
        except (ValueError, RecursionError):
            value = None
        match self.type, value:
            case "regex", str(pattern):
                return Regex(pattern)
            case ("json_schema", {"schema": dict(schema)}) | ("json" | "json_schema", dict(schema)):
                return JsonSchema(schema)
        raise InvalidRequest("grammar.value should be a pattern, or a JSON Schema.", "grammar")


class Parameters(Body):
    ONLY: ClassVar[Neutral] = {"watermark": (False,)}

    max_new_tokens: Integer | None = Field(default=None, ge=1)
    do_sample: bool = False
    temperature: Number | None = None
    top_k: Integer | None = None
    top_p: Number | None = None
    typical_p: Number | None = None
    repetition_penalty: Number | None = None
    frequency_penalty: Number | None = None
    seed: Integer | None = None
    stop: list[str] | None = None
    best_of: Integer = Field(default=1, ge=1, le=limits.REPLIES)
    truncate: Integer | None = Field(default=None, ge=1)
    grammar: Grammar | None = None
    adapter_id: str | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Integer = 0
    return_full_text: bool | None = None

    @property
    def samples(self) -> bool:
        warpers = (self.temperature, self.top_k, self.top_p, self.typical_p)
        return self.do_sample or any(value is not None for value in warpers)

    def sampling(self) -> Sampling:
        """In TGI, a sampler that is not named is off."""
        values = {"temperature": int(self.samples), "top_k": 0, "top_p": 1, "min_p": 0}
        values |= self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        # A seed rules out drafts, so one is drawn only for a caller who will be told of it.
        if self.samples and (self.details or self.decoder_input_details):
            values.setdefault("seed", secrets.randbits(31))
        return read_sampling(
            values | {"max_tokens": self.max_new_tokens}, {"max_tokens": "max_new_tokens"}
        )


class GenerateBody(Caching):
    inputs: str
    parameters: Parameters = Field(default_factory=lambda: Parameters(do_sample=True))
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _lift(cls, fields: Any) -> Any:
        return lifted(fields, "parameters", *Caching.model_fields)


class _Speller:
    """Gives tokens TGI's shape, where a character belongs to the token that completes it."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, token: Token) -> dict[str, Any]:
        fields = {"id": token.id, "text": self._decoder.decode(token.bytes)}
        return fields | {"logprob": logprob_of(token), "special": token.special}


@dataclass(frozen=True, slots=True)
class _Exchange:
    call: Call
    spec: Spec
    request: Request
    parameters: Parameters
    opening: str

    @classmethod
    async def of(cls, call: Call, body: GenerateBody, *, stream: bool, full: bool) -> _Exchange:
        spec, given = call.service.find(None), body.parameters
        if given.best_of > 1 and (stream or not given.samples):
            raise InvalidRequest("best_of needs sampling, and cannot be streamed.", "best_of")
        if given.decoder_input_details and stream:
            raise InvalidRequest("decoder_input_details cannot be streamed.", "stream")
        prompt: str | tuple[int, ...] = body.inputs
        if given.truncate and prompt:
            tokens = await call.service.runtime.tokens.tokenize(spec, body.inputs, add_special=True)
            prompt = tuple(tokens[-given.truncate :])
        wants_tokens = stream or given.details or given.decoder_input_details or given.best_of > 1
        request = Request(
            Completion(prompt),
            given.sampling(),
            given.grammar.constraint() if given.grammar else None,
            given.best_of,
            given.top_n_tokens if wants_tokens else None,
            0 if given.decoder_input_details else None,
            {given.adapter_id: 1} if given.adapter_id else None,
        )
        is_full = full if given.return_full_text is None else given.return_full_text
        return cls(call, spec, request, given, body.inputs if is_full else "")

    async def whole(self) -> dict[str, Any]:
        replies = list(enumerate(await self.call.service.replies(self.spec, self.request)))
        (index, best), *others = sorted(replies, key=lambda item: -_merit(item[1]))
        self.call.headers.update(
            {
                "x-prompt-tokens": str(best.usage.prompt_tokens),
                "x-generated-tokens": str(best.usage.completion_tokens),
                "x-total-time": str(round(best.timings.total_seconds * 1000)),
                "x-queue-time": str(round(best.timings.queue_seconds * 1000)),
            }
        )
        answer: dict[str, Any] = {"generated_text": self._text(best)}
        if self.parameters.details or self.parameters.decoder_input_details:
            answer["details"] = self._details(best, index)
            if others:
                answer["details"]["best_of_sequences"] = [
                    {"generated_text": self._text(r), **self._details(r, at)} for at, r in others
                ]
        return answer

    def stream(self) -> Stream:
        return Stream(self._work, lambda problem: sse(_error(problem)[0]))

    async def _work(self, write: Write) -> None:
        """The last token's event carries the result, so each token waits for the next."""
        events: list[Event] = []
        held: dict[str, Any] = {"index": 0}
        spell = _Speller()

        def emit(event: Event) -> None:
            nonlocal held
            events.append(event)
            for token in event.tokens if isinstance(event, Chunk) else ():
                if held["index"]:
                    write(sse(held | {"generated_text": None, "details": None}))
                held = {"index": held["index"] + 1, "token": spell(token)}
                if self.parameters.top_n_tokens:
                    held["top_tokens"] = _alternatives(token)

        await self.call.service.answer(self.spec, self.request, emit)
        (reply,) = collect(events)
        details = self._outcome(reply, 0) | {"input_length": reply.usage.prompt_tokens}
        result = {"generated_text": self._text(reply)}
        write(sse(held | result | {"details": details if self.parameters.details else None}))

    def _text(self, reply: Reply) -> str:
        return self.opening + reply.text + (reply.stop or "")

    def _outcome(self, reply: Reply, index: int) -> dict[str, Any]:
        ended = "stop_sequence" if reply.stop else "eos_token"
        seed = self.request.sampling.seed
        return {
            "finish_reason": "length" if reply.finish_reason == "length" else ended,
            "generated_tokens": reply.usage.completion_tokens,
            "seed": seed + index if self.parameters.samples and seed is not None else None,
        }

    def _details(self, reply: Reply, index: int) -> dict[str, Any]:
        details = self._outcome(reply, index)
        details["prefill"] = list(map(_Speller(), reply.prompt_tokens))
        details["tokens"] = list(map(_Speller(), reply.tokens))
        if self.parameters.top_n_tokens:
            details["top_tokens"] = [_alternatives(token) for token in reply.tokens]
        return details


@dialect.route("POST", "/", right="use")
async def either(call: Call, body: GenerateBody) -> list[dict[str, Any]] | Stream:
    """Continue a text. Unless `return_full_text` is false, the answer starts with it."""
    exchange = await _Exchange.of(call, body, stream=body.stream, full=True)
    return exchange.stream() if body.stream else [await exchange.whole()]


@dialect.route("POST", "/generate", right="use")
async def generate(call: Call, body: GenerateBody) -> dict[str, Any]:
    """Continue a text."""
    return await (await _Exchange.of(call, body, stream=False, full=False)).whole()


@dialect.route("POST", "/generate_stream", right="use")
async def generate_stream(call: Call, body: GenerateBody) -> Stream:
    """Continue a text, with an event for each token."""
    return (await _Exchange.of(call, body, stream=True, full=False)).stream()


@dialect.route("POST", "/tokenize", right="use", having="inputs")
async def tokenize(call: Call, body: GenerateBody) -> list[dict[str, Any]]:
    """The tokens of `inputs`, and where each stands."""
    runtime, spec = call.service.runtime, call.service.find(None)
    ids = await runtime.tokens.tokenize(spec, body.inputs, add_special=True, for_pieces=True)
    return await threaded(_placed)(body.inputs, await runtime.tokens.pieces(spec, ids))


@dialect.route("POST", "/chat_tokenize", right="use")
async def chat_tokenize(call: Call, body: ChatBody) -> dict[str, Any]:
    """A conversation's prompt, and its tokens."""
    runtime, spec = call.service.runtime, call.service.find(body.model)
    prompt = await runtime.tokens.render(spec, await call.work(lambda: body.chat_request(spec)))
    tokens = await runtime.tokens.pieces(spec, [id for id in prompt.tokens if id >= 0])
    placed = await threaded(_placed)(prompt.text, tokens)
    return {"tokenize_response": placed, "templated_text": prompt.text}


@dialect.route("GET", "/info", right="use")
async def info(call: Call) -> dict[str, Any]:
    """The default model and its limits."""
    spec = call.service.find(None)
    plan = await call.service.runtime.load(spec)
    return {
        "model_id": shown(spec.name),
        "model_sha": spec.model.digest,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": plan.slots + call.service.settings.max_queue,
        "max_best_of": limits.REPLIES,
        "max_stop_sequences": limits.STOP_STRINGS,
        "max_input_tokens": plan.context_limit - 1,
        "max_total_tokens": plan.context_limit,
        "max_client_batch_size": limits.REPLIES,
        "validation_workers": 1,
        "router": "corral",
        "version": corral.__version__,
        "sha": None,
        "docker_label": None,
    }


def _merit(reply: Reply) -> float:
    return statistics.fmean([token.logprob or 0 for token in reply.tokens] or [0])


def _alternatives(token: Token) -> list[dict[str, Any]]:
    return [_Speller()(other) | {"text": other.text} for other in token.alternatives]


def _placed(text: str, tokens: Sequence[Token]) -> list[dict[str, Any]]:
    """A token that the tokenizer added, or that holds only part of a character, has no width."""
    spell, at, placed = _Speller(), 0, []
    for token in tokens:
        piece = spell(token)["text"]
        # SentencePiece puts a space before the first word.
        piece = next((p for p in (piece, piece.removeprefix(" ")) if text.startswith(p, at)), "")
        placed.append({"id": token.id, "text": piece, "start": at, "stop": at + len(piece)})
        at += len(piece)
    return placed
