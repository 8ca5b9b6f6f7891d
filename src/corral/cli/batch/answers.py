"""What is asked for a row: the user's prompt filled in, or a request of OpenAI's."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import httpx2

from corral.cli.batch.rows import Row
from corral.cli.batch.template import as_text, fields_of, filled
from corral.core.errors import CorralError, InvalidRequest, Unavailable
from corral.library.model import Model
from corral.library.remote.handle import RemoteHandle

_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")

Answer = Callable[[Row], dict[str, Any]]


@dataclass(frozen=True, slots=True)
class Prompted:
    prompt: str
    options: Any

    @property
    def fields(self) -> list[str]:
        return fields_of(self.prompt, self.options.get("system", ""))

    @property
    def properties(self) -> list[str]:
        """Those of an answer that is sure to be an object with no others."""
        match self.options.get("schema"):
            case {"additionalProperties": more} if more is not False:
                return []
            case {"type": "object", "properties": dict(properties)}:
                return list(properties)
        return []

    def label(self, row: Row) -> dict[str, Any]:
        return ({} if row.id is None else {"id": row.id}) | {"input": row.values}

    def failure(self, error: CorralError) -> dict[str, Any]:
        return {"error": str(error)}

    def on(self, model: Model) -> Answer:
        fields, is_typed = self.fields, bool({"schema", "json"} & self.options.keys())
        is_bound = is_typed or bool({"regex", "choices", "grammar"} & self.options.keys())

        def answer(row: Row) -> dict[str, Any]:
            if missing := [key for key in fields if key not in row.by_key]:
                raise InvalidRequest(f"It has no field {missing[0]}.")
            if not any(as_text(row.by_key[key]) for key in fields):
                raise InvalidRequest(f"It has nothing under {' or '.join(fields)}.")
            system = filled(self.options.get("system", ""), row.by_key)
            reply = model.chat(filled(self.prompt, row.by_key), **self.options | {"system": system})
            is_cut = reply.finish_reason == "length" and (is_bound or not reply.text)
            return {
                "text": reply.text,
                **({"reasoning": reply.reasoning} if reply.reasoning else {}),
                **({"parsed": reply.parsed} if is_typed and not is_cut else {}),
                "finish_reason": reply.finish_reason,
                "usage": asdict(reply.usage),
                "error": "The answer was cut short. Raise --max-tokens." if is_cut else None,
            }

        return answer


class OpenAis:
    """Lines and results in the shapes of OpenAI's Batch API. The command's model answers all."""

    def label(self, row: Row) -> dict[str, Any]:
        return {"id": f"batch_req_{row.number}", "custom_id": row.id}

    def failure(self, error: CorralError) -> dict[str, Any]:
        return {"response": None, "error": {"code": type(error).__name__, "message": str(error)}}

    def on(self, model: Model) -> Answer:
        http, name = _client_of(model)

        def answer(row: Row) -> dict[str, Any]:
            match row.by_key:
                case {"url": url, "body": dict(body)} if url in _ROUTES:
                    pass
                case _:
                    raise InvalidRequest(f"It needs a body, and as its url one of {_ROUTES}.")
            asked = json.dumps(body | {"model": name, "stream": None, "stream_options": None})
            try:
                response = http.post(url, content=asked)
                fields = response.json()
            except (httpx2.HTTPError, ValueError) as error:
                raise Unavailable(f"The server did not answer: {error}") from None
            if response.is_error:
                kind = InvalidRequest if response.status_code in (400, 413, 422) else Unavailable
                raise kind(fields["error"]["message"])
            if notices := response.headers.get("x-corral-notices"):
                fields["notices"] = json.loads(notices)
            own_id = f"req_{secrets.token_hex(8)}"
            result = {"status_code": response.status_code, "request_id": own_id, "body": fields}
            return {"response": result, "error": None}

        return answer


def _client_of(model: Model) -> tuple[httpx2.Client, str]:
    """For the server that holds the model, or else for this process; and its name there."""
    if isinstance(handle := model._async._handle, RemoteHandle):
        return handle.client.plain(), model.name
    from corral.server.in_process import ADDRESS, Transport

    transport = Transport(model.name)
    return httpx2.Client(base_url=ADDRESS, transport=transport, timeout=None), ""
