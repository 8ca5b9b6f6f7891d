"""Who makes a request: what it may do, and whose cached work it may meet."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Caller:
    """The defaults are those of a program's own requests, and of a server with no key."""

    id: str = ""
    """Stands for its key, which cannot be read back from it."""
    is_owner: bool = True
    is_foreign_page: bool = False
    """It is a page in a browser, from an origin that the settings do not name."""
    has_peers: bool = False
    """The server has other keys."""
    cache: bool = True
    cache_salt: str = ""

    @property
    def partition(self) -> str:
        """Requests share cached work only within one."""
        if not self.cache_salt:
            return self.id
        return hashlib.sha256(ascii((self.id, self.cache_salt)).encode()).hexdigest()[:32]


@functools.cache
def id_of(key: bytes) -> str:
    """It is the same on every machine, and slow to make, since people choose weak keys."""
    return hashlib.pbkdf2_hmac("sha256", key, b"corral caller", 20_000, 16).hex()


_partition = ContextVar("partition", default="")


@contextlib.contextmanager
def caching_for(caller: Caller) -> Iterator[None]:
    token = _partition.set(caller.partition)
    try:
        yield
    finally:
        _partition.reset(token)


def partitioned_cache(size: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """An `lru_cache` in which the time of a hit tells nothing of another partition."""

    def decorate(work: Callable[..., T]) -> Callable[P, T]:
        @functools.lru_cache(size)
        def cached(_: str, *arguments: Hashable) -> T:
            return work(*arguments)

        return cast(Callable[P, T], lambda *arguments: cached(_partition.get(), *arguments))

    return decorate
