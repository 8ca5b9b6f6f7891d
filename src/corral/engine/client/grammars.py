"""Gives a constraint to the engine in the notation that it gets right for this vocabulary."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from corral.engine.client.worker import Worker

if TYPE_CHECKING:
    from corral.grammar import Binding


@dataclass(frozen=True, slots=True)
class Grammar:
    text: str
    ends: frozenset[int] = frozenset()
    """Tokens that end the reply, though the engine may not stop at them."""


async def engine_grammar(
    worker: Worker, binding: Binding, markers: Collection[int] = (), *, portable: bool = False
) -> Grammar:
    """`markers` are special tokens that may come within the text."""
    vocabulary = worker.vocabulary
    # llguidance is shown each token as the engine would print it alone, which can lose a space.
    loses_spaces = vocabulary.adds_space or vocabulary.cleans_spaces
    misreads = loses_spaces and not worker.engine.has_hook("token_text")
    # Its masks overrun a vocabulary that is one short of whole words, and it then lets go.
    is_sound = worker.has_llguidance and not misreads and vocabulary.size % 32 != 31
    if portable or not (is_sound and binding.is_lark):
        return Grammar(await asyncio.to_thread(binding.portable))
    # It would let a reply end on one token only, which may not be the model's choice, or may not
    # even stop the engine. So any special token may follow the text, and Corral stops there.
    printed = filter(vocabulary.is_printed, markers)
    ends = vocabulary.special.union(vocabulary.named_ends).difference(printed)
    return Grammar(binding.ending_in(ends), ends) if ends else Grammar(binding.grammar)
