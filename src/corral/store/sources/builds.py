"""How a source's files become a stored model: taken as they are, or converted."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial

from corral.core.errors import InvalidModel, ModelNotFound
from corral.core.util.progress import Progress
from corral.gguf.draft_heads import as_head, mismatch, own_head
from corral.gguf.header import Header, parse_header, read_header
from corral.store.local.disk import Disk, Workspace
from corral.store.local.files import link_or_copy
from corral.store.local.manifest import Layer, Role, fingerprint
from corral.store.local.package import Package
from corral.store.model import Preview
from corral.store.sources import gguf_files
from corral.store.sources.file_sets import Delivering, Folder, Source

logger = logging.getLogger(__name__)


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
    source_bytes: int = 0
    """The size of the files that it is converted from, if it is."""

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
            next(iter(of("draft")), None),
            self.source_bytes or sum(t.size_bytes for _, h in headers for t in h.tensors),
        )


def choose_build(
    source: Source,
    disk: Disk,
    progress: Progress,
    tag: str | None,
    file: str | None = None,
    *,
    drafts_with_images: Callable[[], bool] = lambda: True,
) -> Build:
    """A publisher's own GGUF file where one matches, and otherwise a conversion."""
    published = _Published(source, drafts_with_images)
    ggufs = published.weights
    if file:
        if file not in source.files:
            some = f" It has, for example, {ggufs[0]}." if ggufs else ""
            raise ModelNotFound(f"{source.name} has no file {file}.{some}")
        return published.build(file)
    # A user's own file can change at any time, so it is never linked into the store.
    if not isinstance(source, Folder) and (weights := published.pick(tag)):
        return published.build(weights, is_default=tag is None)
    if any(name.endswith(".safetensors") for name in source.files):
        return _converted(source, disk, progress, tag)
    if not ggufs and (heads := gguf_files.heads_among(source.files)):
        raise InvalidModel(
            f"{source.name} holds only draft heads. To use one, name it in the setting `draft` "
            f"of its model, such as hf://{source.name}/{heads[0]}."
        )
    if not ggufs:
        raise InvalidModel(
            f"{source.name} holds neither GGUF nor safetensors weights. "
            "Use a GGUF repository of this model."
        )
    if isinstance(source, Folder):
        raise ModelNotFound(f"Name one file in {source.name}, such as {ggufs[0]}.")
    tags = ", ".join(sorted({gguf_files.tag_of(name) for name in ggufs}))
    raise ModelNotFound(f"{source.name} has no {tag} file. It has: {tags}.")


class _Published:
    """A source's own GGUF files. Names narrow the choice, and headers settle it."""

    def __init__(self, source: Source, drafts_with_images: Callable[[], bool]) -> None:
        self._source, self._drafts_with_images = source, drafts_with_images
        self._header = cache(self._read_header)
        self.weights = gguf_files.weights_among(source.files)

    def pick(self, tag: str | None) -> str | None:
        has_sure_model = not all(map(gguf_files.may_be_head, self.weights))
        while name := gguf_files.pick_weights(self.weights, tag):
            if not (has_sure_model and self._is_head(name)):
                break
            self.weights.remove(name)
        return name

    def build(self, weights: str, *, is_default: bool = False) -> Build:
        source, parts, variant = self._source, self._parts(weights), gguf_files.tag_of(weights)

        def variants() -> dict[str, int]:
            shards = {
                tag: gguf_files.shard_names(name) for tag, name in self._like(weights).items()
            }
            return {
                tag: sum(source.files[name].size_bytes for name in names)
                for tag, names in shards.items()
                if source.files.keys() >= set(names)
            }

        def smaller() -> Iterator[Build]:
            sizes = variants()
            for tag in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if is_default and sizes[tag] < sizes[variant]:
                    yield self.build(self._like(weights)[tag])

        def headers() -> list[tuple[Role, Header]]:
            return [(role, self._header(name)) for role, name in parts]

        recipe = fingerprint([(role, source.files[name].version) for role, name in parts])
        run = partial(self._run, parts)
        return Build(source.location, variant, recipe, run, headers, variants, smaller=smaller)

    def _like(self, weights: str) -> dict[str, str]:
        """The file under each tag that could stand in for `weights`."""
        is_marked = gguf_files.may_be_head(weights)
        alike = [name for name in self.weights if gguf_files.may_be_head(name) == is_marked]
        # Of two files under one tag, the later entry stays: the one that a pull picks.
        return {gguf_files.tag_of(name): name for name in (*reversed(alike), weights)}

    def _parts(self, weights: str) -> list[tuple[Role, str]]:
        source = self._source
        parts = gguf_files.parts_of(weights, source.files, source.name)
        parts = [(role, name) for role, name in parts if role != "draft"]
        head = self._head_for(parts)
        return [*parts, ("draft", head)] if head else parts

    def _head_for(self, parts: list[tuple[Role, str]]) -> str | None:
        """The best draft head that the engine can run beside those files, unless they hold one."""
        weights = [name for role, name in parts if role == "weights"]
        if len(parts) > len(weights) and not self._drafts_with_images():
            return None
        if not (candidates := gguf_files.heads_for(weights[0], self._source.files)):
            return None
        shards = [self._header(name) for name in weights]
        if own_head(shards) or as_head(shards[0]):
            return None
        problems = []
        for name in candidates:
            try:
                head = as_head(self._header(name))
            except InvalidModel as error:
                problems.append(str(error))
                continue
            if not head:
                # It is a whole model, and so are those that are named like it.
                break
            if not (problem := mismatch(head, shards[0], has_projector=len(parts) > len(weights))):
                return name
            problems.append(f"{name} cannot draft for {weights[0]}: {problem}.")
        if problems:
            logger.warning("The draft head is left out. %s", problems[0])
        return None

    def _run(self, parts: list[tuple[Role, str]], work: Workspace) -> list[Layer]:
        source, layers = self._source, {}
        for role, name in parts:
            file = source.files[name]
            layer = Layer(role, f"sha256:{file.sha256}", file.size_bytes) if file.sha256 else None
            if layer and work.keep(layer):
                layers[name] = layer
        missing = [(role, name) for role, name in parts if name not in layers]
        targets = {name: work.folder / str(at) for at, (_, name) in enumerate(missing)}
        if isinstance(source, Delivering):
            source.deliver(targets)
        else:
            for path, target in zip(source.fetch(list(targets)), targets.values(), strict=True):
                link_or_copy(path, target)
        for role, name in missing:
            read_header(targets[name], name=f"{name} in {source.name}")
            layers[name] = work.stage(role, targets[name], source.files[name].sha256)
        return [layers[name] for _, name in parts]

    def _is_head(self, name: str) -> bool:
        return gguf_files.may_be_head(name) and as_head(self._header(name)) is not None

    def _read_header(self, name: str) -> Header:
        source = self._source
        size = source.files[name].size_bytes
        return parse_header(partial(source.read, name), size, f"{name} in {source.name}")


def _converted(source: Source, disk: Disk, progress: Progress, tag: str | None) -> Build:
    from corral.store.convert.conversion import Conversion

    conversion = Conversion(source, tag, disk.root / "converter", progress)

    def run(work: Workspace) -> list[Layer]:
        written = conversion.write(work.folder, work.progress)
        return [work.stage(role, path) for role, path in written.items()]

    def headers() -> list[tuple[Role, Header]]:
        return list(conversion.headers().items())

    variant, recipe = conversion.variant, conversion.recipe
    size = sum(f.size_bytes for name, f in source.files.items() if name.endswith(".safetensors"))
    build = Build(source.location, variant, recipe, run, headers, conversion.variants)
    return replace(build, source_bytes=size)
