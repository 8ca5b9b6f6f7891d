"""Unpacks an image's layers. Nothing in one can write, or link, outside the folder."""

from __future__ import annotations

import os
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from corral.core.errors import DownloadFailed, StorageError

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


def unpack(archive: Path, root: Path) -> None:
    """Apply one layer, plain or gzipped, on top of `root`. Devices and pipes are left out."""
    root = root.resolve()
    try:
        with tarfile.open(archive) as tar:
            members = tar.getmembers()
            if (size := sum(m.size for m in members)) > shutil.disk_usage(root).free:
                raise StorageError(f"{root} has no room for a layer of {size:,} bytes.")
            # A whiteout hides only what lower layers hold, wherever it comes in its own.
            for member in sorted(members, key=lambda m: not _is_whiteout(m)):
                _apply(tar, member, root)
    except (tarfile.TarError, EOFError, zlib.error, ValueError):
        raise DownloadFailed("A layer is not a tar archive, plain or gzipped.") from None
    except OSError as error:
        raise StorageError(f"Cannot unpack a layer: {error.strerror or error}.") from error
    # Links that each look harmless can lead outside together.
    for path in root.rglob("*"):
        if path.is_symlink():
            _inside(root, path, path.name)


def _is_whiteout(member: tarfile.TarInfo) -> bool:
    return PurePosixPath(member.name).name.startswith(_WHITEOUT)


def _apply(tar: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> None:
    name = PurePosixPath(member.name.lstrip("/"))
    if not name.parts:
        return
    folder = _inside(root, root / name.parent, member.name)
    path = folder / name.name.removeprefix(_WHITEOUT)
    if path == folder or path.name == "..":
        raise _escape(member.name)
    folder.mkdir(parents=True, exist_ok=True)
    if member.isdir() and path.is_dir() and not _is_whiteout(member):
        return
    for hidden in list(folder.iterdir()) if name.name == _OPAQUE else [path]:
        if hidden.is_dir() and not hidden.is_symlink():
            shutil.rmtree(hidden)
        else:
            hidden.unlink(missing_ok=True)
    if _is_whiteout(member):
        return
    if member.isdir():
        path.mkdir()
    elif member.issym():
        target = member.linkname
        # An absolute link starts at the image's root, not at this machine's.
        path.symlink_to(os.path.relpath(f"{root}{target}", folder) if target[:1] == "/" else target)
    elif member.islnk():
        path.hardlink_to(_inside(root, root / member.linkname.lstrip("/"), member.name))
    elif member.isfile() and (content := tar.extractfile(member)):
        with path.open("xb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(0o755 if member.mode & 0o100 else 0o644)


def _inside(root: Path, path: Path, name: str) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise _escape(name)
    return real


def _escape(name: str) -> DownloadFailed:
    return DownloadFailed(f"A layer's entry {name!r} points outside the image.")
