"""A third party's schema, for a tool that is not strict."""

import collections
import json
import random

import pytest

from corral import InvalidRequest
from corral.grammar import read_parameters
from tests.grammar.generators import independent, schema_from, text_from


def holding(schema):
    return {"type": "object", "properties": {"x": schema}, "required": ["x"]}


def read(schema):
    return read_parameters("tool", schema, strict=False)


def takes(parameters, value):
    return parameters.check(json.dumps({"x": value})) is None


def texts_of(parameters, count=3):
    grammar = parameters.whole("", ()).grammar
    return list(filter(None, (text_from(grammar, seed) for seed in range(count))))


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
OVERLAPPING = [{"type": "object", "properties": {name: TEXT}} for name in "ab"]


@pytest.mark.parametrize(
    ("schema", "omitted", "valid", "invalid"),
    [
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "uniqueItems", ["a"], [1]),
        ({"oneOf": OVERLAPPING}, "oneOf", {"a": "", "b": 1}, 1),
        (TEXT | {"format": "regex", "maxLength": 2}, "format", "a+", "abc"),
        (TEXT | {"pattern": r"\bword\b"}, "pattern", "a word", 1),
        ({"type": "array", "items": WHOLE, "contains": {"const": 1}}, "contains", [1], ["a"]),
        (TEXT | {"enum": []}, "enum", "a", 1),
        (TEXT | {"minLength": "2", "maxLength": 3}, "minLength", "ab", "abcd"),
        (WHOLE | {"minimum": 5, "maximum": 1}, "maximum", 5, 4),
        ({"type": "int", "minimum": 1}, "type", 1, 0),
        (WHOLE | {"$ref": "https://schemas.invalid/a.json"}, "$ref", 1, "a"),
        (WHOLE | {"$ref": "#/$defs/missing"}, "$ref", 1, "a"),
        ({"type": "array", "items": "string"}, "#/properties/x/items", ["a"], "a"),
        (WHOLE | {"not": {"contains": TEXT, "type": "array"}}, "not", 1, "a"),
    ],
)
def test_only_what_cannot_be_enforced_is_left_out(schema, omitted, valid, invalid):
    with pytest.raises(InvalidRequest):
        read_parameters("tool", holding(schema))
    parameters = read(holding(schema))
    assert any(each.startswith(omitted) for each in parameters.omissions), parameters.omissions
    assert (takes(parameters, valid), takes(parameters, invalid)) == (True, False)
    assert parameters.check("{}")


def test_required_on_a_property_means_what_its_author_meant():
    properties = {"x": TEXT | {"required": True}, "y": TEXT | {"required": False}}
    parameters = read({"type": "object", "properties": properties})
    assert (parameters.omissions, list(parameters.required)) == ([], ["x"])


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"not": {}},
        {"enum": [1]},
        {"properties": ["x"], "required": "x"},
        holding({"$ref": "#"}),
        holding(False),
        {"anyOf": [TEXT, WHOLE]},
    ],
)
def test_a_tool_that_no_call_could_satisfy_can_still_be_called(schema):
    parameters = read(schema)
    assert parameters.omissions
    assert {type(json.loads(text)) for text in texts_of(parameters, 6)} == {dict}


def test_a_schema_too_large_to_enforce_keeps_its_upper_levels(monkeypatch):
    monkeypatch.setattr("corral.grammar.budget.STEPS", 20_000)
    wide = {f"p{at}": holding(holding({"maxLength": at, "pattern": f"^a{at}"})) for at in range(9)}
    deep = {f"q{at}": {"properties": wide} for at in range(20)}
    parameters = read({"properties": {"x": WHOLE} | deep})
    assert parameters.omissions[0].startswith("all but the type at")
    assert (takes(parameters, 1), takes(parameters, "a")) == (True, False)


def test_no_valid_call_is_ruled_out_and_each_looseness_is_named():
    tally, earlier = collections.Counter(), []
    for seed in range(100):
        inner = schema_from(seed, depth=1 + seed % 3, wild=True)
        schema = holding(inner) | {"$defs": inner.pop("$defs", {})}
        parameters, validator = read(schema), independent(schema)
        earlier += (own := texts_of(parameters))
        assert not any(map(parameters.check, own)), schema
        for text in earlier[-20:]:
            is_valid, is_taken = validator.is_valid(json.loads(text)), not parameters.check(text)
            assert is_taken == is_valid or (is_taken and parameters.omissions), (schema, text)
            tally[bool(parameters.omissions), is_valid] += 1
    assert min(tally.values()) > 10


def _slip(chance, value):
    """Puts something of the wrong kind in one place."""
    while isinstance(value, dict | list) and value:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], dict | list) and value[key]) or chance.random() < 0.3:
            value[key] = chance.choice(
                [True, False, None, [], {}, "", "text", -1, 0.5, ["a"], [{}]]
            )
            return
        value = value[key]


def test_no_slip_refuses_a_tool():
    for seed in range(150):
        schema = json.loads(json.dumps(holding(schema_from(seed, wild=True))))
        chance = random.Random(seed)
        for _ in range(3):
            _slip(chance, schema["properties"])
        parameters = read(schema)
        assert not any(map(parameters.check, texts_of(parameters, 1))), schema
