"""A tool's schema, taken whole or one argument at a time."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corral.core.checks import limits
from corral.core.errors import InvalidRequest
from corral.core.types.callers import partitioned_cache
from corral.core.types.syntax import JSON, Syntax
from corral.grammar.binding import Binding, bind_nodes, naming
from corral.grammar.budget import Budget
from corral.grammar.document import serialize
from corral.grammar.json_schema import schema
from corral.grammar.json_schema.loosening import loosened
from corral.grammar.json_schema.schema import Node
from corral.grammar.json_schema.validation import Validator, check_json
from corral.grammar.json_schema.variants import Variant, Variants

_TEXT = Node("#", types=frozenset({"string"}))
_CACHED = 256


class Parameters:
    """Of a union of objects, only the first branch is written one argument at a time.

    Unless it `is_strict`, what cannot be enforced is listed in `omissions`, and never refused.
    """

    def __init__(self, name: str, document: str, *, is_strict: bool = True) -> None:
        self._subject = f"tools ({name})"
        self.is_strict = is_strict
        self.omissions: list[str] = []
        try:
            self._root = schema.read(json.loads(document), Budget())
            bind_nodes((self._root,), Budget())
        except (InvalidRequest, RecursionError):
            if is_strict:
                raise
            self._root, self.omissions = loosened(json.loads(document))
        self._bind = functools.lru_cache(_CACHED)(self._bound)
        variants = Variants(Budget()).of((self._root,))
        first = next(variant for variant in variants if "object" in variant.types())
        self._parts = first.parts
        self.names, self.required = first.declared(), first.required()
        is_joint = any(part.values or part.names or "object" in part.counts for part in first.parts)
        self.are_independent = len(variants) == 1 and not first.rivals and not is_joint
        """Whether an argument that is valid stays so, whatever the others are."""

    def check(self, text: str) -> str | None:
        """What is wrong with the JSON of all arguments, or None."""
        return check_json([self._root], text)

    def takes(self, key: str, value: Any) -> bool:
        return not Validator().fault(self._at(key), value)

    def takes_something(self, key: str) -> bool:
        return all(node.types for node in self._at(key))

    def takes_some_text(self, key: str) -> bool:
        variants = Variants(Budget())
        return any(
            "string" in variant.types() and variants.listed(variant) != []
            for variant in variants.of((*self._at(key), _TEXT))
        )

    def takes_any_text(self, key: str) -> bool:
        return any(map(_is_any_text, Variants(Budget()).of(self._at(key))))

    def whole(self, before: str, after: tuple[str, ...]) -> Binding:
        """The JSON object, between `before` and one of `after`. Blocks as `bind` does."""
        return self._bind((self._root,), JSON, before, after)

    def value(self, key: str, syntax: Syntax, before: str, after: tuple[str, ...]) -> Binding:
        return self._bind(self._at(key), syntax, before, after)

    def text(self, key: str, syntax: Syntax, before: str) -> Binding:
        return self._bind((*self._at(key), _TEXT), syntax, before, ())

    def _at(self, key: str) -> tuple[Node, ...]:
        return tuple(node for part in self._parts for node in part.at_key(key, None))

    def _bound(
        self, nodes: tuple[Node, ...], syntax: Syntax, before: str, after: tuple[str, ...]
    ) -> Binding:
        def bound(nodes: tuple[Node, ...]) -> Binding:
            with naming(self._subject):
                return bind_nodes(nodes, Budget(), syntax, before, after)

        if self.is_strict:
            return bound(nodes)
        # A part can fail alone, in another notation or as GBNF, though the whole compiled.
        types = frozenset(schema.TYPES).intersection(*(node.types for node in nodes))
        by_type = functools.partial(bound, (Node("#", types) if types else _TEXT,))
        try:
            binding = bound(nodes)
        except InvalidRequest:
            return by_type()

        def portable() -> str:
            try:
                return binding.portable()
            except InvalidRequest:
                return by_type().portable()

        return replace(binding, _portable=functools.cache(portable))


def _is_any_text(variant: Variant) -> bool:
    narrows = any(p.values is not None or p.patterns or "string" in p.counts for p in variant.parts)
    return "string" in variant.types() and not narrows and not variant.rivals


def read_parameters(name: str, document: Mapping[str, Any], *, strict: bool = True) -> Parameters:
    """Blocks and raises as `bind` does."""
    with naming(f"tools ({name})"):
        text = serialize({"type": "object", **document})
    return _read(name, text, strict)


@partitioned_cache(2 * limits.TOOLS)
def _read(name: str, document: str, strict: bool) -> Parameters:
    with naming(f"tools ({name})"):
        return Parameters(name, document, is_strict=strict)
