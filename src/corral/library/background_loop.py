"""The thread on which the library's runtimes live.

All models of a process share it, so they share one queue and one memory budget whichever thread
or event loop calls them. That is also why the blocking API works inside a running loop.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import os
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from corral.core.configuration.config import Config
from corral.core.errors import Unavailable
from corral.core.util.processes import new_loop

if TYPE_CHECKING:
    from corral.runtime.runtime import Runtime

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self, name: str) -> None:
        self.loop = new_loop()
        self._pid = os.getpid()
        self._runtimes: dict[tuple[tuple[str, str], ...], Runtime] = {}
        self._thread = threading.Thread(target=self.loop.run_forever, name=name, daemon=True)
        self._thread.start()
        atexit.register(self._close)

    def runtime(self) -> Runtime:
        """The runtime for the `CORRAL_*` variables as they stand. Call it on the loop."""
        # A client of a server has no need of this long import.
        from corral.runtime.runtime import Runtime

        key = tuple(sorted(item for item in os.environ.items() if item[0].startswith("CORRAL_")))
        if key not in self._runtimes:
            self._runtimes[key] = Runtime(Config())
        return self._runtimes[key]

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if os.getpid() != self._pid:
            work.close()
            raise Unavailable("A model does not survive a fork. Load it again in the new process.")
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def block_on(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work` in this thread. Ctrl-C cancels it."""
        if threading.current_thread() is self._thread:
            work.close()
            raise Unavailable("This call would block the async tool that makes it. Use `aload`.")
        future = self.submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from any loop."""
        if asyncio.get_running_loop() is self.loop:
            return await work
        return await asyncio.wrap_future(self.submit(work))

    def _close(self) -> None:
        if os.getpid() == self._pid:
            for runtime in list(self._runtimes.values()):
                self.block_on(runtime.close())


_loops: dict[tuple[int, str], BackgroundLoop] = {}
_lock = threading.Lock()


def background_loop(name: str = "corral") -> BackgroundLoop:
    """This process's. A forked child starts its own."""
    with _lock:
        if (key := (os.getpid(), name)) not in _loops:
            _loops[key] = BackgroundLoop(name)
        return _loops[key]


def tools_loop() -> BackgroundLoop:
    """For MCP's connections and for async tools, which must not hold up a model."""
    return background_loop("corral-tools")
