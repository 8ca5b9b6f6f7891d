"""Child processes, and event loops that can start them, on every system."""

from __future__ import annotations

import asyncio
import subprocess
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def apart() -> dict[str, Any]:
    """The options of a child that gets no Ctrl-C, which is for its parent to act on."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def new_loop() -> asyncio.AbstractEventLoop:
    """On Windows, a notebook makes the usual loop one that cannot start a process."""
    if sys.platform == "win32":
        return asyncio.ProactorEventLoop()
    return asyncio.new_event_loop()


def run_on_new_loop(work: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(work)
