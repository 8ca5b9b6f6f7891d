"""Makes a tool's schema safe for the engine's chat route.

That route shows the schema to the model and builds a GBNF grammar from it, for every tool on every
request. It fails on boolean schemas, most references and large counts, stalls on contradictory
counts, misreads `allOf` and many patterns, and ignores most other keywords. What it ignores is
left in for the model to read; what would harm it is moved into the description.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from corral.core.checks import limits
from corral.grammar.binding import naming
from corral.grammar.document import CHARACTERS, NESTING, serialize
from corral.grammar.json_schema.schema import TYPES, follow

_Schema = dict[str, Any]

_NODES = 2000
_PROPERTIES = 128
_VALUES = 1000
# The engine makes a rule for each repetition, and refuses to make 2,000 at once.
_COUNT = 500
_REPETITIONS = 5000
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_LENGTHS = ("minLength", "maxLength")
_SHAPING = ("properties", "additionalProperties", "items", "prefixItems", "enum", "const")


def native_parameters(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A schema that is safe to send. Its grammar may admit arguments that are not valid.

    Raises `InvalidRequest` only for a schema beyond the bounds on size and depth.
    """
    with naming("tools"):
        return dict(json.loads(_rewritten(serialize(schema))))


@functools.lru_cache(2 * limits.TOOLS)
def _rewritten(document: str) -> str:
    rewriter = _Rewriter(json.loads(document))
    safe = rewriter.rewrite(rewriter.document, (id(rewriter.document),), 0)
    # Formats that write arguments one by one know only an object's properties.
    if safe.setdefault("type", "object") != "object" or safe.keys() & {"anyOf", "enum", "const"}:
        rewriter.describe(safe, "type", "anyOf", "enum", "const")
        safe["type"] = "object"
    safe.setdefault("properties", {})
    if not safe["properties"] and "properties" not in rewriter.document:
        safe.setdefault("additionalProperties", True)
    return json.dumps(safe)


def _is_whole(value: object, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


class _Rewriter:
    def __init__(self, document: _Schema) -> None:
        self.document = document
        self.nodes = _NODES
        self.repetitions = _REPETITIONS
        self.inlined = 0

    def describe(self, schema: _Schema, *keywords: str) -> None:
        """Takes keywords from the engine, and tells the model of them in words."""
        if moved := {keyword: schema.pop(keyword) for keyword in keywords if keyword in schema}:
            note = f"Must also satisfy: {json.dumps(moved, ensure_ascii=False)}"
            description = schema.get("description")
            schema["description"] = f"{description} {note}" if description else note

    def rewrite(self, given: object, trail: tuple[int, ...], depth: int) -> _Schema:
        """`trail` has the targets of the references that are being written out."""
        if not isinstance(given, dict):
            return {}
        schema = {k: v for k, v in given.items() if v is not None or k in ("const", "default")}
        for keyword in ("$defs", "definitions"):
            schema.pop(keyword, None)
        self.nodes -= 1
        if self.nodes < 0 or depth > NESTING // 2:
            return {"description": schema["description"]} if "description" in schema else {}
        if "$ref" in schema or "allOf" in schema:
            return self.inline(schema, trail, depth)
        self.kinds(schema)
        self.unions(schema, trail, depth)
        self.scalars(schema)
        self.arrays(schema, trail, depth)
        self.objects(schema, trail, depth)
        return schema

    def inline(self, schema: _Schema, trail: tuple[int, ...], depth: int) -> _Schema:
        """Few templates show `$defs` to the model, so each reference is written out in place."""
        if not (isinstance(parts := schema.get("allOf", []), list) and len(parts) <= _PROPERTIES):
            self.describe(schema, "allOf")
        parts = schema.pop("allOf", [])
        if "$ref" in schema:
            reference = schema.pop("$ref")
            local = isinstance(reference, str) and reference.partition("/")[0] == "#"
            target = follow(self.document, reference) if local else None
            if id(target) in trail or self.inlined > CHARACTERS:
                target = {"type": target.get("type")} if isinstance(target, dict) else None
            else:
                self.inlined += len(json.dumps(target))
                trail = (*trail, id(target))
            parts = [target, *parts]
        for part in parts:
            if not isinstance(part, dict):
                continue
            if "$ref" in part or "allOf" in part:
                part = self.rewrite(part, trail, depth + 1)
            self.merge(schema, part)
        return self.rewrite(schema, trail, depth + 1)

    def merge(self, schema: _Schema, part: _Schema) -> None:
        for keyword, value in part.items():
            own = schema.setdefault(keyword, value)
            if keyword == "properties" and isinstance(own, dict) and isinstance(value, dict):
                schema[keyword] = value | own
            elif keyword == "required" and own is not value and type(own) is type(value) is list:
                schema[keyword] = own + value

    def kinds(self, schema: _Schema) -> None:
        if "type" in schema:
            given = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
            names = list(dict.fromkeys(str(name).lower() for name in given))
            if schema.get("nullable") is True and "null" not in names:
                names.append("null")
            if names and set(names) <= set(TYPES):
                schema["type"] = names if len(names) > 1 else names[0]
            else:
                self.describe(schema, "type")
        values = schema.get("enum", [None])
        if not (isinstance(values, list) and 0 < len(values) <= _VALUES):
            self.describe(schema, "enum")

    def unions(self, schema: _Schema, trail: tuple[int, ...], depth: int) -> None:
        # The engine would follow the union alone, and lose the properties beside it.
        if any(keyword in schema for keyword in _SHAPING):
            self.describe(schema, "anyOf", "oneOf")
        if "oneOf" in schema:
            self.describe(schema, "anyOf")
            schema["anyOf"] = schema.pop("oneOf")
        if "anyOf" not in schema:
            return
        if isinstance(branches := schema["anyOf"], list) and 0 < len(branches) <= _PROPERTIES:
            schema["anyOf"] = [self.rewrite(branch, trail, depth + 1) for branch in branches]
        else:
            self.describe(schema, "anyOf")

    def counts(self, schema: _Schema, low: str, high: str) -> None:
        for keyword in (low, high):
            if _is_whole(schema.get(keyword, 0), 0, min(_COUNT, self.repetitions)):
                self.repetitions -= schema.get(keyword, 0)
            else:
                self.describe(schema, keyword)
        if schema.get(low, 0) > schema.get(high, _COUNT):
            self.describe(schema, low, high)

    def scalars(self, schema: _Schema) -> None:
        self.describe(schema, "pattern")
        self.counts(schema, *_LENGTHS)
        if not isinstance(schema.get("format", ""), str):
            self.describe(schema, "format")
        bounds = {keyword: schema[keyword] for keyword in _BOUNDS if keyword in schema}
        if not bounds or "integer" not in schema.get("type", ()):
            return
        if not all(_is_whole(bound, -(2**53), 2**53) for bound in bounds.values()):
            self.describe(schema, *_BOUNDS)
        else:
            low = bounds.get("minimum", bounds.get("exclusiveMinimum", -(2**54)) + 1)
            high = bounds.get("maximum", bounds.get("exclusiveMaximum", 2**54) - 1)
            if low > high:
                self.describe(schema, *_BOUNDS)

    def arrays(self, schema: _Schema, trail: tuple[int, ...], depth: int) -> None:
        self.counts(schema, "minItems", "maxItems")
        if "prefixItems" in schema:
            # The engine would apply `items` to every position.
            self.describe(schema, "items")
        for keyword in ("items", "prefixItems"):
            if isinstance(items := schema.get(keyword), list):
                schema[keyword] = [self.rewrite(item, trail, depth + 1) for item in items]
            elif items is not None:
                schema[keyword] = self.rewrite(items, trail, depth + 1)

    def objects(self, schema: _Schema, trail: tuple[int, ...], depth: int) -> None:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            self.describe(schema, "required")
        # Its grammar grows with the square of their number, and uses "*" for its own ends.
        if not isinstance(properties, dict) or len(properties) > _PROPERTIES or "*" in properties:
            self.describe(schema, "properties", "additionalProperties")
            properties = {}
        if properties:
            schema["properties"] = {
                key: self.rewrite(value, trail, depth + 1)
                for key, value in properties.items()
                if value is not False
            }
        additional = schema.get("additionalProperties", False)
        # To keep other names apart from these, it puts each of their letters in a class, unescaped.
        plain = all(key.isidentifier() and len(key) <= 64 for key in properties)
        if additional is not False and not plain:
            self.describe(schema, "additionalProperties")
        elif not isinstance(additional, bool):
            schema["additionalProperties"] = self.rewrite(additional, trail, depth + 1)
