"""Finds what is wrong with a value under a schema.

The validators on offer match patterns by backtracking and follow each `$ref` afresh, so a short
schema can keep them busy for hours. This one visits each pair of schema and value once.
"""

from __future__ import annotations

import json
import math
import operator
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from corral.grammar.budget import Budget
from corral.grammar.json_schema.schema import TYPES, Node, Number, exact, identity, pointer, type_of

_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_UNITS = {"string": "characters", "array": "items", "object": "properties"}


def check_json(nodes: Iterable[Node], text: str) -> str | None:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        return Validator().fault(nodes, value)
    except ValueError as error:
        return f"it is not JSON: {error}"
    except RecursionError:
        return "it is nested too deeply to be checked"


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


class Validator:
    def __init__(self, budget: Budget | None = None) -> None:
        self._budget = budget
        # The value is kept with its verdict, so that its id is not given to another.
        self._verdicts: dict[tuple[Node, int], tuple[Any, str | None]] = {}

    def fault(self, nodes: Iterable[Node], value: Any, path: str = "#") -> str | None:
        for node in nodes:
            if (key := (node, id(value))) not in self._verdicts:
                fault = self.own_fault(node, value, path) or self._composed(node, value, path)
                self._verdicts[key] = value, fault
            if fault := self._verdicts[key][1]:
                return fault
        return None

    def own_fault(self, node: Node, value: Any, path: str = "#") -> str | None:
        """Leaves out the schemas that `node` applies to the same value."""
        if self._budget:
            size = len(str(value)) if isinstance(value, list | dict) else 0
            self._budget.spend(3 + size // 4 + len(node.required))
        if fault := next(_faults(node, value, self._budget), None):
            return f"{reprlib.repr(value)} at {path} {fault}"
        if isinstance(value, list):
            for index, item in enumerate(value):
                if fault := self.fault(node.at_index(index), item, pointer(path, index)):
                    return fault
        elif isinstance(value, dict):
            for key, item in value.items():
                if node.names and self.fault([node.names], key):
                    return f"the name {reprlib.repr(key)} at {path} breaks propertyNames"
                if fault := self.fault(node.at_key(key, self._budget), item, pointer(path, key)):
                    return fault
        return None

    def _composed(self, node: Node, value: Any, path: str) -> str | None:
        def fits(other: Node) -> bool:
            return self.fault([other], value, path) is None

        if not all(any(map(fits, union)) for union in node.any_of):
            fault = f"fits none of the alternatives at {node.path}"
        elif node.one_of and (count := sum(map(fits, node.one_of))) != 1:
            fault = f"fits {count} branches of oneOf at {node.path}"
        elif any(map(fits, node.excluded)):
            fault = f"is ruled out by {node.path}"
        else:
            return self.fault(node.all_of, value, path)
        return f"{reprlib.repr(value)} at {path} {fault}"


def _faults(node: Node, value: Any, budget: Budget | None) -> Iterator[str]:
    kind = type_of(value)
    if kind not in node.types:
        wanted = " or ".join(name for name in TYPES if name in node.types)
        yield f"is not of type {wanted}" if wanted else "is not allowed"
    if node.values is not None and identity(value) not in node.values:
        yield f"is not one of {reprlib.repr(list(node.values.values()))}"
    if kind in node.counts:
        least, most = node.counts[kind]
        if not least <= len(value) <= most:
            limit = f"at least {least}" if len(value) < least else f"at most {most}"
            yield f"has {len(value)} {_UNITS[kind]} and must have {limit}"
    if kind in ("integer", "number"):
        yield from _number_faults(node, value)
    elif kind == "string":
        broken = (pattern for pattern in node.patterns if not pattern.matches(value, budget))
        yield from (f"breaks the {pattern.subject}" for pattern in broken)
    elif kind == "array" and node.unique and len(set(map(identity, value))) < len(value):
        yield "repeats an item"
    elif kind == "object":
        yield from (f"lacks {key!r}" for key in node.required if key not in value)


def _number_faults(node: Node, value: Number) -> Iterator[str]:
    if not abs(value) < math.inf:
        yield "is not a finite number"
    for keyword, bound in node.bounds.items():
        if not _BOUNDS[keyword](value, bound):
            yield f"breaks {keyword} {bound}"
    if node.step and exact(value) % node.step:
        yield f"breaks multipleOf at {node.path}"
