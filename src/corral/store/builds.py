"""How a source's files become a stored model: taken as they are, or converted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from corral.core.errors import InvalidModel, ModelNotFound
from corral.core.progress import Progress
from corral.gguf.header import Header, parse_header, read_header
from corral.store import gguf_files
from corral.store.disk import link_or_copy, sha256_of
from corral.store.manifest import Layer, Role, fingerprint
from corral.store.model import Preview
from corral.store.source import Folder, Source, conversion_recipe


@dataclass(frozen=True, slots=True)
class Build:
    """Work that is decided but not begun, so that it can be skipped if its result is stored."""

    variant: str
    recipe: str
    run: Callable[[Path], dict[Layer, Path]]
    """Puts each layer's file in the given folder."""
    headers: Callable[[], dict[Role, Header]]
    """Those of the files that `run` would give, fetching no weights."""
    variants: Callable[[], dict[str, int]]

    def preview(self, name: str) -> Preview:
        headers = self.headers()
        weights, projector = (headers["weights"],), headers.get("projector")
        return Preview(name, weights, projector, variant=self.variant, variants=self.variants())


def choose_build(source: Source, tag: str | None, progress: Progress) -> Build:
    """A publisher's own GGUF file where one matches, and otherwise a conversion."""
    ggufs = gguf_files.weights_among(source.files)
    # A user's own file can change at any time, so it is never linked into the store.
    if not isinstance(source, Folder) and (weights := gguf_files.pick_weights(ggufs, tag)):
        return _as_published(source, weights, progress)
    if any(name.endswith(".safetensors") for name in source.files):
        return _converted(source, tag, progress)
    if not ggufs:
        raise InvalidModel(
            f"{source.name} holds neither GGUF nor safetensors weights. "
            "Use a GGUF repository of this model."
        )
    if isinstance(source, Folder):
        raise ModelNotFound(f"Name one file in {source.name}, such as {ggufs[0]}.")
    tags = ", ".join(sorted({gguf_files.tag_of(name) for name in ggufs}))
    raise ModelNotFound(f"{source.name} has no {tag} file. It has: {tags}.")


def _as_published(source: Source, weights: str, progress: Progress) -> Build:
    if gguf_files.is_shard(weights):
        raise InvalidModel(
            f"{weights} in {source.name} is split into parts, which Corral does not pull. "
            "Download them all and give the first one's path, or choose a smaller quantisation."
        )
    names: dict[Role, str] = {"weights": weights}
    if projector := gguf_files.pick_projector(gguf_files.projectors_among(source.files), weights):
        names["projector"] = projector

    def run(work: Path) -> dict[Layer, Path]:
        staged = {}
        paths = source.fetch(list(names.values()))
        for (role, name), path in zip(names.items(), paths, strict=True):
            read_header(path, name=f"{name} in {source.name}")
            link_or_copy(path, work / role)
            staged[_layer(role, work / role, progress, source.files[name].sha256)] = work / role
        return staged

    def header(name: str) -> Header:
        size = source.files[name].size_bytes
        return parse_header(partial(source.read, name), size, f"{name} in {source.name}")

    def variants() -> dict[str, int]:
        # Of two files under one tag, the later entry stays: the one that a pull picks.
        files = [*reversed(gguf_files.weights_among(source.files)), weights]
        whole = (name for name in files if not gguf_files.is_shard(name))
        return {gguf_files.tag_of(name): source.files[name].size_bytes for name in whole}

    def headers() -> dict[Role, Header]:
        return {role: header(name) for role, name in names.items()}

    recipe = fingerprint({role: source.files[name].version for role, name in names.items()})
    return Build(gguf_files.tag_of(weights), recipe, run, headers, variants)


def _converted(source: Source, tag: str | None, progress: Progress) -> Build:
    from corral.store.convert.conversion import Conversion

    conversion = Conversion(source, tag)

    def run(work: Path) -> dict[Layer, Path]:
        written = conversion.write(work, progress)
        return {_layer(role, path, progress): path for role, path in written.items()}

    recipe = conversion_recipe(source, conversion.variant)
    return Build(conversion.variant, recipe, run, conversion.headers, conversion.variants)


def _layer(role: Role, path: Path, progress: Progress, sha256: str | None = None) -> Layer:
    sha256 = sha256 or sha256_of(path, f"Storing the {role}", progress)
    return Layer(role, f"sha256:{sha256}", path.stat().st_size)
