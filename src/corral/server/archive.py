"""Documents that a later request may refer to. They live in memory, within a bound."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import orjson

from corral.core.units import MIB


class Archive:
    """The least recently used go first. The newest stays, whatever its size."""

    def __init__(self, limit_bytes: int = 32 * MIB) -> None:
        self._limit_bytes = limit_bytes
        self._size_bytes = 0
        self._documents: OrderedDict[str, bytes] = OrderedDict()

    def put(self, key: str, document: object) -> None:
        # The copy sheds the spare room that the encoder leaves in its buffer.
        self._documents[key] = encoded = bytes(memoryview(orjson.dumps(document)))
        self._size_bytes += len(encoded)
        while self._size_bytes > self._limit_bytes and len(self._documents) > 1:
            self.remove(next(iter(self._documents)))

    def get(self, key: str) -> Any:
        if key not in self._documents:
            return None
        self._documents.move_to_end(key)
        return orjson.loads(self._documents[key])

    def remove(self, key: str) -> None:
        self._size_bytes -= len(self._documents.pop(key, b""))
