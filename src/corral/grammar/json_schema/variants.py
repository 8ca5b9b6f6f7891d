"""Splits schemas that must all hold into variants without unions.

What a variant must not match (a `not`, or the other branches of a `oneOf`) is then turned into
plain conditions where that is possible, and refused where it is not.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from corral.core.errors import Unsupported
from corral.grammar.budget import Budget
from corral.grammar.json_schema.schema import TYPES, Node, identity, type_of
from corral.grammar.json_schema.validation import Validator


@dataclass(frozen=True, slots=True)
class Variant:
    """The values that meet the own keywords of each of `parts`, and match none of `rivals`."""

    parts: tuple[Node, ...]
    rivals: tuple[Node, ...]
    budget: Budget

    @property
    def path(self) -> str:
        return self.parts[-1].path if self.parts else "#"

    def types(self) -> list[str]:
        return [kind for kind in TYPES if all(kind in part.types for part in self.parts)]

    def counts(self, kind: str) -> tuple[int, float]:
        pairs = [(0, math.inf), *(part.counts[kind] for part in self.parts if kind in part.counts)]
        return max(least for least, _ in pairs), min(most for _, most in pairs)

    def bounds(self, side: str) -> list[tuple[int | float, bool]]:
        """Each `Minimum` or `Maximum`, and whether it is exclusive."""
        keywords = {side.lower(): False, f"exclusive{side}": True}
        found = (item for part in self.parts for item in part.bounds.items())
        return [(bound, keywords[keyword]) for keyword, bound in found if keyword in keywords]

    def required(self) -> list[str]:
        self.budget.spend(sum(len(part.required) for part in self.parts))
        return list(dict.fromkeys(key for part in self.parts for key in part.required))

    def declared(self) -> list[str]:
        keys = [key for part in self.parts for key in part.properties or ()]
        self.budget.spend(len(keys))
        return list(dict.fromkeys(keys + self.required()))

    def at_key(self, key: str) -> tuple[Node, ...]:
        self.budget.spend(len(self.parts))
        return tuple(node for part in self.parts for node in part.at_key(key, self.budget))

    def at_index(self, index: int) -> tuple[Node, ...]:
        self.budget.spend(len(self.parts))
        return tuple(node for part in self.parts for node in part.at_index(index))


@dataclass(slots=True)
class Distinction:
    """What keeps a variant's values from matching its rivals."""

    present: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    other_than: list[str] = field(default_factory=list)


class Variants:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._known: dict[tuple[Node, ...], list[Variant]] = {}
        self.validator = Validator(budget)

    def of(self, nodes: tuple[Node, ...]) -> list[Variant]:
        if nodes not in self._known:
            self._known[nodes] = list(self._split(nodes))
        return self._known[nodes]

    def _split(self, nodes: tuple[Node, ...]) -> Iterator[Variant]:
        # A choice is a list of (branch, the branches that must then fail).
        Choice = list[tuple[Node, list[Node]]]
        work: list[tuple[dict[Node, None], list[Node], list[Choice]]] = [
            ({}, [], [[(node, [])] for node in nodes])
        ]
        while work:
            parts, rivals, choices = work.pop()
            if not choices:
                yield Variant(tuple(parts), tuple(rivals), self._budget)
                continue
            for node, others in reversed(choices[0]):
                self._budget.spend(5 + (len(parts) + len(choices) + len(rivals) + len(others)) // 4)
                if node in parts:
                    work.append((parts, rivals + others, choices[1:]))
                    continue
                self._budget.spend(len(node.in_place()) + len(node.one_of) ** 2 // 8)
                more: list[Choice] = [[(one, [])] for one in node.all_of]
                more += ([(branch, []) for branch in union] for union in node.any_of)
                if one := node.one_of:
                    more.append([(one[at], one[:at] + one[at + 1 :]) for at in range(len(one))])
                rest = more + choices[1:]
                work.append((parts | {node: None}, rivals + others + node.excluded, rest))

    def listed(self, variant: Variant) -> list[Any] | None:
        """The values of a variant that has an `enum` or a `const`."""
        values = next((part.values for part in variant.parts if part.values is not None), None)
        return None if values is None else self.admitted(variant, values.values())

    def admitted(self, variant: Variant, values: Iterable[Any]) -> list[Any]:
        return [
            value
            for value in values
            if not any(self.validator.own_fault(part, value) for part in variant.parts)
            and all(self.validator.fault([rival], value) for rival in variant.rivals)
        ]

    def distinguish(self, variant: Variant, kind: str) -> Distinction | None:
        """None if the rivals leave no value of this type."""
        found = Distinction()
        kinds = {kind, "integer"} if kind == "number" else {kind}
        for rival in variant.rivals:
            for other in self.of((rival,)):
                self._budget.spend(10 + len(variant.parts) + len(other.parts))
                if kinds.isdisjoint(other.types()) or self._tell_apart(variant, other, kind, found):
                    continue
                if kind in other.types() and self._covers(other, variant, kind):
                    return None
                keyword = next(
                    (k for k in ("oneOf", "not", "if") if f"/{k}" in rival.path), "oneOf"
                )
                raise Unsupported(
                    f"{keyword} cannot be enforced: no type, constant or required property tells"
                    f" {variant.path} from {rival.path}. Add one, or use anyOf."
                )
        return found

    def _tell_apart(self, ours: Variant, theirs: Variant, kind: str, found: Distinction) -> bool:
        listed = next((part.values for part in theirs.parts if part.values is not None), None)
        if listed is not None:
            self._budget.spend(len(listed))
            kinds = {kind, "integer"} if kind == "number" else {kind}
            clashing = [value for value in listed.values() if type_of(value) in kinds]
            if kind == "string":
                found.other_than += clashing
            return kind == "string" or not clashing
        if kind in ("integer", "number"):
            return _is_below(ours, theirs) or _is_below(theirs, ours)
        (least, most), (their_least, their_most) = ours.counts(kind), theirs.counts(kind)
        if most < their_least or their_most < least:
            return True
        if kind == "array":
            return least > 0 and self._are_disjoint(ours.at_index(0), theirs.at_index(0))
        return kind == "object" and self._by_property(ours, theirs, found)

    def _by_property(self, ours: Variant, theirs: Variant, found: Distinction) -> bool:
        required, declared = set(ours.required()), ours.declared()
        # A discriminator with a default is not required, but Pydantic cannot do without it.
        for key in sorted(declared, key=lambda key: not self._is_constant(ours.at_key(key))):
            usable = key in required or self._is_constant(ours.at_key(key))
            if (
                usable
                and key not in found.absent
                and self._are_disjoint(ours.at_key(key), theirs.at_key(key))
            ):
                found.present.append(key)
                return True
        needed = required.union(found.present)
        spare = [key for key in theirs.required() if key not in needed]
        found.absent += sorted(spare, key=set(declared).__contains__)[:1]
        return bool(spare)

    def _is_constant(self, nodes: tuple[Node, ...]) -> bool:
        self._budget.spend(3)
        return all(any(part.values for part in one.parts) for one in self.of(nodes))

    def _are_disjoint(self, ours: tuple[Node, ...], theirs: tuple[Node, ...]) -> bool:
        self._budget.spend(3)
        return bool(theirs) and all(
            not variant.types() or self.listed(variant) == [] for variant in self.of(ours + theirs)
        )

    def _covers(self, theirs: Variant, ours: Variant, kind: str) -> bool:
        """Whether every value of ours of this type is certainly one of theirs."""
        if theirs.rivals:
            return False
        for part in theirs.parts:
            if part.values is not None or kind in part.counts:
                return False
            if kind == "object" and not self._covers_objects(part, ours):
                return False
            conditions = {
                "string": part.patterns,
                "array": part.prefix or part.items or part.unique,
                "integer": part.bounds or part.step,
                "number": part.bounds or part.step,
            }
            if conditions.get(kind):
                return False
        return True

    def _covers_objects(self, part: Node, ours: Variant) -> bool:
        if part.patterned or part.additional or part.names:
            return False
        for key, node in (part.properties or {}).items():
            for variant in self.of(ours.at_key(key)):
                values = self.listed(variant)
                if values is None or any(self.validator.fault([node], one) for one in values):
                    return False
        return set(part.required) <= set(ours.required())

    def finite(self, nodes: tuple[Node, ...]) -> list[Any] | None:
        """Every value of the schemas, if they list them."""
        found: dict[Hashable, Any] = {}
        for variant in self.of(nodes):
            values = self.listed(variant)
            if values is None and set(variant.types()) <= {"boolean", "null"}:
                values = self.admitted(variant, [True, False, None])
            if values is None:
                return None
            found |= {identity(value): value for value in values}
        return list(found.values())


def _is_below(lower: Variant, upper: Variant) -> bool:
    return any(
        top < bottom or (top == bottom and (open_top or open_bottom))
        for top, open_top in lower.bounds("Maximum")
        for bottom, open_bottom in upper.bounds("Minimum")
    )
