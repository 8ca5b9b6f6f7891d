"""Models that are made here: copied, created from others, or adopted from other programs."""

from __future__ import annotations

import contextlib
import hashlib
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from corral.core.errors import CorralError, InvalidModel, InvalidRequest, ModelNotFound
from corral.core.util.progress import Progress, silent
from corral.gguf.header import Header
from corral.store.local import upgrades
from corral.store.local.disk import Workspace
from corral.store.local.files import require_space, sync
from corral.store.local.imports import Found, layers_in_place
from corral.store.local.manifest import Layer, Manifest, Role
from corral.store.local.package import Package
from corral.store.model import LocalModel
from corral.store.oci.names import Digest
from corral.store.ollama.layouts.rewriting import (
    Rewrite,
    discard,
    may_need_rewriting,
    read_any_layout,
)
from corral.store.ollama.templates.choice import NoTemplate, Prompting, choose
from corral.store.references import Name, parse_name
from corral.store.sources.builds import choose_build
from corral.store.sources.file_sets import SourceFile, read_part
from corral.store.store import Store


def create(
    store: Store,
    name: str,
    base: LocalModel,
    package: Package | None = None,
    extras: Sequence[Path] = (),
    progress: Progress = silent,
    prompting: Prompting | None = None,
) -> LocalModel:
    """`base` under another name, with `package` over its own. Its files are shared, not copied.

    `extras` are adapters and a projector. They are small and may change, so they are copied.
    """
    # A new manifest would vouch for whatever the files hold now.
    store.require_intact(base)
    with _writing(store, name, progress) as (target, work):
        layers = list(base.manifest.layers if base.manifest else layers_in_place(base))
        if not all(map(work.keep, layers)):
            raise ModelNotFound(f"{base.name} has just been removed.")
        for at, path in enumerate(extras):
            role = _role_of(
                path, str(path), read_any_layout(base.weights[0], base.name).architecture
            )
            if role == "weights":
                raise InvalidModel(f"{path} is neither a LoRA adapter nor a projector.")
            layers = [layer for layer in layers if not layer.role == role == "projector"]
            require_space(work.folder, path.stat().st_size)
            layers.append(work.stage(role, shutil.copyfile(path, work.folder / str(at))))
        own = _with_template(
            Manifest(target.name, tuple(layers), package or Package()), work, prompting
        )
        return _commit(store, work, replace(own, package=own.package.over(base.package)))


def create_from_blobs(
    store: Store,
    name: str,
    files: Mapping[str, Digest],
    package: Package,
    extras: Sequence[Digest] = (),
    variant: str | None = None,
    progress: Progress = silent,
    prompting: Prompting | None = None,
) -> LocalModel:
    """From uploaded GGUF files, or from uploaded safetensors, which are converted to `variant`."""
    with _writing(store, name, progress) as (target, work):
        source = _Blobs(name, {file: held_blob(work, digest) for file, digest in files.items()})
        if any(file.endswith(".safetensors") for file in files):
            build = choose_build(source, store.disk, progress, variant)
            layers, loose = build.run(work), list(extras)
        elif variant:
            raise InvalidRequest("Only safetensors weights can be quantised.", "quantize")
        else:
            layers, loose = [], [*(files[file] for file in sorted(files)), *extras]
        for digest in loose:
            path = held_blob(work, digest)
            layers.append(Layer(_role_of(path, digest), str(digest), path.stat().st_size))
        if not any(layer.role == "weights" for layer in layers):
            raise InvalidModel("None of the files holds a model's weights.")
        manifest = Manifest(target.name, tuple(layers), package)
        manifest = _with_template(manifest, work, prompting)
        store.disk.stop_awaiting(files.values())
        return _commit(store, work, manifest)


def has_upload(store: Store, digest: Digest) -> bool:
    """A client that is told so does not send the blob, so it is kept like one that was sent."""
    if is_here := store.disk.blob_path(digest).exists():
        with store.explaining():
            store.disk.await_model(digest)
    return is_here


def held_blob(work: Workspace, digest: Digest) -> Path:
    if not work.hold.add(path := work.disk.blob_path(digest)):
        raise InvalidRequest(f"The blob {digest} has not been uploaded.", "files")
    return path


@contextlib.contextmanager
def receiving(store: Store, digest: Digest) -> Iterator[Callable[[bytes], None]]:
    """Gives a function to write a blob with. The blob appears only if it has that digest."""
    found = hashlib.sha256()
    with store.explaining(), store.disk.workspace(secrets.token_hex(), silent) as work:
        with (draft := work.folder / "blob").open("wb") as file:

            def write(block: bytes) -> None:
                found.update(block)
                file.write(block)

            yield write
        if found.hexdigest() != digest.hex:
            raise InvalidRequest(
                f"The upload's digest is sha256:{found.hexdigest()}, not {digest}."
            )
        sync(draft)
        store.disk.await_model(digest)
        if not store.disk.blob_path(digest).exists():
            draft.replace(store.disk.blob_path(digest))


def adopt(store: Store, found: Found, progress: Progress = silent) -> LocalModel | None:
    """None if a model of that name is here already, and adopting it again would change nothing."""
    with _writing(store, found.name, progress) as (target, work):
        stored = store.find(found.name, paths=False)
        if stored and stored.manifest and not _would_gain(stored.manifest, found, work):
            return None
        return _commit(store, work, replace(found.read(), name=target.name), links=True)


def renew(store: Store, model: LocalModel, progress: Progress = silent) -> LocalModel:
    """The model, rewritten if an earlier Corral made less of its files. Uses no network."""
    return upgrades.upgraded(store, _in_llamas_layout(store, model, progress), progress)


def _in_llamas_layout(store: Store, model: LocalModel, progress: Progress) -> LocalModel:
    manifest = model.manifest
    if not manifest or manifest.source.startswith("hf://") or Path(model.name).is_absolute():
        return model
    if not may_need_rewriting(manifest.summary.architecture):
        return model
    try:
        files = [(layer.role, store.disk.path_of(layer)) for layer in manifest.layers]
        headers = [(role, read_any_layout(path, model.name)) for role, path in files]
    except ModelNotFound:
        # Another process has just rewritten it, or removed it.
        return store.get(model.name, paths=False)
    if not Rewrite(model.name, headers).is_needed:
        return model
    store.require_intact(model)
    with _writing(store, model.name, progress) as (_, work):
        # Another process may have got there first.
        if (now := store.get(model.name, paths=False)).manifest != manifest:
            return now
        if not all(map(work.keep, manifest.layers)):
            raise ModelNotFound(f"{model.name} has just been removed.")
        return _commit(store, work, manifest)


def _would_gain(stored: Manifest, found: Found, work: Workspace) -> bool:
    """Whether an earlier Corral adopted these very files, and made less of them."""
    if stored.source != found.name:
        return False
    try:
        fresh = found.read()
    except CorralError:
        return False
    rewrite = Rewrite(found.name, _headers(fresh, work))
    now = (rewrite.recipe(fresh.recipe), fresh.package.template)
    return (
        stored.recipe in (fresh.recipe, now[0]) and (stored.recipe, stored.package.template) != now
    )


def _commit(
    store: Store, work: Workspace, manifest: Manifest, *, links: bool = False
) -> LocalModel:
    """Files in Ollama's layout are rewritten first. With `links`, others' blobs are hard-linked."""
    rewrite, layers = Rewrite(manifest.name, _headers(manifest, work)), manifest.layers
    recipe = manifest.recipe and rewrite.recipe(manifest.recipe)
    if rewrite.is_needed:
        shared = store.layers_made_by(recipe, work) if recipe else ()
        layers = shared or tuple(rewrite.apply(work, layers))
    if links:
        layers = tuple(_linked(layer, work) for layer in layers)
    package = manifest.package.noting(rewrite.notes)
    made = store.disk.commit(work, replace(manifest, layers=layers, package=package, recipe=recipe))
    if rewrite.is_needed:
        discard(store.disk, set(manifest.layers) - set(layers))
    return made


def _headers(manifest: Manifest, work: Workspace) -> list[tuple[Role, Header]]:
    def header(layer: Layer) -> Header:
        path = work.staged.get(layer) or work.disk.path_of(layer)
        return read_any_layout(path, layer.path or f"The {layer.role} file of {manifest.name}")

    return [(layer.role, header(layer)) for layer in manifest.layers]


def _with_template(manifest: Manifest, work: Workspace, prompting: Prompting | None) -> Manifest:
    if not prompting or manifest.package.template:
        return manifest
    weights = next(header for role, header in _headers(manifest, work) if role == "weights")
    try:
        chosen = choose(prompting, weights, is_published=False)
    except NoTemplate as error:
        raise InvalidRequest(
            f"{manifest.name} {error}. Give it a TEMPLATE in Jinja.", "template"
        ) from None
    return replace(manifest, package=chosen.over(manifest.package))


def _linked(layer: Layer, work: Workspace) -> Layer:
    """A file that is named by its digest never changes, so a hard link can outlive its owner."""
    if not layer.digest or not layer.path:
        return layer
    if Path(layer.path).stat().st_size != layer.size_bytes:
        raise InvalidModel(f"{layer.path} is damaged: it should have {layer.size_bytes:,} bytes.")
    if work.keep(own := replace(layer, path=None)):
        return own
    try:
        (link := work.folder / secrets.token_hex(8)).hardlink_to(Path(layer.path).resolve())
    except OSError:
        return layer
    return work.stage(layer.role, link, Digest(layer.digest).hex)


def check_name(name: str) -> Name:
    try:
        return parse_name(name)
    except ModelNotFound:
        raise InvalidRequest(
            f"{name[:200]!r} cannot be a model's name. Use letters, digits, _, - and ., "
            "as in my-model, my-model:v2 or registry.example.com/team/model.",
            "model",
        ) from None


@contextlib.contextmanager
def _writing(store: Store, name: str, progress: Progress) -> Iterator[tuple[Name, Workspace]]:
    target = check_name(name)
    with store.explaining(), store.disk.workspace(target.key, progress) as work:
        yield target, work


def _role_of(path: Path, name: str, architecture: str | None = None) -> Role:
    header = read_any_layout(path, name)
    if header.metadata.get("general.type") != "adapter":
        return "projector" if header.architecture == "clip" else "weights"
    if architecture not in (None, header.architecture):
        raise InvalidModel(f"{name} is an adapter for {header.architecture}, not {architecture}.")
    return "adapter"


class _Blobs:
    """Uploaded files, as the converter's source."""

    location = ""

    def __init__(self, name: str, paths: Mapping[str, Path]) -> None:
        self.name, self._paths = name, paths
        self.files: Mapping[str, SourceFile] = {
            file: SourceFile(path.stat().st_size, path.name) for file, path in paths.items()
        }

    def fetch(self, names: Sequence[str]) -> list[Path]:
        return [self._paths[name] for name in names]

    def read(self, name: str, offset: int, length: int) -> bytes:
        return read_part(self._paths[name], offset, length)
