"""Bounds on the shape of a parsed body. They hold on every route, before its fields are read."""

from __future__ import annotations

from collections import Counter
from typing import Any

from corral.core.checks import limits
from corral.core.errors import InvalidRequest

_CONTAINERS = frozenset({dict, list})
# Of strings: texts to rerank, and the values that a schema allows.
_LONG_LISTS = ("documents", "texts", "enum")
_Path = tuple[str | int, ...]
_NARROWER: dict[_Path, int] = {("tools",): limits.TOOLS}
_TO_EMBED = (("input",), ("content",))
_SLICE = 1 << 15


def check_shape(value: dict[str, Any] | list[Any], path: _Path = ()) -> None:
    if len(path) == limits.JSON_DEPTH:
        raise InvalidRequest(f"The request's JSON is nested over {limits.JSON_DEPTH} levels deep.")
    inner: list[Any]
    if isinstance(value, dict):
        _check_width(len(value), limits.JSON_WIDTH, "fields", path)
        if max(map(len, value), default=0) > limits.NAME_LENGTH:
            raise _refusal(
                path, f"has a field whose name is over {limits.NAME_LENGTH:,} characters"
            )
        inner = [name for name, item in value.items() if type(item) in _CONTAINERS]
    else:
        kinds = _count_kinds(value)
        others = len(value) - kinds[int] - kinds[float] - kinds[str] * (path[-1] in _LONG_LISTS)
        is_to_embed = path in _TO_EMBED and not kinds[dict]
        most = limits.TEXTS_TO_EMBED if is_to_embed else _NARROWER.get(path, limits.JSON_WIDTH)
        _check_width(others, most, "items", path)
        items = enumerate(value) if kinds.keys() & _CONTAINERS else ()
        inner = [at for at, item in items if type(item) in _CONTAINERS]
    for key in inner:
        check_shape(value[key], (*path, key))


def _count_kinds(items: list[Any]) -> Counter[type]:
    """A million token ids take few steps of Python's, and other threads run between them."""
    kinds = Counter[type]()
    for start in range(0, len(items), _SLICE):
        kinds.update(map(type, items[start : start + _SLICE]))
    return kinds


def _check_width(width: int, most: int, what: str, path: _Path) -> None:
    if width > most:
        raise _refusal(path, f"has {width:,} {what}; the limit is {most:,}")


def _refusal(path: _Path, fault: str) -> InvalidRequest:
    field = ".".join(map(str, path))[:200]
    return InvalidRequest(f"{field or 'The request'} {fault}.", field or None)
