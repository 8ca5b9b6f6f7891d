"""Tries again after as long as a server asks: in plain sight, and so that it can be called off."""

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

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential,
)

from corral.core.errors import DownloadFailed
from corral.core.util.progress import Progress, Update

if TYPE_CHECKING:
    import httpx2

logger = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 0.25
# Hugging Face counts requests in windows of five minutes.
_LONGEST_PAUSE_SECONDS = 330


class Transient(DownloadFailed):
    """A failure that may pass. `retry_after` is the server's own word on when, in seconds."""

    def __init__(self, message: str, response: httpx2.Response | None = None) -> None:
        asked = asked_seconds(response) if response else None
        super().__init__(f"{message} It asks for a wait of {asked:.0f} s." if asked else message)
        self.reason, self.retry_after = message, asked


def retrying(work: Callable[[], T], *, tries: int = 3, pauses: Pauses | None = None) -> T:
    pauses, backoff = pauses or Pauses(), wait_exponential(_FIRST_PAUSE_SECONDS, exp_base=3)

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, Transient) and (error.retry_after or 0) <= _LONGEST_PAUSE_SECONDS

    def pause_seconds(state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        if isinstance(error, Transient) and error.retry_after and state.attempt_number < tries:
            pauses.announce(error.reason, error.retry_after)
            return error.retry_after
        return backoff(state)

    stop, retry = stop_after_attempt(tries), retry_if_exception(may_pass)
    return Retrying(pauses.pause, stop, pause_seconds, retry, reraise=True)(work)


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
        progress(Update("Waiting, as the server asks", done, total, "items"))


def run_interruptible(work: Callable[[Pauses], T], progress: Progress, update: Update) -> T:
    """Runs `work` on another thread, so that `progress` can abandon it even while it is stalled."""
    outcome: Future[T] = Future()
    pauses = Pauses()

    def run() -> None:
        try:
            outcome.set_result(work(pauses))
        except BaseException as error:
            outcome.set_exception(error)

    progress(update)
    threading.Thread(target=run, name="corral-request", daemon=True).start()
    try:
        while not wait([outcome], _POLL_SECONDS).done:
            progress(update)
            pauses.show(progress)
        pauses.show(progress)
    finally:
        pauses.stopped.set()
    return outcome.result()
