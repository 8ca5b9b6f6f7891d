"""Which replicas should get a request. This only decides; `router.py` tells Ray."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import xxhash

from corral.core.errors import ModelNotFound
from corral.core.types.callers import Caller
from corral.server.dialects.anthropic.blocks import without_stamp
from corral.server.http.bodies import lifted
from corral.store.references import parse_name

# The fields that hold a prompt's text, in any dialect and in the order in which it is read.
_TEXT_FIELDS = (
    *("system", "instructions", "messages", "input", "inputs", "input_prefix", "prompt"),
    *("content", "text", "output"),
)
_BLOCK_CHARACTERS = 256
_MOST_BLOCKS = 512
_REMEMBERED_BLOCKS = 100_000


@dataclass(frozen=True, slots=True)
class Hint:
    model: str = ""
    """Its key in the store, or nothing for the default model."""
    prefixes: tuple[int, ...] = ()
    """A hash for each longer start of the prompt."""

    @classmethod
    def of(cls, body: dict[str, Any], caller: str = "") -> Hint:
        """Where a request goes tells nothing of prompts whose cache it could not use."""
        model = model_key(name) if isinstance(name := body.get("model"), str) else ""
        for group in ("options", "parameters"):
            body = lifted(body, group, "cache", "cache_salt")
        if False in (body.get("cache"), body.get("cache_prompt"), not body.get("repeatable")):
            return cls(model)
        partition = Caller(caller, cache_salt=str(body.get("cache_salt") or "")).partition
        chain = [xxhash.xxh3_64_intdigest(f"{partition} {model}".encode())]
        for block in islice(_blocks(body), _MOST_BLOCKS):
            chain.append(xxhash.xxh3_64_intdigest(block.encode(), chain[-1]))
        return cls(model, tuple(chain[1:]))


@dataclass(frozen=True, slots=True)
class Candidate:
    id: str
    running: int
    stored: Sequence[str]
    slots: dict[str, int]
    """For each loaded model."""


class Affinity:
    """Remembers where recent prefixes went."""

    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()

    def remember(self, hint: Hint, replica: str) -> None:
        for prefix in hint.prefixes:
            self._homes[prefix] = replica
            self._homes.move_to_end(prefix)
        while len(self._homes) > _REMEMBERED_BLOCKS:
            self._homes.popitem(last=False)

    def ranks(self, hint: Hint, candidates: Sequence[Candidate]) -> list[list[str]]:
        """Groups of replicas, best first. Ray takes the least busy of the first that has room."""
        able = [each for each in candidates if hint.model in each.stored] or candidates
        free = [each.id for each in able if each.running < each.slots.get(hint.model, 0)]
        # One that has unloaded the model still has the prefix on its disk.
        open_ids = {*free, *(each.id for each in able if hint.model not in each.slots)}
        homes = (self._homes.get(prefix) for prefix in reversed(hint.prefixes))
        home = next((replica for replica in homes if replica in open_ids), None)
        return [rank for rank in ([home] if home else [], free, [c.id for c in able]) if rank]


def model_key(name: str) -> str:
    with contextlib.suppress(ModelNotFound):
        return parse_name(name).key
    return ""


def _blocks(value: object) -> Iterator[str]:
    if isinstance(value, str):
        text = without_stamp(value)
        yield from (
            text[at : at + _BLOCK_CHARACTERS] for at in range(0, len(text), _BLOCK_CHARACTERS)
        )
    elif isinstance(value, list | dict):
        for part in value if isinstance(value, list) else map(value.get, _TEXT_FIELDS):
            yield from _blocks(part)
