"""Reads a JSON Schema of any draft into one dialect, and refuses what is malformed.

Annotations and unknown keywords are dropped, as the standard asks. A `$ref` becomes a link to its
target, which is looked for in the same document only, so nothing can be fetched.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NoReturn
from urllib.parse import unquote

from corral.core.errors import InvalidRequest, Unsupported
from corral.grammar.budget import Budget
from corral.grammar.json_schema import formats
from corral.grammar.regex.patterns import Pattern

# The types are disjoint here: a "number" is one with a fraction.
TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_COUNTS = {"string": "Length", "array": "Items", "object": "Properties"}
_UNENFORCEABLE = ("contains", "$dynamicRef", "$recursiveRef")
_COMPOSING = ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies")
_UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}

Number = int | float


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One schema. `path` is where the document has it; `counts` holds (least, most) by type."""

    path: str
    types: frozenset[str] = frozenset(TYPES)
    values: dict[Hashable, Any] | None = None
    counts: dict[str, tuple[int, float]] = field(default_factory=dict)
    bounds: dict[str, Number] = field(default_factory=dict)
    step: Fraction | None = None
    patterns: list[Pattern] = field(default_factory=list)
    prefix: list[Node] = field(default_factory=list)
    items: Node | None = None
    unique: bool = False
    properties: dict[str, Node] | None = None
    patterned: list[tuple[Pattern, Node]] = field(default_factory=list)
    additional: Node | None = None
    names: Node | None = None
    required: list[str] = field(default_factory=list)
    all_of: list[Node] = field(default_factory=list)
    any_of: list[list[Node]] = field(default_factory=list)
    one_of: list[Node] = field(default_factory=list)
    excluded: list[Node] = field(default_factory=list)

    def at_key(self, key: str, budget: Budget | None) -> list[Node]:
        """The schemas that this one sets for a property's value."""
        found = [node for pattern, node in self.patterned if pattern.matches(key, budget)]
        if self.properties and key in self.properties:
            found.append(self.properties[key])
        return found or ([self.additional] if self.additional else [])

    def at_index(self, index: int) -> list[Node]:
        node = self.prefix[index] if index < len(self.prefix) else self.items
        return [node] if node else []

    def in_place(self) -> list[Node]:
        """The schemas that apply to the same value as this one."""
        branches = [branch for union in self.any_of for branch in union]
        return [*self.all_of, *branches, *self.one_of, *self.excluded]


def type_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean"}
    return names.get(type(value), "null")


def identity(value: Any) -> Hashable:
    """Equal for the values that JSON holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def exact(number: Number) -> Fraction:
    """The number as it was written, so that 0.3 is a multiple of 0.1."""
    return Fraction(repr(number))


def pointer(path: str, key: str | int) -> str:
    return f"{path}/{str(key)[:80].replace('~', '~0').replace('/', '~1')}"


def follow(document: Any, reference: str) -> Any:
    """What a reference of the form `#/a/b` names, or None."""
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(document, list) and key.isdecimal() and len(key) < 9:
            document = document[int(key)] if int(key) < len(document) else None
        else:
            document = document.get(key) if isinstance(document, dict) else None
    return document


def read(document: dict[str, Any], budget: Budget) -> Node:
    reader = Reader(document, budget)
    root = reader.node(document, "#")
    while reader.pending:
        Keywords(reader, *reader.pending.pop()).read()
    refuse_loops(reader.nodes.values())
    return root


def refuse_loops(nodes: Iterable[Node]) -> None:
    finished: set[Node] = set()
    for node in nodes:
        _refuse_loops(node, [], finished)


def _refuse_loops(node: Node, trail: list[Node], finished: set[Node]) -> None:
    if node in trail:
        raise InvalidRequest(f"$ref leads from {node.path} back to itself. Break the loop.")
    if node not in finished:
        for other in node.in_place():
            _refuse_loops(other, [*trail, node], finished)
        finished.add(node)


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


class Reader:
    def __init__(self, document: dict[str, Any], budget: Budget) -> None:
        self.document = document
        self.budget = budget
        self.nodes: dict[int, Node] = {}
        self.pending: list[tuple[dict[str, Any], Node]] = []
        self.patterns: dict[str, Pattern] = {}
        self.named: dict[str, Any] = {}
        for found in _objects(document):
            for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#")):
                if isinstance(name := found.get(keyword), str):
                    self.named.setdefault(prefix + name.removesuffix("#"), found)

    def node(self, schema: object, path: str) -> Node:
        self.budget.spend(25)
        if isinstance(schema, bool):
            return Node(path) if schema else Node(path, types=frozenset())
        if not isinstance(schema, dict):
            found = reprlib.repr(schema)
            raise InvalidRequest(f"{path} must be a schema (an object or a boolean), not {found}.")
        if id(schema) not in self.nodes:
            self.nodes[id(schema)] = Node(path)
            self.pending.append((schema, self.nodes[id(schema)]))
        return self.nodes[id(schema)]

    def target(self, reference: str, path: str) -> Node:
        address, _, fragment = reference.partition("#")
        subject = f"$ref {reference[:200]!r} at {path}"
        if address and address not in self.named:
            raise Unsupported(f"{subject} is outside the schema and is not fetched. Use $defs.")
        if fragment and not fragment.startswith("/"):
            found = self.named.get(f"#{fragment}")
        else:
            found = follow(self.named[address] if address else self.document, fragment)
        if found is None:
            raise InvalidRequest(f"{subject} names nothing in the schema. Define it.")
        return self.node(found, reference[:200])

    def pattern(self, source: str, subject: str) -> Pattern:
        if source not in self.patterns:
            self.patterns[source] = Pattern(source, subject, self.budget)
        return self.patterns[source]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is(kind: type) -> Callable[[object], bool]:
    return lambda value: isinstance(value, kind)


class Keywords:
    """Fills one node from its keywords."""

    def __init__(self, reader: Reader, schema: dict[str, Any], node: Node) -> None:
        self.reader = reader
        # Generated clients write null for a keyword that is not set.
        self.schema = {k: v for k, v in schema.items() if v is not None or k == "const"}
        self.node = node
        self.path = node.path

    def read(self) -> None:
        for keyword in _UNENFORCEABLE:
            if keyword in self.schema:
                self.refuse(keyword)
        for keyword, equivalent in _UNEVALUATED.items():
            if self.schema.get(keyword, True) is not True:
                if any(other in self.schema for other in _COMPOSING):
                    self.refuse(keyword)
                self.schema.setdefault(equivalent, self.schema[keyword])
        self.kinds()
        self.counts()
        self.numbers()
        self.strings()
        self.arrays()
        self.objects()
        self.compositions()
        self.conditions()
        if self.schema.get("nullable") is True:
            self.admit_null()

    def refuse(self, keyword: str) -> NoReturn:
        raise Unsupported(f"{keyword} at {self.path} cannot be enforced. Remove it.")

    def get(self, keyword: str, wanted: str, is_valid: Callable[[Any], object]) -> Any:
        value = self.schema.get(keyword)
        if value is not None and not is_valid(value):
            found = reprlib.repr(value)
            raise InvalidRequest(f"{keyword} at {self.path} must be {wanted}, not {found}.")
        return value

    def child(self, keyword: str) -> Node | None:
        schema = self.schema.get(keyword)
        return None if schema is None else self.reader.node(schema, pointer(self.path, keyword))

    def listed(self, keyword: str) -> list[Node]:
        path = pointer(self.path, keyword)
        schemas = self.get(keyword, "a list of schemas", _is(list)) or ()
        return [self.reader.node(one, pointer(path, at)) for at, one in enumerate(schemas)]

    def keyed(self, keyword: str) -> dict[str, Node]:
        path = pointer(self.path, keyword)
        schemas = self.get(keyword, "an object of schemas", _is(dict)) or {}
        return {key: self.reader.node(one, pointer(path, key)) for key, one in schemas.items()}

    def kinds(self) -> None:
        def names(value: object) -> list[Any]:
            given = value if isinstance(value, list) else [value]
            # Gemini's dialect writes them in capitals.
            return [name.lower() if isinstance(name, str) else None for name in given]

        wanted = f"one or more of {', '.join(TYPES)}"
        if given := self.get("type", wanted, lambda v: v and set(names(v)) <= set(TYPES)):
            self.node.types = frozenset(names(given) + ["integer"] * ("number" in names(given)))
        values = self.get("enum", "a list of one or more values", lambda v: v and _is(list)(v))
        if values:
            self.reader.budget.spend(len(values))
            self.node.values = {identity(value): value for value in values}
        if "const" in self.schema:
            key, others = identity(self.schema["const"]), self.node.values
            self.node.values = {key: self.schema["const"]} if not others or key in others else {}

    def ordered(self, low: str, high: str, *, strictly: bool = False) -> None:
        least, most = self.schema.get(low), self.schema.get(high)
        if least is not None and most is not None and (least >= most if strictly else least > most):
            raise InvalidRequest(
                f"{low} {least} and {high} {most} at {self.path} contradict each other."
                " Correct one of them."
            )

    def counts(self) -> None:
        for kind, noun in _COUNTS.items():
            least = self.get(f"min{noun}", "a whole number, 0 or more", _is_count)
            most = self.get(f"max{noun}", "a whole number, 0 or more", _is_count)
            if least or most is not None:
                self.ordered(f"min{noun}", f"max{noun}")
                self.node.counts[kind] = int(least or 0), math.inf if most is None else int(most)

    def numbers(self) -> None:
        for side, unbounded in (("Minimum", -math.inf), ("Maximum", math.inf)):
            inclusive, exclusive = side.lower(), f"exclusive{side}"
            # Draft 4 has a flag where later drafts have a number.
            if isinstance(self.schema.get(exclusive), bool) and self.schema.pop(exclusive):
                self.schema[exclusive] = self.schema.pop(inclusive, None)
            for keyword in (inclusive, exclusive):
                if self.schema.get(keyword) not in (None, unbounded):
                    self.node.bounds[keyword] = self.get(keyword, "a number", _is_number)
        for low in ("minimum", "exclusiveMinimum") if self.node.bounds else ():
            for high in ("maximum", "exclusiveMaximum"):
                self.ordered(low, high, strictly=(low, high) != ("minimum", "maximum"))
        if step := self.get("multipleOf", "a number above 0", lambda v: _is_number(v) and v > 0):
            self.node.step = exact(step)

    def strings(self) -> None:
        if source := self.get("pattern", "text", _is(str)):
            self.node.patterns.append(self.reader.pattern(source, f"pattern at {self.path}"))
        name = self.get("format", "text", _is(str))
        if name in formats.UNENFORCEABLE and "string" in self.node.types:
            self.refuse(f"format {name}")
        if name in formats.FORMATS:
            self.node.patterns.insert(0, formats.pattern_of(name))

    def arrays(self) -> None:
        old = isinstance(self.schema.get("items"), list)
        self.node.prefix = self.listed("items" if old else "prefixItems")
        self.node.items = self.child("additionalItems" if old else "items")
        self.node.unique = bool(self.get("uniqueItems", "true or false", _is(bool)))

    def objects(self) -> None:
        node = self.node
        if "properties" in self.schema:
            node.properties = self.keyed("properties")
        for source, value in self.keyed("patternProperties").items():
            subject = f"patternProperties at {self.path}"
            node.patterned.append((self.reader.pattern(source, subject), value))
        node.additional = self.child("additionalProperties")
        node.names = self.child("propertyNames")
        node.required = self.get("required", "a list of property names", _is_names) or []

    def compositions(self) -> None:
        node = self.node
        for keyword in ("anyOf", "oneOf"):
            self.get(keyword, "a list of one or more schemas", bool)
        if (reference := self.get("$ref", "text", _is(str))) is not None:
            node.all_of.append(self.reader.target(reference, self.path))
        node.all_of += self.listed("allOf")
        if branches := self.listed("anyOf"):
            node.any_of.append(branches)
        node.one_of = self.listed("oneOf")
        if self.are_distinct_constants(self.schema.get("oneOf", ())):
            node.any_of.append(node.one_of)
            node.one_of = []
        if negated := self.child("not"):
            node.excluded.append(negated)

    @staticmethod
    def are_distinct_constants(branches: list[Any]) -> bool:
        """The way to give each value of an enum a title. No pair of them needs comparing."""
        constants = [one for one in branches if isinstance(one, dict) and "const" in one]
        distinct = {identity(one["const"]) for one in constants if not one.get("nullable")}
        return 0 < len(distinct) == len(branches)

    def conditions(self) -> None:
        if condition := self.child("if"):
            then, otherwise = self.child("then"), self.child("else")
            holds = Node(self.path, all_of=[condition, then] if then else [condition])
            fails = Node(self.path, all_of=[otherwise] if otherwise else [], excluded=[condition])
            self.node.any_of.append([holds, fails])
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            for key, need in (self.get(keyword, "an object", _is(dict)) or {}).items():
                path = pointer(pointer(self.path, keyword), key)
                present = Node(path, frozenset({"object"}), required=[key])
                if _is_names(need):
                    present.required += need
                else:
                    present.all_of.append(self.reader.node(need, path))
                has_key = Node(path, frozenset({"object"}), required=[key])
                self.node.any_of.append([present, Node(path, excluded=[has_key])])

    def admit_null(self) -> None:
        """OpenAPI 3.0's way to say so."""
        node = self.node
        node.types |= {"null"}
        if node.values is not None:
            node.values[None] = None
        if node.in_place():
            rest = Node(self.path, all_of=node.all_of, any_of=node.any_of, one_of=node.one_of)
            rest.excluded = node.excluded
            node.all_of, node.one_of, node.excluded = [], [], []
            node.any_of = [[rest, Node(self.path, frozenset({"null"}))]]
