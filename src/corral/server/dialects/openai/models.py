"""The list of models."""

from __future__ import annotations

from typing import Any

from starlette.requests import Request

from corral.core.util.tasks import threaded
from corral.server.dialects.openai.wire import dialect
from corral.server.http.dialect import Call
from corral.server.service import shown
from corral.store.model import LocalModel


def entry(model: LocalModel) -> dict[str, Any]:
    summary = model.summary()
    return {
        "id": shown(model.name),
        "object": "model",
        "created": int(model.modified),
        "owned_by": "corral",
        "meta": {
            "n_ctx_train": summary.trained_context,
            "n_params": summary.parameters,
            "size": model.size_bytes,
        },
    }


def _asks_like_an_sdk(http: Request) -> bool:
    return http.headers.get("accept") == "application/json"


@dialect.route("GET", "/v1/models", right="use")
@dialect.route("GET", "/models", right="use", when=_asks_like_an_sdk)
@threaded
def models(call: Call) -> dict[str, Any]:
    """List the models, the default one first. `/models` needs `Accept: application/json`."""
    return {"object": "list", "data": [entry(model) for model in call.service.models()]}


@dialect.route("GET", "/v1/models/{name:path}", right="use")
@threaded
def model(call: Call) -> dict[str, Any]:
    """Describe one model."""
    return entry(call.service.model(call.http.path_params["name"]))
