"""Compiles a GPU's engine in a process of its own, which outlives the command that started it."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from corral.core.configuration.settings import Settings
from corral.core.util.progress import Update
from corral.core.util.records import cache_record, read_record
from corral.engine.gpu.recipes import Recipe
from corral.engine.kernels.tools import module_command
from corral.store.local.files import is_locked, locked

_LOCK, _PROGRESS = "background.lock", "background.json"
_FIRST_UPDATE = Update("Starting", 0, None, "items")
_SETTINGS = {"native", "gpu_mirror", "download_limit", "download_timeout"}


def start(home: Path, recipes: Sequence[Recipe], settings: Settings) -> None:
    """Returns once the process has made itself known."""
    chosen = settings.model_dump(include=_SETTINGS)
    order = {"home": str(home), "recipes": [*map(asdict, recipes)], "settings": chosen}
    command, environment = module_command(__name__)
    subprocess.run(
        command,
        input=json.dumps(order).encode(),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
        start_new_session=True,
    )


def progress_of(root: Path) -> Update | None:
    """What that process is doing, if there is one."""
    if not is_locked(root / _LOCK):
        return None
    return read_record(root / _PROGRESS, Update) or _FIRST_UPDATE


def _main() -> None:
    order = json.load(sys.stdin)
    # The child is nobody's to wait for.
    if os.fork():
        return
    from corral.engine.builds.engines import Engines

    # Replies on the CPU come first. Linux may share it out by session before it looks at processes.
    os.nice(19)
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text("19")
    installer = Engines(Path(order["home"]), Settings(**order["settings"])).gpu
    shown = None

    def report(update: Update) -> None:
        nonlocal shown
        if shown != (shown := (update.label, 100 * update.done // (update.total or sys.maxsize))):
            cache_record(installer.root / _PROGRESS, update)

    with locked(installer.root / _LOCK):
        report(_FIRST_UPDATE)
        # That ends the wait in `start`.
        os.dup2(2, 1)
        installer.finish([Recipe(**fields) for fields in order["recipes"]], report)


if __name__ == "__main__":
    _main()
