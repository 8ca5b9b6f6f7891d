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

from corral.core.errors import StorageError
from corral.core.home import replace_file
from corral.core.progress import Step
from corral.core.settings import Settings
from corral.engine.gpu.recipes import Recipe
from corral.engine.kernels.tools import module_command
from corral.store.files import is_locked, locked

_LOCK, _STEP = "background.lock", "background.step"
_FIRST_STEP = Step("Starting", 0, None, "items")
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


def step_of(root: Path) -> Step | None:
    """What that process is doing, if there is one."""
    if not is_locked(root / _LOCK):
        return None
    try:
        return Step(**json.loads((root / _STEP).read_bytes()))
    except (OSError, ValueError, TypeError):
        return _FIRST_STEP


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

    def report(step: Step) -> None:
        nonlocal shown
        if shown != (shown := (step.label, 100 * step.done // (step.total or sys.maxsize))):
            with contextlib.suppress(StorageError):
                replace_file(installer.root / _STEP, json.dumps(asdict(step)).encode())

    with locked(installer.root / _LOCK):
        report(_FIRST_STEP)
        # That ends the wait in `start`.
        os.dup2(2, 1)
        installer.finish([Recipe(**fields) for fields in order["recipes"]], report)


if __name__ == "__main__":
    _main()
