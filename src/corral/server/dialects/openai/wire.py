"""The shapes that OpenAI's routes share."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from corral.core.errors import ModelNotFound, PromptTooLong
from corral.core.types.events import Token, Usage
from corral.server.http.bodies import Body
from corral.server.http.dialect import Dialect, json_response, sse
from corral.server.http.problems import Problem

DONE = b"data: [DONE]\n\n"
# For billing, abuse tracking and OpenAI's own cache.
BOOKKEEPING = frozenset(
    {
        "user",
        "safety_identifier",
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
    }
)

_CODES = {PromptTooLong: "context_length_exceeded", ModelNotFound: "model_not_found"}
# JSON has no infinity, and this is what OpenAI writes for it.
_IMPOSSIBLE = -9999.0


class StreamOptions(Body):
    IGNORED = frozenset({"include_obfuscation", "continuous_usage_stats"})

    include_usage: bool = False


def error_of(problem: Problem) -> dict[str, Any]:
    return {
        "message": problem.message,
        "type": "invalid_request_error" if problem.status < 500 else "server_error",
        "param": getattr(problem.error, "parameter", None),
        "code": "invalid_api_key" if problem.status == 401 else _CODES.get(type(problem.error)),
    }


def error_event(problem: Problem) -> bytes:
    return sse({"error": error_of(problem)})


def error_response(problem: Problem) -> Response:
    return json_response({"error": error_of(problem)}, problem.status)


dialect = Dialect("OpenAI", error_response)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def usage_of(usages: Sequence[Usage]) -> dict[str, Any]:
    """The sum for several prompts."""
    return {
        "prompt_tokens": sum(usage.prompt_tokens for usage in usages),
        "completion_tokens": sum(usage.completion_tokens for usage in usages),
        "total_tokens": sum(usage.total_tokens for usage in usages),
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in usages)},
    }


def logprob_of(token: Token) -> float | None:
    return None if token.logprob is None else max(token.logprob, _IMPOSSIBLE)


def logprobs_of(tokens: Sequence[Token]) -> list[dict[str, Any]]:
    """Logprobs as chat, Responses, Ollama and llama-server all list them."""

    def entry(token: Token) -> dict[str, Any]:
        fields = {"id": token.id, "token": token.text, "logprob": logprob_of(token)}
        return fields | {"bytes": list(token.bytes)}

    return [entry(t) | {"top_logprobs": list(map(entry, t.alternatives))} for t in tokens]
