"""The JSON Schema of a Python type, written so that what fits it also passes Pydantic.

Pydantic's own schema lets a Decimal be any string, an `HttpUrl` have any scheme and a
`dict[int, ...]` have any key, and asks a set for distinct items though it merges equal ones.
"""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from corral.grammar.json_schema.formats import NAIVE_DATE_TIME
from corral.grammar.json_schema.numbers import PLACES
from corral.grammar.regex.regex_syntax import escape

_KEYS = {
    "int": r"^-?(0|[1-9]\d{0,18})$",
    "float": r"^-?(0|[1-9]\d{0,18})(\.\d{1,15})?$",
    "bool": "^(true|false)$",
}


def schema_of(typed: Any) -> dict[str, Any]:
    """Takes whatever `pydantic.TypeAdapter` takes, and raises what that raises."""
    return TypeAdapter(typed).json_schema(schema_generator=_ForGeneration)


class _ForGeneration(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        number: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is None and places is None:
            return number
        choices = range(min(digits or 0, PLACES) + 1) if places is None else [places]
        shapes: list[JsonSchemaValue] = []
        for count in choices:
            shapes.append({"multipleOf": float(f"1e-{min(count, PLACES)}")})
            if digits is not None:
                limit = 10 ** (digits - count)
                shapes[-1] |= {"exclusiveMinimum": -limit, "exclusiveMaximum": limit}
        return number | {"anyOf": shapes}

    def set_schema(self, schema: core_schema.SetSchema) -> JsonSchemaValue:
        return _with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: core_schema.FrozenSetSchema) -> JsonSchemaValue:
        return _with_repeats(super().frozenset_schema(schema))

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        found = super().dict_schema(schema)
        if pattern := _KEYS.get(schema.get("keys_schema", {}).get("type", "")):
            found["propertyNames"] = {"pattern": pattern}
        return found

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonSchemaValue:
        found = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            spelled = ("".join(map(escape, scheme)) for scheme in schemes)
            found["pattern"] = f"^({'|'.join(spelled)}):"
        return found

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        if schema.get("tz_constraint") == "naive":
            return {"type": "string", "pattern": f"^{NAIVE_DATE_TIME}$"}
        return super().datetime_schema(schema)


def _with_repeats(schema: JsonSchemaValue) -> JsonSchemaValue:
    """Repeats matter only where they could leave the set too small."""
    if schema.get("minItems", 0) <= 1:
        schema.pop("uniqueItems", None)
    return schema
