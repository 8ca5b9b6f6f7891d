"""Compiles in a process of its own, which outlives the command that started it.

It builds the kernels and hooks, and then any GPU's engine. Models answer meanwhile.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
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


def start(home: Path, root: Path, settings: Settings, recipes: Sequence[Recipe] = ()) -> None:
    """It reports in the folder `root`. With `recipes`, this returns once it has begun to."""
    order = {
        "home": str(home.absolute()),
        "root": str(root.absolute()),
        "recipes": [*map(asdict, recipes)],
        "settings": settings.model_dump(include=_SETTINGS),
    }
    command, environment = module_command(__name__)
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
        start_new_session=True,
    )
    _yield_to_replies(process.pid)
    assert process.stdin
    assert process.stdout
    with process.stdin, process.stdout:
        process.stdin.write(json.dumps(order).encode() + b"\n")
        process.stdin.flush()
        if recipes:
            process.stdout.read()
    threading.Thread(target=process.wait, name="corral-build", daemon=True).start()


def _yield_to_replies(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, 19)
        # Linux may share a CPU out by session before it looks at processes.
        Path(f"/proc/{pid}/autogroup").write_text("19")
    # A core that is merely nice still counts as taken when one of the engine's threads wakes.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(pid, os.SCHED_IDLE, os.sched_param(0))


def progress_of(root: Path) -> Update | None:
    """What that process is doing, if there is one."""
    if not is_locked(root / _LOCK):
        return None
    return read_record(root / _PROGRESS, Update) or _FIRST_UPDATE


def describe(update: Update) -> str:
    share = f", {100 * update.done // update.total}% done" if update.total else ""
    return f"being built in the background ({update.label}{share})"


def _main() -> None:
    from corral.engine.builds.engines import Engines
    from corral.engine.builds.setup import tune

    order = json.loads(sys.stdin.readline())
    engines, root = Engines(Path(order["home"]), Settings(**order["settings"])), Path(order["root"])
    shown = None

    def report(update: Update) -> None:
        nonlocal shown
        if shown != (shown := (update.label, 100 * update.done // (update.total or sys.maxsize))):
            cache_record(root / _PROGRESS, update)

    with locked(root / _LOCK):
        report(_FIRST_UPDATE)
        # That ends the wait in `start`.
        os.dup2(2, 1)
        tune(engines, report)
        if recipes := [Recipe(**fields) for fields in order["recipes"]]:
            engines.gpu.finish(recipes, report)


if __name__ == "__main__":
    _main()
