"""Notices: what a request asked for and did not get, told beside its answer.

The server collects them for each request. They follow it into its tasks and threads, as a context
variable does. Where nobody collects them, as in the library, what cannot be honoured is refused.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeAlias

from corral.core.errors import InvalidRequest

log = logging.getLogger("corral")

Kind: TypeAlias = Literal["field", "tool", "content", "truncation", "load"]

# A notice quotes names that a client chose, so their number and length are bounded.
_MOST_NOTICES, _MESSAGE_LENGTH = 32, 300
_MOST_FIELDS, _FIELD_LENGTH = 48, 80
_FIELDS_LENGTH = 1000


@dataclass(frozen=True, slots=True)
class Notice:
    kind: Kind
    message: str


class Notices:
    """One request's. With `strict`, it is refused whatever cannot be honoured."""

    def __init__(self, *, strict: bool = False) -> None:
        self.strict = strict
        self.changes = 0
        self._fields: dict[str, None] = {}
        self._others: dict[Notice, None] = {}

    def __iter__(self) -> Iterator[Notice]:
        """All ignored fields make one notice, since some apps send dozens."""
        if fields := list(self._fields):
            names = ", ".join(fields[:_MOST_FIELDS] + ["and more"] * (len(fields) > _MOST_FIELDS))
            yield Notice("field", f"Ignored as unsupported: {_plain(names, _FIELDS_LENGTH)}.")
        yield from list(self._others)

    @property
    def takes_fields(self) -> bool:
        return len(self._fields) <= _MOST_FIELDS

    def add_field(self, name: str) -> None:
        if self.takes_fields:
            self._fields[_plain(name, _FIELD_LENGTH)] = None
            self.changes += 1

    def add(self, kind: Kind, message: str) -> None:
        if len(self._others) >= _MOST_NOTICES:
            message = "There are more notices of this kind than are listed."
        self._others[Notice(kind, _plain(message, _MESSAGE_LENGTH))] = None
        self.changes += 1


_current: ContextVar[Notices | None] = ContextVar("notices", default=None)


@contextlib.contextmanager
def collecting(notices: Notices) -> Iterator[Notices]:
    token = _current.set(notices)
    try:
        yield notices
    finally:
        _current.reset(token)


def are_collected() -> bool:
    """Whether the present request came to a server."""
    return _current.get() is not None


def lenient() -> Notices | None:
    """The present request's notices, if it takes them in place of refusals."""
    notices = _current.get()
    return None if notices is None or notices.strict else notices


def notify(kind: Kind, message: str) -> None:
    """For what is no reason to refuse even a strict request."""
    if (notices := _current.get()) is None:
        _log_once(message)
    else:
        notices.add(kind, message)


@functools.lru_cache(_MOST_NOTICES)
def _log_once(message: str) -> None:
    """A long job would repeat it for each of its batches."""
    log.warning("%s", message)


def tolerate(refusal: InvalidRequest, kind: Kind, message: str) -> None:
    """Raises `refusal` for a strict request. Any other gets `message`, and goes on."""
    if (notices := lenient()) is None:
        raise refusal
    notices.add(kind, message)


def ignore(field: str, refusal: InvalidRequest) -> None:
    """Like `tolerate`, for a field that is left out."""
    if (notices := lenient()) is None:
        raise refusal
    notices.add_field(field)


def _plain(text: str, length: int) -> str:
    """With nothing that could break a line of the log, or steer a terminal."""
    cut = text if len(text) <= length else f"{text[: length - 3]}..."
    return "".join(character if character.isprintable() else "?" for character in cut)
