"""Gets llama.cpp's converter from the engine's source, and runs it on a folder of data alone."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from corral.core.util.processes import apart
from corral.core.util.progress import Progress, Update
from corral.store.convert.checkpoint import Checkpoint, Unconvertible
from corral.store.convert.upstream import upstream_child
from corral.store.convert.weights import read_index
from corral.store.downloads import engine_source
from corral.store.downloads.retries import run_interruptible
from corral.store.local.files import link_or_copy, locked

_PARTS = ("convert_hf_to_gguf.py", "conversion", "gguf-py")


class Child:
    """`upstream_child.py` describes what it sends."""

    def __init__(self, pipe: IO[bytes], log: IO[bytes], folder: Path, progress: Progress) -> None:
        self._pipe, self._log, self._progress = pipe, log, progress
        self.folder = folder

    def answer(self) -> dict[str, Any]:
        label = "Running llama.cpp's converter"
        line = run_interruptible(
            lambda _: self._pipe.readline(), self._progress, Update(label, 0, 1, "items")
        )
        self._progress(Update(label, 1, 1, "items"))
        if not line:
            raise self._failure()
        return dict(json.loads(line))

    def read(self, size_bytes: int) -> bytes:
        if len(data := self._pipe.read(size_bytes)) < size_bytes:
            raise self._failure()
        return data

    def _failure(self) -> Unconvertible:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        is_logged = any(line.startswith("Traceback") for line in lines[-200:])
        cause = lines[-1][:300] if is_logged else "perhaps for lack of memory"
        return Unconvertible(f"llama.cpp's converter stopped ({cause})")


@contextlib.contextmanager
def running(
    checkpoint: Checkpoint,
    roles: Sequence[str],
    tools: Path,
    progress: Progress,
    work: Path | None = None,
) -> Iterator[Child]:
    """With no `work` folder it is a preview, which fetches no weights."""
    converter = _fetch_converter(tools, progress)
    with tempfile.TemporaryDirectory(dir=work) as name, tempfile.TemporaryFile() as log:
        scratch = Path(name)
        folder = _lay_out(checkpoint, scratch / "checkpoint", is_preview=not work)
        task = "write" if work else "preview"
        # It sees no repository but this one, not even in a cache.
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": name, "HF_HUB_CACHE": name}
        with subprocess.Popen(
            [sys.executable, "-P", upstream_child.__file__, converter, folder, task, *roles],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | offline | {"PYTHONUTF8": "1"},
            text=False,
            **apart(),
        ) as process:
            try:
                assert process.stdout
                yield Child(process.stdout, log, scratch, progress)
            finally:
                process.kill()


def _fetch_converter(tools: Path, progress: Progress) -> Path:
    kept = tools / engine_source.VERSION
    tools.mkdir(parents=True, exist_ok=True)
    waiting = Update("Waiting for llama.cpp's converter", 0, None, "items")
    with locked(tools / "lock", lambda: progress(waiting)):
        if not kept.exists():
            for other in filter(Path.is_dir, tools.iterdir()):
                shutil.rmtree(other)
            with tempfile.TemporaryDirectory(dir=tools) as work:
                engine_source.fetch_source(Path(work), progress, _PARTS).rename(kept)
    return kept


def _lay_out(checkpoint: Checkpoint, folder: Path, *, is_preview: bool) -> Path:
    source, shards = checkpoint.source, checkpoint.weight_files()
    names = [name for name in checkpoint.small_files if not _is_other_weights(name)]
    names += [] if is_preview else shards
    for name, path in zip(names, source.fetch(names), strict=True):
        (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            target.symlink_to(path.absolute())
        except OSError:
            link_or_copy(path, target)
    for shard in shards if is_preview else ():
        with (folder / shard).open("wb") as index:

            def read(offset: int, length: int, shard: str = shard) -> bytes:
                index.write(data := source.read(shard, offset, length))
                return data

            list(read_index(read, source.files[shard].size_bytes, f"{shard} in {source.name}"))
    return folder


def _is_other_weights(name: str) -> bool:
    """Some repositories hold the model a second time, in another program's layout."""
    return name.endswith(".safetensors") and "/" not in name
