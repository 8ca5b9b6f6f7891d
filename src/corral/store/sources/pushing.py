"""Sends a model to a registry, as Docker Model Runner's artifact."""

from __future__ import annotations

import json
from pathlib import Path

from corral.core.util.progress import Progress
from corral.core.util.units import format_bytes
from corral.store.local.files import sha256_of
from corral.store.model import LocalModel
from corral.store.oci.manifests import MANIFEST, Descriptor, Manifest
from corral.store.oci.names import Digest
from corral.store.oci.repository import Repository
from corral.store.ollama.options import as_options
from corral.store.sources.artifacts import (
    ADAPTER_FOLDER,
    DOCKER,
    FILE_PATH,
    HEAD_FILE,
    PACKAGE_FILE,
)


def push(model: LocalModel, repository: Repository, progress: Progress) -> Digest:
    layers = []
    for kind, name, content in _contents(model):
        if isinstance(content, bytes):
            digest, size = Digest.of(content), len(content)
        else:
            digest, size = _digest(model, content, progress), content.stat().st_size
        layer = Descriptor(
            mediaType=DOCKER + kind, digest=digest, size=size, annotations={FILE_PATH: name}
        )
        repository.upload(layer, content, progress)
        layers.append(layer)
    settings = _config(model, layers)
    config = Descriptor(
        mediaType=f"{DOCKER}model.config.v0.1+json", digest=Digest.of(settings), size=len(settings)
    )
    repository.upload(config, settings)
    manifest = Manifest(schemaVersion=2, mediaType=MANIFEST, config=config, layers=tuple(layers))
    return repository.publish(manifest).digest


def _contents(model: LocalModel) -> list[tuple[str, str, Path | bytes]]:
    """Each layer's kind, name and content."""
    package, count = model.package, len(model.weights)
    contents: list[tuple[str, str, Path | bytes]] = [
        ("gguf.v3", f"model-{at:05}-of-{count:05}.gguf" if count > 1 else "model.gguf", path)
        for at, path in enumerate(model.weights, 1)
    ]
    if model.projector:
        contents.append(("mmproj", "mmproj.gguf", model.projector))
    for at, path in enumerate(model.adapters, 1):
        contents.append(("model.file", f"{ADAPTER_FOLDER}{at}.gguf", path))
    if model.draft_head:
        contents.append(("model.file", HEAD_FILE, model.draft_head))
    if package.template:
        contents.append(("chat.template.jinja", "template.jinja", package.template.encode()))
    for at, licence in enumerate(package.licenses):
        contents.append(("license", f"LICENSE-{at + 1}" if at else "LICENSE", licence.encode()))
    if package.system or package.messages or package.settings:
        own = {"system": package.system, "messages": package.messages}
        document = {"version": 1, **own, "options": as_options(package)}
        contents.append(("model.file", PACKAGE_FILE, json.dumps(document).encode()))
    return contents


def _digest(model: LocalModel, path: Path, progress: Progress) -> Digest:
    for layer in model.manifest.layers if model.manifest else ():
        if layer.digest and path.resolve().name == layer.digest.replace(":", "-"):
            return Digest(layer.digest)
    return Digest(f"sha256:{sha256_of(path, f'Hashing {path.name}', progress)}")


def _config(model: LocalModel, layers: list[Descriptor]) -> bytes:
    """It holds no date, so that pushing a model again gives the same digest."""
    summary, context = model.summary(), model.package.context
    config = {
        "format": "gguf",
        "quantization": summary.quantisation,
        "parameters": summary.parameter_size,
        "architecture": summary.architecture,
        "size": format_bytes(model.size_bytes),
        **({"context_size": context} if context else {}),
    }
    rootfs = {"type": "rootfs", "diff_ids": [layer.digest for layer in layers]}
    return json.dumps({"config": config, "descriptor": {}, "rootfs": rootfs}).encode()
