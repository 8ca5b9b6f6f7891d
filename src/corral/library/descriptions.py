"""A stored model as the command line shows it, in plain data that a server can send as well."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from corral.gguf.header import read_header
from corral.gguf.traits import sampling_defaults
from corral.store.model import LocalModel


def in_brief(model: LocalModel) -> dict[str, Any]:
    """Reads no header."""
    fields = {"name": model.name, "size_bytes": model.size_bytes, "modified": model.modified}
    summary = asdict(model.manifest.summary) if model.manifest else {}
    return fields | summary | {"problem": model.problem}


def in_full(model: LocalModel) -> dict[str, Any]:
    from corral.store.ollama.modelfile import format_modelfile

    package, header = model.package, read_header(model.weights[0])
    more = {
        "template": package.template or header.metadata.get("tokenizer.chat_template"),
        "settings": sampling_defaults(header) | dict(package.settings),
        "replaces_template": bool(package.template),
        "modelfile": format_modelfile(model.name, package),
        "source": model.manifest.source if model.manifest else "",
        "files": list(map(str, model.files)),
    }
    return in_brief(model) | asdict(model.summary()) | asdict(package) | more
