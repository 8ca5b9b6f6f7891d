"""Bounds a constraint's size and depth before anything recurses into it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from corral.core.errors import InvalidRequest
from corral.core.util.units import MIB

CHARACTERS = MIB
VALUES = 50_000
NESTING = 64
# A level of a schema is two levels of JSON: `properties`, then the property.
DEPTH = 2 * NESTING


def bounded_text(text: object) -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"it must be text, not {type(text).__name__}.")
    if len(text) > CHARACTERS:
        raise InvalidRequest(f"it is longer than {CHARACTERS:,} characters. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest("it holds a lone surrogate, which is not Unicode text.") from None
    return text


def serialize(schema: object) -> str:
    """The schema as JSON with its keys in order, which also serves as its key in a cache."""
    if not isinstance(schema, Mapping):
        raise InvalidRequest(f"it must be a JSON object, not {type(schema).__name__}.")
    _measure(schema)
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"it is not JSON: {error}.") from None
    return bounded_text(text)


def _plain(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _measure(schema: object) -> None:
    level, values, characters = [schema], 0, 0
    for _ in range(DEPTH + 2):
        below: list[object] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, list | tuple | Mapping):
                values += len(value)
                if values > VALUES:
                    raise InvalidRequest(f"it holds more than {VALUES:,} values. Make it smaller.")
                if isinstance(value, Mapping):
                    characters += sum(len(key) for key in value if isinstance(key, str))
                below += value.values() if isinstance(value, Mapping) else value
        if characters > CHARACTERS:
            raise InvalidRequest(f"it is longer than {CHARACTERS:,} characters. Shorten it.")
        if not below:
            return
        level = below
    raise InvalidRequest(f"it is nested more than {NESTING} levels deep. Flatten it.")
