"""Pulls that the console began. They belong to the server, so that they outlast the page.

Those that run are also on the disk, so that the next server can offer to resume them.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from corral.core.errors import Unavailable
from corral.core.util.progress import Update
from corral.core.util.records import cache_record, read_record
from corral.runtime.runtime import Runtime
from corral.server.http.problems import Problem
from corral.server.progress import paced
from corral.store.references import parse_name

_MOST_RUNNING = 8
_MOST_ENDED = 8


@dataclass(slots=True)
class Pull:
    reference: str
    state: Literal["running", "done", "failed", "cancelled", "interrupted"] = "running"
    update: Update | None = None
    model: str | None = None
    """Its name in the store, once it is done."""
    error: str | None = None


@dataclass(frozen=True, slots=True)
class _Unfinished:
    references: list[str]


class Pulls:
    """One that has ended stays listed until it is dismissed, since nobody may be watching."""

    def __init__(self, runtime: Runtime, problem: Callable[[Exception], Problem]) -> None:
        self._runtime, self._problem = runtime, problem
        self._path = runtime.config.home / "pulls.json"
        record = read_record(self._path, _Unfinished) or _Unfinished([])
        self._pulls = {each: Pull(each, "interrupted") for each in record.references}
        self._running: dict[str, asyncio.Task[None]] = {}

    def listed(self) -> list[Pull]:
        """The newest first."""
        return list(reversed(self._pulls.values()))

    def start(self, reference: str) -> None:
        parse_name(reference)
        if reference in self._running:
            return
        if len(self._running) >= _MOST_RUNNING:
            raise Unavailable(f"{_MOST_RUNNING} pulls are running. Wait for one, or cancel one.")
        ended = [other for other in self._pulls if other not in self._running]
        for other in (reference, *ended[:-_MOST_ENDED]):
            self._pulls.pop(other, None)
        pull = self._pulls[reference] = Pull(reference)
        task = self._running[reference] = asyncio.create_task(self._run(pull))
        task.add_done_callback(lambda _: self._running.pop(reference))
        self._save()

    async def cancel(self, reference: str) -> None:
        if task := self._running.get(reference):
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled() and (pull := self._pulls.get(reference)):
                pull.state = "cancelled"
                self._save()

    def dismiss(self, reference: str) -> None:
        if reference not in self._running:
            self._pulls.pop(reference, None)
            self._save()

    def _save(self) -> None:
        pulls = (pull for pull in self._pulls.values() if pull.state in ("running", "interrupted"))
        cache_record(self._path, _Unfinished([pull.reference for pull in pulls]))

    async def _run(self, pull: Pull) -> None:
        def show(update: Update) -> None:
            pull.update = update

        try:
            model = await self._runtime.models.pull(pull.reference, paced(show), paths=False)
        except Exception as error:
            pull.state, pull.error = "failed", self._problem(error).message
        else:
            pull.state, pull.model = "done", model.name
        self._save()
