"""Runs the programs that build and check native code."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

from corral.core.errors import EngineError
from corral.engine.builds.probe import child_environment
from corral.engine.process.exits import describe_exit


def run_tool(
    command: list[str],
    failure: str,
    on_line: Callable[[str], None] | None = None,
    environment: dict[str, str] | None = None,
) -> None:
    tail: deque[str] = deque(maxlen=20)
    # An outer make would pass on its own jobs and variables.
    environment = {
        k: v for k, v in (environment or os.environ).items() if k not in ("MAKEFLAGS", "MFLAGS")
    }
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        text=True,
        errors="replace",
        # A session of its own would not inherit a low priority.
        process_group=0,
    ) as process:
        try:
            for line in process.stdout or ():
                tail.append(line)
                if on_line:
                    on_line(line)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    if process.returncode:
        raise EngineError(f"{failure} (it {describe_exit(process.returncode)})", "".join(tail))


def module_command(module: str) -> tuple[list[str], dict[str, str]]:
    """What runs one of Corral's modules, and the variables to add for it."""
    roots = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    # numpy's idle threads would spin, and take the cores from what is being timed.
    added = {"PYTHONPATH": os.pathsep.join(roots), "OPENBLAS_NUM_THREADS": "1"}
    return [sys.executable, "-P", "-m", module], added


def run_module(name: str, failure: str, *arguments: object) -> list[str]:
    """Runs a module of this package in a process that may crash. Returns what it printed."""
    lines: list[str] = []
    command, added = module_command(f"{__package__}.{name}")
    command += map(str, arguments)
    run_tool(command, failure, lines.append, child_environment(gpus=False) | added)
    return [line.strip() for line in lines]
