"""Installs a `llama-server` from an OCI image. Only `corral engine update` comes here."""

from __future__ import annotations

import contextlib
import platform
import shutil
import sys
from pathlib import Path

import filelock

from corral.core.errors import EngineError, StorageError
from corral.core.util.atomic import replace_file
from corral.core.util.progress import Progress
from corral.engine.builds.binaries import Binaries, program_of
from corral.engine.builds.launchers import launchers
from corral.engine.gpu.hardware import find_cards
from corral.engine.gpu.hardware.card import NVIDIA
from corral.store.oci.layers import unpack
from corral.store.oci.manifests import Manifest, Platform
from corral.store.oci.names import Reference
from corral.store.oci.repository import Repository

_IMAGE = "ghcr.io/ggml-org/llama.cpp"
# Docker publishes it for macOS alone.
_DOCKERS_IMAGE = "docker/docker-model-backend-llamacpp"
# Docker's images hold com.docker.llama-server.native.OS.VARIANT.ARCH/{bin,lib}.
_PROGRAMS = ("com.docker.llama-server", "llama-server")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def this_platform() -> Platform:
    machine = platform.machine().lower()
    return Platform(os=sys.platform, architecture=_ARCHITECTURES.get(machine, machine))


def default_image() -> str:
    if sys.platform == "darwin":
        return f"{_DOCKERS_IMAGE}:latest-metal"
    card = next((card for card in find_cards() if not card.problem), None)
    if not card:
        return f"{_IMAGE}:server"
    return f"{_IMAGE}:server-{'cuda' if card.vendor == NVIDIA else 'vulkan'}"


def update(
    binaries: Binaries, name: str, image: str | None, progress: Progress, *, plain_http: bool
) -> bool:
    """Install `image`, or the last one's newest, as `name`. False if it is there already."""
    folder = binaries.folder(name)
    source = folder / "source"
    try:
        last = source.read_text() if source.exists() else None
        reference = Reference.parse(image or last or default_image())
        with Repository(reference, plain_http=plain_http) as repository:
            digest, manifest = repository.resolve(this_platform())
            folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder / "lock"):
                root, old = folder / digest.hex, binaries.find(name)
                program = old and program_of(old)
                is_new = not (program and program.is_relative_to(root) and program.exists())
                if is_new:
                    try:
                        server = _unpack_image(repository, manifest, root, progress)
                        _add(binaries, name, launchers(server, root / "files", root))
                    except BaseException:
                        shutil.rmtree(root, ignore_errors=True)
                        raise
                replace_file(source, str(reference).encode())
                for other in folder.iterdir():
                    if other.is_dir() and other != root:
                        shutil.rmtree(other, ignore_errors=True)
    except OSError as error:
        raise StorageError(f"Cannot install the engine: {error}.") from error
    return is_new


def _add(binaries: Binaries, name: str, programs: list[Path]) -> None:
    """The first of them that passes its test."""
    for program in programs[:-1]:
        with contextlib.suppress(EngineError):
            binaries.add(name, program)
            return
    binaries.add(name, programs[-1])


def _unpack_image(
    repository: Repository, manifest: Manifest, root: Path, progress: Progress
) -> Path:
    """Returns the server in it."""
    shutil.rmtree(root, ignore_errors=True)
    files, archive = root / "files", root / "layer"
    files.mkdir(parents=True)
    for layer in manifest.layers:
        # A model's layers are large, and no use here.
        if "tar" not in layer.media_type or "zstd" in layer.media_type:
            raise EngineError(
                f"{repository.reference} has a layer of type {layer.media_type}. "
                "An engine's image needs tar layers, plain or gzipped."
            )
        repository.download(layer, archive, progress)
        unpack(archive, files)
        archive.unlink()
    for name in _PROGRAMS:
        for program in sorted(path for path in files.rglob(name) if path.is_file()):
            program.chmod(0o755)
            return program
    raise EngineError(f"{repository.reference} holds no `llama-server`.")
