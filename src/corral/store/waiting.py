"""Waiting for a server: as long as it asks, in plain sight, and so that it can be called off."""

from __future__ import annotations

import email.utils
import logging
import math
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, TypeVar

from corral.core.errors import DownloadFailed
from corral.core.progress import Progress, Step

if TYPE_CHECKING:
    import httpx2

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.1


def asked_seconds(response: httpx2.Response) -> float | None:
    """How long a refusal says to stay away."""
    waits = [_retry_after(response.headers.get("Retry-After", ""))]
    # Hugging Face sends this header with every answer, so only a 429 is about it.
    if response.status_code == 429:
        waits.append(_rate_limit(response.headers.get("RateLimit", "")))
    return max((seconds for seconds in waits if seconds is not None), default=None)


def _retry_after(header: str) -> float | None:
    if header.isdecimal():
        return float(header)
    try:
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None


def _rate_limit(header: str) -> float | None:
    """It lists quotas, as in `"api";r=0;t=20`: the requests that remain, and seconds to go."""
    quotas = [dict(re.findall(r";\s*([rt])\s*=\s*([0-9]+)", item)) for item in header.split(",")]
    spent = [float(quota["t"]) for quota in quotas if "t" in quota and not float(quota.get("r", 0))]
    # The seconds are rounded down.
    return max(spent) + 1 if spent else None


class Pauses:
    """Threads pause in it between tries, while the thread that watches them shows why."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._since = self._until = 0.0

    def pause(self, seconds: float) -> None:
        if self.stopped.wait(seconds):
            raise DownloadFailed("The download was called off.")

    def announce(self, reason: str, seconds: float) -> None:
        """Several connections meet one limit, which is told once."""
        with self._lock:
            if (now := time.monotonic()) >= self._until:
                logger.warning("%s Waiting %.0f s before the next try.", reason, seconds)
                self._since = now
            self._until = max(self._until, now + seconds)

    def show(self, progress: Progress) -> None:
        with self._lock:
            if not self._since:
                return
            now, total = time.monotonic(), math.ceil(self._until - self._since)
            done = total if now >= self._until else int(now - self._since)
            if done == total:
                self._since = 0
        progress(Step("Waiting, as the server asks", done, total, "items"))


def aside(work: Callable[[Pauses], T], progress: Progress, step: Step) -> T:
    """Runs `work` on another thread, so that `progress` can abandon it even while it is stalled."""
    outcome: Future[T] = Future()
    pauses = Pauses()

    def run() -> None:
        try:
            outcome.set_result(work(pauses))
        except BaseException as error:
            outcome.set_exception(error)

    progress(step)
    threading.Thread(target=run, name="corral-request", daemon=True).start()
    try:
        while not wait([outcome], _POLL_SECONDS).done:
            progress(step)
            pauses.show(progress)
        pauses.show(progress)
    finally:
        pauses.stopped.set()
    return outcome.result()
