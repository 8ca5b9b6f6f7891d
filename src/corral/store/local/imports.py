"""Finds the models that other programs hold. Nothing here writes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from corral.core.errors import InvalidModel, ModelNotFound
from corral.store.local.manifest import Layer, Manifest, Role, fingerprint
from corral.store.model import LocalModel
from corral.store.oci import manifests as oci
from corral.store.oci.repository import MAX_DOCUMENT_BYTES
from corral.store.ollama.adapting import adapt
from corral.store.ollama.layouts.rewriting import read_any_layout
from corral.store.sources import gguf_files
from corral.store.sources.artifacts import Artifact
from corral.store.sources.file_sets import Snapshot, read_part


@dataclass(frozen=True, slots=True)
class Found:
    name: str
    read: Callable[[], Manifest]
    """Its layers have paths. It raises if the model cannot be used."""


def usual_places() -> list[Path]:
    from huggingface_hub import constants

    studio = [Path.home() / ".lmstudio/models", Path.home() / ".cache/lm-studio/models"]
    return [*ollamas_places(), *_readable(*studio, Path(constants.HF_HUB_CACHE))]


def ollamas_places() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return _readable(Path(chosen))
    return _readable(Path.home() / ".ollama", Path("/usr/share/ollama/.ollama"))


def _readable(*places: Path) -> list[Path]:
    return [place for place in places if os.access(place, os.R_OK | os.X_OK)]


def find_models(place: Path) -> Iterator[Found]:
    if not place.exists():
        raise ModelNotFound(f"There is no file or folder {place}.")
    if place.is_file():
        name = _as_name(re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", place.name, flags=re.IGNORECASE))
        yield Found(name, partial(_in_place, place))
        return
    for root in (place, place / "models"):
        if (root / "manifests").is_dir() and (root / "blobs").is_dir():
            yield from _in_ollama(root)
            return
    repositories = [*place.glob("models--*"), *place.glob("hub/models--*")]
    for repository in sorted(repositories):
        yield from _in_cache(repository)
    if not repositories:
        yield from _in_folders(place)


def layers_in_place(model: LocalModel) -> tuple[Layer, ...]:
    roles: list[tuple[Role, Path | None]] = [("weights", path) for path in model.weights]
    roles += [("projector", model.projector), ("draft", model.draft_head)]
    return tuple(
        Layer(role, None, path.stat().st_size, os.path.normpath(path))
        for role, path in roles
        if path
    )


def _in_place(path: Path, variant: str = "") -> Manifest:
    return Manifest("", layers_in_place(gguf_files.model_in_place(path)), variant=variant)


def _in_ollama(root: Path) -> Iterator[Found]:
    for path in sorted(root.glob("manifests/*/*/*/[!.]*")):
        host, namespace, model, tag = path.parts[-4:]
        name = f"{host}/{namespace}/{model}:{tag}"
        yield Found(name, partial(_read_ollamas, root, path, name))


def _read_ollamas(root: Path, path: Path, source: str) -> Manifest:
    def blob(layer: oci.Descriptor) -> Path:
        return root / "blobs" / f"sha256-{layer.digest.hex}"

    name = ":".join(path.parts[-2:])
    manifest = oci.Manifest.parse(read_part(path, 0, MAX_DOCUMENT_BYTES), name)
    artifact = Artifact(name, manifest, lambda layer: read_part(blob(layer), 0, MAX_DOCUMENT_BYTES))
    files = artifact.files()
    layers = tuple(Layer(role, str(x.digest), x.size, str(blob(x))) for role, x in files)
    headers = [(role, read_any_layout(blob(layer), name)) for role, layer in files]
    package, fault = adapt(name, headers, artifact.package(), artifact.prompting())
    if fault:
        raise InvalidModel(fault)
    recipe = fingerprint([(layer.role, layer.digest) for layer in layers])
    return Manifest("", layers, package, source=source, recipe=recipe)


def _in_cache(repository: Path) -> Iterator[Found]:
    newest = max(
        repository.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, default=None
    )
    has_main = (repository / "refs" / "main").is_file()
    snapshot = Snapshot(repository, "main" if has_main or not newest else newest.name)

    def read(weights: str, variant: str) -> Manifest:
        layers = []
        for role, name in gguf_files.parts_of(weights, snapshot.files, snapshot.name):
            file = snapshot.files[name]
            digest = file.sha256 and f"sha256:{file.sha256}"
            layers.append(Layer(role, digest, file.size_bytes, str(snapshot.folder / name)))
        source = f"hf://{snapshot.name}@{snapshot.commit}"
        return Manifest("", tuple(layers), variant=variant, source=source)

    for name, weights, variant in _named(snapshot.name, list(snapshot.files)):
        yield Found(name, partial(read, weights, variant))


def _in_folders(root: Path) -> Iterator[Found]:
    """LM Studio keeps `publisher/repository/file.gguf`. Any other file goes by its own name."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for path in sorted(root.rglob("*.[gG][gG][uU][fF]")):
        parts = path.relative_to(root).parts
        if not any(part.startswith(".") for part in parts):
            start = parts[:2] if len(parts) > 2 else ()
            groups.setdefault(start, []).append("/".join(parts[len(start) :]))
    for name in gguf_files.weights_among(groups.pop((), [])):
        if name == gguf_files.shard_names(name)[0]:
            yield from find_models(root / name)
    for start, files in groups.items():
        for name, weights, variant in _named("/".join(map(_as_name, start)), files):
            yield Found(name, partial(_in_place, root.joinpath(*start, weights), variant))


def _named(repository: str, files: list[str]) -> Iterator[tuple[str, str, str]]:
    """Each model's name, file and tag. The one that a pull would choose needs no tag."""
    ggufs = gguf_files.weights_among(files)
    default = gguf_files.pick_weights(ggufs, None)
    for tag, file in {gguf_files.tag_of(file): file for file in reversed(ggufs)}.items():
        yield f"hf.co/{repository}" + ("" if file == default else f":{_as_name(tag)}"), file, tag


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.]+|\.\.+", "-", text, flags=re.ASCII)[:80].strip("-.") or "model"
