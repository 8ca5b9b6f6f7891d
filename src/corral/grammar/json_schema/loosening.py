"""Reads a third party's schema generously: what cannot be enforced is left out, and listed.

Nobody can mend the schemas of an MCP server. The result admits all that the schema does, so a valid
call is never taken for a faulty one.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

from corral.core.errors import InvalidRequest
from corral.grammar.budget import Budget, Exhausted
from corral.grammar.json_schema.compiler import obstacles_in
from corral.grammar.json_schema.schema import TYPES, Keywords, Node, Reader, refuse_loops
from corral.grammar.notations import lark

# A schema that is too large as a whole is tried down to each of these depths.
_DEPTHS = (math.inf, 4, 2, 1)
_ROUNDS = 8
# Without the first, the second would apply to more than it should.
_DEPENDENTS = {
    "properties": ("additionalProperties", "unevaluatedProperties"),
    "patternProperties": ("additionalProperties", "unevaluatedProperties"),
    "prefixItems": ("items", "unevaluatedItems"),
}


def loosened(document: dict[str, Any]) -> tuple[Node, list[str]]:
    """A schema of objects that compiles, and each part of `document` that it lacks."""
    for depth in _DEPTHS:
        reader = _GenerousReader(document, depth)
        try:
            root = reader.read()
            if reader.loosen(root):
                return root, list(reader.omissions)
        except (InvalidRequest, RecursionError):
            continue
    return Node("#", frozenset({"object"})), ["the whole schema"]


class _GenerousReader(Reader):
    def __init__(self, document: dict[str, Any], depth: float) -> None:
        super().__init__(document, Budget())
        self.omissions: dict[str, None] = {}
        self._depth = depth
        self._loose: set[Node] = set()

    def read(self) -> Node:
        root, depth = self.node(self.document, "#"), 0
        while level := self.pending:
            self.pending, depth = [], depth + 1
            for schema, node in level:
                if depth > self._depth:
                    schema = {"type": schema.get("type")}
                    self._omit(node, f"all but the type at {node.path}")
                Keywords(self, self._readable(_mended(schema), node), node).read()
        refuse_loops(self.nodes.values())
        return root

    def node(self, schema: object, path: str) -> Node:
        if isinstance(schema, bool | dict):
            return super().node(schema, path)
        self._omit(anything := Node(path), f"{path}, which is no schema")
        return anything

    def loosen(self, root: Node) -> bool:
        """Whether it compiles in the end."""
        for _ in range(_ROUNDS):
            self._drop_negations()
            grammar, obstacles = obstacles_in((root,), lark.Lark(Budget()))
            if not obstacles:
                lark.accepted_by_engine(grammar)
                return True
            cleared: set[tuple[Node, str]] = set()
            for nodes, kind in obstacles:
                # One keyword can be behind several obstacles.
                if not any((node, kind) in cleared for node in nodes):
                    cleared |= {(node, kind) for node in self._clear(nodes, kind, root)}
            if not cleared:
                break
        return False

    def _omit(self, node: Node, what: str) -> None:
        self._loose.add(node)
        self.omissions[what] = None

    def _readable(self, schema: dict[str, Any], node: Node) -> dict[str, Any]:
        if self._can_read(schema):
            return schema
        kept: dict[str, Any] = {}
        # Of two that cannot go together, the later is left out.
        for keyword in sorted(schema, key=lambda k: (k.startswith("uneval"), k == "properties")):
            if self._can_read(kept | {keyword: schema[keyword]}):
                kept[keyword] = schema[keyword]
            else:
                self._omit(node, f"{keyword} at {node.path}")
        lost = (each for k in schema.keys() - kept.keys() for each in _DEPENDENTS.get(k, ()))
        return kept | dict.fromkeys(lost)

    def _can_read(self, schema: dict[str, Any]) -> bool:
        self.budget.spend(len(schema))
        trial = copy.copy(self)
        trial.nodes, trial.pending, trial.omissions, trial._loose = {}, [], {}, set()
        try:
            Keywords(trial, schema, Node("#")).read()
        except Exhausted:
            raise
        except InvalidRequest:
            return False
        return True

    def _clear(self, nodes: tuple[Node, ...], kind: str, root: Node) -> list[Node]:
        """Takes out the first keyword that may keep values of that kind from compiling, and
        returns those of `nodes` that had it."""
        for keyword in (*_SUSPECTS.get(kind, ()), "type"):
            if cleared := [node for node in nodes if _take_out(node, keyword, kind, root)]:
                for node in cleared:
                    self._omit(node, f"{_IN_WORDS.get(keyword, keyword)} at {node.path}")
                return cleared
        return []

    def _drop_negations(self) -> None:
        """A looser schema under `not` or `oneOf` would rule out more than it should."""
        parents: dict[Node, list[Node]] = {}
        for node in _reachable(self.nodes.values()):
            for child in _children(node):
                parents.setdefault(child, []).append(node)
        pending, seen = list(self._loose), set(self._loose)
        while pending:
            child = pending.pop()
            for parent in parents.get(child, ()):
                for keyword, branches in (("oneOf", parent.one_of), ("not", parent.excluded)):
                    if child in branches and _take_out(parent, keyword, "", None):
                        self._omit(parent, f"{keyword} at {parent.path}")
                if parent not in seen:
                    seen.add(parent)
                    pending.append(parent)


# By what the compiler was working on, in the order in which they are given up.
_SUSPECTS = {
    "rivals": ("oneOf", "not"),
    "string": ("length", "pattern"),
    "integer": ("multipleOf", "range"),
    "number": ("multipleOf", "range"),
    "array": ("uniqueItems", "length", "prefixItems"),
    "object": ("length", "propertyNames", "properties"),
    "value": ("oneOf", "not", "enum", "required"),
}
# Each of these stands for several keywords.
_IN_WORDS = {
    "length": "the limits on length",
    "range": "the range",
    "propertyNames": "the rules for names",
}


def _take_out(node: Node, keyword: str, kind: str, root: Node | None) -> bool:
    """Whether the node had it. The root must go on to be an object."""
    match keyword:
        case "oneOf" if node.one_of:
            node.any_of, node.one_of = [*node.any_of, node.one_of], []
        case "not" if node.excluded:
            node.excluded = []
        case "length" if kind in node.counts:
            del node.counts[kind]
        case "pattern" if node.patterns:
            node.patterns = []
        case "multipleOf" if node.step:
            node.step = None
        case "range" if node.bounds:
            node.bounds = {}
        case "uniqueItems" if node.unique:
            node.unique = False
        case "prefixItems" if node.prefix:
            node.prefix, node.items = [], None
        case "propertyNames" if node.names or node.patterned:
            node.names, node.patterned, node.additional = None, [], None
        case "properties" if node.properties:
            node.properties, node.additional = None, None
        case "enum" if node.values is not None:
            node.values = None
        case "required" if node.required:
            node.required = []
        case "type" if node is not root and len(node.types) < len(TYPES):
            node.types = frozenset(TYPES)
        case _:
            return False
    return True


def _mended(schema: dict[str, Any]) -> dict[str, Any]:
    """Draft 3 marks a required property on the property itself, and people still do."""
    mended = {k: v for k, v in schema.items() if not (k == "required" and isinstance(v, bool))}
    properties, required = mended.get("properties"), mended.get("required") or []
    if isinstance(properties, dict) and isinstance(required, list):
        own = (
            k for k, v in properties.items() if isinstance(v, dict) and v.get("required") is True
        )
        mended["required"] = [*required, *own]
    return mended


def _children(node: Node) -> Iterator[Node]:
    yield from (*node.in_place(), *node.prefix, *(node.properties or {}).values())
    yield from (value for _, value in node.patterned)
    yield from filter(None, (node.items, node.additional, node.names))


def _reachable(nodes: Iterable[Node]) -> list[Node]:
    """With those that stand for a condition, which no part of the document is."""
    found = dict.fromkeys(nodes)
    pending = list(found)
    while pending:
        new = [child for child in _children(pending.pop()) if child not in found]
        found.update(dict.fromkeys(new))
        pending += new
    return list(found)
