"""Ollama's routes that describe models."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from corral.core.errors import CorralError, InvalidRequest
from corral.core.util.tasks import threaded
from corral.gguf.header import Header, read_header
from corral.gguf.keys import TOKENIZER_JSON
from corral.gguf.traits import sampling_defaults
from corral.server.dialects.ollama.wire import dialect
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call
from corral.server.service import tagged
from corral.store.local.package import Package
from corral.store.model import LocalModel
from corral.store.ollama.modelfile import format_modelfile, parameters

# The release whose API this follows. Clients turn features off below certain ones.
API_VERSION = "0.24.0"
_CAPABILITIES = {
    "generate": "completion",
    "chat": "tools",
    "reason": "thinking",
    "infill": "insert",
    "vision": "vision",
    "embed": "embedding",
    "rerank": "rerank",
}
_CENTURY_SECONDS = 100 * 365 * 86400


class NamedBody(Body):
    """`name` is the older spelling, and Go's client sends the one that it does not use as empty."""

    model: str = ""
    name: str = ""

    @property
    def reference(self) -> str:
        if not (self.model or self.name):
            raise InvalidRequest("model is required.", "model")
        return self.model or self.name


class ShowBody(NamedBody):
    IGNORED = frozenset({"options", "system", "template"})

    verbose: bool = False


@dialect.route("GET", "/api/version", right="use")
async def version(call: Call) -> dict[str, str]:
    """The release of Ollama whose API this is."""
    return {"version": API_VERSION}


@dialect.route("GET", "/api/tags", right="use")
@threaded
def tags(call: Call) -> dict[str, Any]:
    """List the models, newest first."""
    models = sorted(call.service.models(), key=lambda model: -model.modified)
    return {"models": [_listed(model) | _described(model) for model in models]}


@dialect.route("GET", "/api/ps", right="use", local=True)
async def ps(call: Call) -> dict[str, Any]:
    """List the loaded models."""
    models = []
    for loaded in call.service.runtime.status().models:
        status, stays = loaded.worker, loaded.spec.settings.keep_alive
        latest = time.time() + _CENTURY_SECONDS
        expiry = min(status.expires_at or time.time() + stays, latest)
        models.append(
            await threaded(_listed)(loaded.spec.model)
            | {
                "size": status.ram_bytes + status.vram_bytes,
                "size_vram": status.vram_bytes,
                "expires_at": datetime.fromtimestamp(expiry, UTC),
                "context_length": status.context,
            }
        )
    return {"models": models}


@dialect.route("POST", "/api/show", right="use")
@threaded
def show(call: Call, body: ShowBody) -> dict[str, Any]:
    """Describe a model."""
    return _shown(call.service.model(body.reference), body.verbose)


def _shown(model: LocalModel, verbose: bool) -> dict[str, Any]:
    headers = [read_header(path, name=model.name) for path in model.weights]
    package, summary = model.package, model.summary()
    template = package.template or str(headers[0].metadata.get("tokenizer.chat_template", ""))
    # Continue offers fill-in-the-middle only where it finds this word.
    template += "{# .Suffix #}" if "infill" in summary.abilities else ""
    info = _info(headers[0], verbose) | {"general.parameter_count": summary.parameters}
    in_force = package.over(Package(settings=sampling_defaults(headers[0])))
    settings = (f"{key:30} {json.dumps(v, ensure_ascii=False)}" for key, v in parameters(in_force))
    fields = {
        "modelfile": format_modelfile(tagged(model.name), package),
        "parameters": "\n".join(settings),
        "template": template,
        "system": package.system,
        "license": "\n".join(package.licenses),
        "messages": [{"role": role, "content": text} for role, text in package.messages],
        "details": _listed(model)["details"],
        "model_info": info,
        "projector_info": model.projector and _info(read_header(model.projector), verbose),
        "tensors": [
            {"name": tensor.name, "type": tensor.type, "shape": tensor.shape}
            for header in headers
            for tensor in header.tensors
        ],
    }
    return {name: value for name, value in fields.items() if value} | _described(model)


def _info(header: Header, verbose: bool) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, str) or not isinstance(value, Sequence):
            return value
        return list(value) if verbose or len(value) <= 5 else None

    return {key: plain(value) for key, value in header.metadata.items() if key != TOKENIZER_JSON}


def _listed(model: LocalModel) -> dict[str, Any]:
    name, summary = tagged(model.name), model.summary()
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": summary.architecture,
        "families": [summary.architecture],
        "parameter_size": summary.parameter_size,
        "quantization_level": summary.quantisation,
        "context_length": summary.trained_context,
        "embedding_length": summary.embedding_length or _width_of(model.weights[0]),
    }
    fields = {"name": name, "model": name, "size": model.size_bytes, "digest": model.digest}
    return fields | {"details": details}


@functools.lru_cache(1024)
def _width_of(weights: Path) -> int:
    with contextlib.suppress(CorralError):
        return int(read_header(weights).get("embedding_length", 0))
    return 0


def _described(model: LocalModel) -> dict[str, Any]:
    return {
        "modified_at": datetime.fromtimestamp(model.modified, UTC),
        "capabilities": [_CAPABILITIES[ability] for ability in model.summary().abilities],
    }
