"""How a source's files become a stored model: taken as they are, or converted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

from corral.core.errors import InvalidModel, ModelNotFound
from corral.gguf.header import Header, parse_header, read_header
from corral.store import gguf_files
from corral.store.disk import Workspace
from corral.store.files import link_or_copy
from corral.store.manifest import Layer, Role, fingerprint
from corral.store.model import Preview
from corral.store.package import Package
from corral.store.source import Folder, Source, conversion_recipe


@dataclass(frozen=True, slots=True)
class Build:
    """Work that is decided but not begun, so that it can be skipped if its result is stored."""

    source: str
    variant: str
    recipe: str
    run: Callable[[Workspace], list[Layer]]
    headers: Callable[[], list[tuple[Role, Header]]]
    """Those of the files that `run` would give, fetching no weights."""
    variants: Callable[[], dict[str, int]] = dict
    package: Package = field(default_factory=Package)
    smaller: Callable[[], Iterator[Build]] = lambda: iter(())
    """What would do in its place, best first, since no quantisation was asked for."""
    fault: Callable[[Preview], str | None] = lambda _: None
    """Why the model would be of little use, and what to pull instead."""

    def preview(self, name: str) -> Preview:
        headers = self.headers()

        def of(wanted: Role) -> tuple[Header, ...]:
            return tuple(header for role, header in headers if role == wanted)

        projector = next(iter(of("projector")), None)
        return Preview(
            name,
            of("weights"),
            projector,
            of("adapter"),
            self.package,
            self.variant,
            self.variants(),
        )


def choose_build(source: Source, tag: str | None, file: str | None = None) -> Build:
    """A publisher's own GGUF file where one matches, and otherwise a conversion."""
    ggufs = gguf_files.weights_among(source.files)
    if file:
        if file not in source.files:
            some = f" It has, for example, {ggufs[0]}." if ggufs else ""
            raise ModelNotFound(f"{source.name} has no file {file}.{some}")
        return _as_published(source, file)
    # A user's own file can change at any time, so it is never linked into the store.
    if not isinstance(source, Folder) and (weights := gguf_files.pick_weights(ggufs, tag)):
        return _as_published(source, weights, is_default=tag is None)
    if any(name.endswith(".safetensors") for name in source.files):
        return _converted(source, tag)
    if not ggufs:
        raise InvalidModel(
            f"{source.name} holds neither GGUF nor safetensors weights. "
            "Use a GGUF repository of this model."
        )
    if isinstance(source, Folder):
        raise ModelNotFound(f"Name one file in {source.name}, such as {ggufs[0]}.")
    tags = ", ".join(sorted({gguf_files.tag_of(name) for name in ggufs}))
    raise ModelNotFound(f"{source.name} has no {tag} file. It has: {tags}.")


def _as_published(source: Source, weights: str, *, is_default: bool = False) -> Build:
    names = gguf_files.parts_of(weights, source.files, source.name)
    variant = gguf_files.tag_of(weights)

    def run(work: Workspace) -> list[Layer]:
        stated = [source.files[name] for _, name in names]
        known = [
            Layer(role, f"sha256:{file.sha256}", file.size_bytes) if file.sha256 else None
            for (role, _), file in zip(names, stated, strict=True)
        ]
        layers = {at: layer for at, layer in enumerate(known) if layer and work.keep(layer)}
        missing = [at for at in range(len(names)) if at not in layers]
        for at, path in zip(missing, source.fetch([names[at][1] for at in missing]), strict=True):
            role, name = names[at]
            read_header(path, name=f"{name} in {source.name}")
            link_or_copy(path, work.folder / str(at))
            layers[at] = work.stage(role, work.folder / str(at), stated[at].sha256)
        return [layers[at] for at in range(len(names))]

    def header(name: str) -> Header:
        size = source.files[name].size_bytes
        return parse_header(partial(source.read, name), size, f"{name} in {source.name}")

    def by_tag() -> dict[str, str]:
        # Of two files under one tag, the later entry stays: the one that a pull picks.
        files = [*reversed(gguf_files.weights_among(source.files)), weights]
        return {gguf_files.tag_of(name): name for name in files}

    def variants() -> dict[str, int]:
        shards = {tag: gguf_files.shard_names(name) for tag, name in by_tag().items()}
        return {
            tag: sum(source.files[name].size_bytes for name in parts)
            for tag, parts in shards.items()
            if source.files.keys() >= set(parts)
        }

    def smaller() -> Iterator[Build]:
        sizes = variants()
        for tag in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if is_default and sizes[tag] < sizes[variant]:
                yield _as_published(source, by_tag()[tag])

    recipe = fingerprint([(role, source.files[name].version) for role, name in names])
    headers = cache(lambda: [(role, header(name)) for role, name in names])
    return Build(source.location, variant, recipe, run, headers, variants, smaller=smaller)


def _converted(source: Source, tag: str | None) -> Build:
    from corral.store.convert.conversion import Conversion

    conversion = Conversion(source, tag)

    def run(work: Workspace) -> list[Layer]:
        written = conversion.write(work.folder, work.progress)
        return [work.stage(role, path) for role, path in written.items()]

    def headers() -> list[tuple[Role, Header]]:
        return list(conversion.headers().items())

    recipe = conversion_recipe(source, conversion.variant)
    return Build(source.location, conversion.variant, recipe, run, headers, conversion.variants)
