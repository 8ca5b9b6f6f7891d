"""Runs a server from a container's image, which holds a whole system, outside any container."""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path

_GPU_LIBRARIES = ("usr/local/cuda/lib64", "opt/rocm/lib")


def launchers(server: Path, image: Path, into: Path) -> list[Path]:
    """The programs to try, in order. An image with no C library of its own needs no launcher.

    The system's C library comes first, since its GPU driver was built for that. Where it is too old
    for the server, the image's loader runs the server with the image's.
    """
    loader = next(iter(sorted(image.glob("usr/lib/*-linux-gnu/ld-linux*.so.*"))), None)
    if not loader:
        return [server]
    own = [server.parent, *(image / name for name in _GPU_LIBRARIES if (image / name).is_dir())]
    search = shlex.quote(":".join(map(str, own)))
    whole = shlex.quote(":".join(map(str, [*own, loader.parent])))
    # The engine looks for its backends beside the running program, which is then the loader.
    shutil.copyfile(loader, copy := server.parent / loader.name)
    copy.chmod(0o755)
    beside = shlex.quote(str(copy))
    program, users = shlex.quote(str(server)), '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
    commands = {
        "with-system-libc": f"export LD_LIBRARY_PATH={search}{users}\nexec {program}",
        "with-image-libc": f"exec {beside} --library-path {whole}{users} {program}",
    }
    for name, command in commands.items():
        (into / name).write_text(f'#!/bin/sh\n{command} "$@"\n')
        (into / name).chmod(0o755)
    return [into / name for name in commands]
