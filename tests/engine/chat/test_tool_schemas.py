import copy

import pytest

from corral import InvalidRequest
from corral.engine.chat.tool_schemas import native_parameters


def tool(argument):
    return {"type": "object", "properties": {"a": argument}, "required": ["a"]}


@pytest.mark.parametrize(
    "argument",
    [
        {"type": "string", "description": "A path", "default": None},
        {"type": "array", "items": {"enum": ["x", "y"]}, "maxItems": 5},
        {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        {"type": "string", "enum": ["x"]},
        {"type": "integer", "minimum": 100},
        {"type": "integer", "multipleOf": 5},
        {"type": "number", "maximum": 0.5},
        {"type": "string", "format": "date"},
        {"type": "array", "uniqueItems": True},
        {"type": "object", "required": ["b"]},
        {"required": ["b"]},
        {"type": "integer", "enum": [1, True]},
    ],
)
def test_what_is_harmless_is_kept(argument):
    assert native_parameters(tool(argument)) == tool(argument)


@pytest.mark.parametrize(
    ("harmful", "words"),
    [
        ({"pattern": "^a{5,2}$"}, '"pattern": "^a{5,2}$"'),
        ({"maxLength": 2000}, '"maxLength": 2000'),
        ({"minItems": 5, "maxItems": 2}, '"minItems": 5, "maxItems": 2'),
    ],
)
def test_what_is_harmful_moves_into_the_description(harmful, words):
    safe = native_parameters(tool({"description": "An id.", **harmful}))
    assert safe == tool({"description": f"An id. Must also satisfy: {{{words}}}"})


def test_references_are_written_out_and_nothing_is_shared_with_the_caller():
    schema = tool({"allOf": [{"$ref": "#/$defs/n"}], "description": "How many"})
    schema["$defs"] = {"n": {"type": "integer", "description": "A number"}}
    untouched = copy.deepcopy(schema)
    native_parameters(schema)["properties"].clear()
    assert native_parameters(schema) == tool({"type": "integer", "description": "How many"})
    assert schema == untouched


def test_recursion_and_doubling_are_cut_short():
    assert native_parameters(tool({"$ref": "#"})) == tool({"type": "object"})
    links = {str(n): {"prefixItems": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    safe = native_parameters(tool({"$ref": "#/$defs/0"}) | {"$defs": links})
    assert len(str(safe)) < 100_000


def test_a_schema_that_holds_itself_is_refused():
    schema = tool({})
    schema["properties"]["a"] = schema
    with pytest.raises(InvalidRequest, match=r"tools: .* nested"):
        native_parameters(schema)
