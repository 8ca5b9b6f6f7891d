"""Models in a registry: Docker Model Runner's artifact, CNCF's ModelPack, and Ollama's."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from corral.core.errors import CorralError, DownloadFailed, InvalidModel
from corral.core.util import text
from corral.core.util.progress import Progress, Update
from corral.core.util.records import from_plain
from corral.gguf.header import Header, parse_header
from corral.store.downloads.transfer import bytes_to_come
from corral.store.local.disk import Disk, Workspace
from corral.store.local.files import Hold, require_space, sha256_of
from corral.store.local.manifest import Layer, Role, fingerprint
from corral.store.local.package import Package
from corral.store.oci.manifests import Descriptor, Manifest
from corral.store.oci.repository import Repository
from corral.store.oci.session import UnfitClient
from corral.store.ollama.adapting import adapt
from corral.store.ollama.layouts.rewriting import Rewrite, discard, read_any_layout
from corral.store.ollama.layouts.tensors import OLLAMAS_TYPES
from corral.store.ollama.modelfile import check_role
from corral.store.ollama.options import read_published_options
from corral.store.ollama.refusals import advice
from corral.store.ollama.templates.choice import Prompting
from corral.store.sources import gguf_files
from corral.store.sources.builds import Build

DOCKER = "application/vnd.docker.ai."
FILE_PATH = "org.cncf.model.filepath"
# What Docker's artifact has no place for goes as plain files.
PACKAGE_FILE = "corral.json"
HEAD_FILE = "draft-head.gguf"
ADAPTER_FOLDER = "adapters/"
_OLLAMA = "application/vnd.ollama.image."
_MODELPACK = "application/vnd.cncf.model."

_KINDS = {
    f"{DOCKER}gguf.v3": "weights",
    f"{DOCKER}mmproj": "projector",
    f"{DOCKER}chat.template.jinja": "template",
    f"{DOCKER}license": "license",
    f"{_OLLAMA}model": "weights",
    f"{_OLLAMA}template": "go template",
    f"{_OLLAMA}prompt": "go template",
    **{
        f"{_OLLAMA}{kind}": kind
        for kind in ("projector", "adapter", "system", "params", "messages", "license", "draft")
    },
}
_NOTES = {
    "draft": "Its draft model is not used. To draft with one, see the setting `draft`.",
}


class Artifact:
    """What a manifest holds. `read` gives the verified content of a small blob."""

    def __init__(self, name: str, manifest: Manifest, read: Callable[[Descriptor], bytes]) -> None:
        self._name, self._manifest, self._read = name, manifest, read
        self.is_ollamas = any(layer.media_type.startswith(_OLLAMA) for layer in manifest.layers)
        with self._refusing("config"):
            self._config = self._json(manifest.config) if manifest.config else {}
            settings = self._config.get("config") or {}
            self._context = min(max(int(settings.get("context_size") or 0), 0), 2**31)
            self._is_gguf = str(settings.get("format", "")).lower() == "gguf"
        self._is_hosted = bool(self._config.get("remote_host"))

    def files(
        self, drafts_with_images: Callable[[], bool] = lambda: True
    ) -> list[tuple[Role, Descriptor]]:
        weights = self._of("weights")
        if not weights and (self.is_ollamas or self._is_hosted):
            where = "runs only on Ollama's servers" if self._is_hosted else "holds no GGUF weights"
            family = str(self._config.get("model_family"))
            raise InvalidModel(f"{self._name} {where}. {advice(self._name, family)}")
        if not weights:
            kinds = ", ".join(sorted({layer.media_type[:80] for layer in self._manifest.layers}))
            raise InvalidModel(
                f"{self._name} holds no GGUF weights, only: {kinds or 'nothing'}. "
                "Choose a tag or a repository in GGUF."
            )
        if all(len(gguf_files.shard_names(_path(layer))) > 1 for layer in weights):
            weights.sort(key=_path)
        others: tuple[Role, ...] = ("projector", "adapter")
        files: list[tuple[Role, Descriptor]] = [("weights", layer) for layer in weights]
        files += [(role, layer) for role in others for layer in self._of(role)]
        heads = self._of("head")
        if heads and (not self._of("projector") or drafts_with_images()):
            files += [("draft", layer) for layer in heads]
        return files

    def package(self) -> Package:
        package = Package(context=self._context)
        notes = [note for kind, note in _NOTES.items() if self._of(kind)]
        for layer in self._manifest.layers:
            with self._refusing(kind := self._kind(layer)):
                if part := self._part(kind, layer):
                    package = part.over(package)
                    notes += part.notes
        return replace(package, notes=tuple(notes))

    def prompting(self) -> Prompting:
        with self._refusing("template"):
            templates = [self._read(layer).decode() for layer in self._of("go template")]
        names = (str(self._config.get(key) or "") for key in ("renderer", "parser"))
        return Prompting("".join(templates[-1:]), *names)

    def _part(self, kind: str, layer: Descriptor) -> Package | None:
        match kind:
            case "template":
                return Package(template=text.decode(self._read(layer)))
            case "system":
                return Package(system=text.decode(self._read(layer)))
            case "license":
                return Package(licenses=(self._read(layer).decode(errors="replace"),))
            case "params":
                return read_published_options(self._json(layer))
            case "messages":
                return _messages([(m["role"], m["content"]) for m in self._json(layer)])
            case "package":
                own = self._json(layer)
                part = _messages(own["messages"]).over(
                    from_plain({"system": own["system"]}, Package)
                )
                return part.over(read_published_options(own["options"]))
        return None

    def _of(self, kind: str) -> list[Descriptor]:
        return [layer for layer in self._manifest.layers if self._kind(layer) == kind]

    def _kind(self, layer: Descriptor) -> str:
        """A file's path only ever tells its kind. No file is stored under it."""
        kind, path = layer.media_type, _path(layer)
        if path.startswith("/") or ".." in PurePosixPath(path.replace("\\", "/")).parts:
            raise InvalidModel(f"{self._name} names a file outside itself: {path[:200]!r}.")
        name = PurePosixPath(path).name.lower()
        if kind in (f"{_MODELPACK}weight.v1.raw", f"{_MODELPACK}weight.v1.gguf"):
            is_gguf = (
                name.endswith(".gguf") or kind.endswith(".gguf") or (self._is_gguf and not name)
            )
            return "" if not is_gguf else "projector" if "mmproj" in name else "weights"
        if kind == f"{DOCKER}model.file" and path.startswith(ADAPTER_FOLDER):
            return "adapter"
        if kind == f"{DOCKER}model.file" and path == HEAD_FILE:
            return "head"
        if kind == f"{DOCKER}model.file" or (kind.startswith(_MODELPACK) and kind.endswith(".raw")):
            if name.startswith(("license", "licence")):
                return "license"
            return "template" if name.endswith(".jinja") else "package" * (path == PACKAGE_FILE)
        return _KINDS.get(kind, "")

    def _json(self, layer: Descriptor) -> Any:
        return json.loads(self._read(layer))

    @contextmanager
    def _refusing(self, part: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise InvalidModel(f"The {part} of {self._name} is damaged.") from None


def registry_build(
    repository: Repository,
    name: str,
    disk: Disk,
    progress: Progress,
    drafts_with_images: Callable[[], bool],
) -> Build:
    def header(role: Role, blob: Descriptor) -> Header:
        label, path = f"The {role} file of {name}", disk.blob_path(blob.digest)
        with suppress(CorralError):
            return read_any_layout(path, label)
        return parse_header(repository.remote(blob).read, blob.size, label, OLLAMAS_TYPES)

    def run(work: Workspace) -> list[Layer]:
        layers = [Layer(role, str(blob.digest), blob.size) for role, blob in files]
        sizes = {disk.path_of(layer): layer.size_bytes for layer in layers}
        to_come = sum(bytes_to_come(path, size) for path, size in sizes.items())
        require_space(work.folder, to_come + rewrite.size_bytes)
        # A hold of their own, since originals that are rewritten go before the commit.
        with closing(Hold()) as hold:
            for layer, (_, blob) in zip(layers, files, strict=True):
                path = disk.path_of(layer)
                while not replace(work, hold=hold).keep(layer):
                    if path.exists() and path.stat().st_size != blob.size:
                        _discard_if_damaged(path, blob, work)
                    repository.download(blob, path, progress)
            made = rewrite.apply(work, layers)
            for layer in set(layers) & set(made):
                work.keep(layer)
        discard(disk, set(layers) - set(made))
        return made

    progress(Update(f"Looking up {name}", 0, 1, "items"))
    try:
        digest, manifest = repository.resolve()
    except UnfitClient as error:
        raise DownloadFailed(f"{error} {advice(name)}") from None
    artifact = Artifact(name, manifest, repository.read)
    files, package, fault = artifact.files(drafts_with_images), artifact.package(), None
    headers = [(role, header(role, blob)) for role, blob in files]
    rewrite = Rewrite(name, headers)
    if artifact.is_ollamas:
        package, fault = adapt(name, headers, package, artifact.prompting())
    progress(Update(f"Looking up {name}", 1, 1, "items"))
    return Build(
        str(replace(repository.reference, digest=digest)),
        "",
        rewrite.recipe(fingerprint([(role, blob.digest) for role, blob in files])),
        run,
        rewrite.headers,
        package=package.noting(rewrite.notes),
        fault=lambda _: fault,
    )


def _discard_if_damaged(path: Path, blob: Descriptor, work: Workspace) -> None:
    """A manifest that lies about a size must not cost another model its file."""
    if sha256_of(path, f"Verifying {blob.digest.hex[:12]}", work.progress) == blob.digest.hex:
        raise InvalidModel(f"The registry gives the wrong size for {blob.digest}.")
    path.unlink()


def _path(layer: Descriptor) -> str:
    annotations = layer.annotations or {}
    return annotations.get(FILE_PATH) or annotations.get("org.opencontainers.image.title", "")


def _messages(turns: list[Any]) -> Package:
    return from_plain(
        {"messages": [(check_role(role), content) for role, content in turns]}, Package
    )
