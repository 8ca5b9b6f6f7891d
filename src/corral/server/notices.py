"""Where a request's notices go: to its caller, once to the log, to a metric and to the console."""

from __future__ import annotations

import json
import logging
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from prometheus_client import Counter

from corral.core.checks.notices import Notice, Notices
from corral.core.errors import InvalidRequest

log = logging.getLogger("corral.server")

Unsent: TypeAlias = Callable[[], list[str]]

_HEADER = "x-corral-notices"
_SWITCH = "x-corral-strict"
_SWITCHES = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
# Proxies commonly allow 4 KiB for all of a response's headers.
_HEADER_BYTES = 2048
_MORE = "The server's log has more notices."
_REMEMBERED, _RECENT = 1024, 100


def is_strict(headers: Mapping[str, str], setting: bool) -> bool:
    if (given := headers.get(_SWITCH)) is None:
        return setting
    if (strict := _SWITCHES.get(given.strip().lower())) is None:
        raise InvalidRequest("The header X-Corral-Strict should be true or false.")
    return strict


def as_headers(messages: list[str]) -> dict[str, str]:
    """One header with a JSON array in ASCII, if there are any messages."""
    kept: list[str] = []
    for message in messages:
        if len(json.dumps([*kept, message, _MORE])) <= _HEADER_BYTES:
            kept.append(message)
    return {_HEADER: json.dumps(kept if kept == messages else [*kept, _MORE])} if messages else {}


class NoticeLog:
    def __init__(self, counter: Counter) -> None:
        self._counter = counter
        self._seen = defaultdict[str, OrderedDict[tuple[str, str], tuple[int, float]]](OrderedDict)
        """By caller."""

    def unsent(self, caller: str, route: str, notices: Notices) -> Unsent:
        """Each call of it records and returns the messages that are new since the last.

        `route` is the pattern of one, and never a path that a client wrote.
        """
        sent: set[Notice] = set()
        changes = 0

        def take() -> list[str]:
            nonlocal changes
            # A stream asks at each token.
            if changes == notices.changes:
                return []
            changes = notices.changes
            new = [notice for notice in notices if notice not in sent]
            sent.update(new)
            for notice in new:
                self._record(caller, route, notice)
            return [notice.message for notice in new]

        return take

    def _record(self, caller: str, route: str, notice: Notice) -> None:
        self._counter.labels(route, notice.kind).inc()
        seen = self._seen[caller]
        count, _ = seen.pop((route, notice.message), (0, 0))
        seen[route, notice.message] = count + 1, time.time()
        if not count:
            log.warning("%s: %s", route, notice.message)
        if len(seen) > _REMEMBERED:
            seen.popitem(last=False)

    def recent(self, caller: str) -> list[dict[str, Any]]:
        """The newest first."""
        return [
            {"message": message, "route": route, "count": count, "last_seen": last_seen}
            for (route, message), (count, last_seen) in list(self._seen[caller].items())[::-1][
                :_RECENT
            ]
        ]
