"""Grammars are run by llguidance alone here; `test_engine.py` runs them under a model."""

import collections
import contextlib
import datetime
import decimal
import enum
import ipaddress
import json
import math
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from corral import InvalidRequest, Unsupported
from corral.core.types.request import JsonSchema
from corral.engine.chat.tool_schemas import native_parameters
from corral.grammar import bind, read_parameters, schema_of
from corral.grammar.json_schema import formats
from corral.grammar.notations import lark
from tests.grammar.generators import independent, schema_from, text_from


def admits(schema, text):
    return lark.matches(bind(JsonSchema(schema)).grammar, text)


def texts_of(schema, count):
    grammar = bind(JsonSchema(schema)).grammar
    return [text for seed in range(count) if (text := text_from(grammar, seed)) is not None]


def test_every_text_of_a_grammar_is_valid_and_the_check_agrees_with_another_validator():
    tally, earlier = collections.Counter(), []
    for seed in range(250):
        schema = schema_from(seed, depth=1 + seed % 3, wild=True)
        try:
            binding = bind(JsonSchema(schema))
        except InvalidRequest:
            continue
        validator = independent(schema)
        for text in texts_of(schema, 3):
            assert validator.is_valid(json.loads(text)), (schema, text)
            earlier.append(text)
        for text in earlier[-30:]:
            valid = validator.is_valid(json.loads(text))
            assert (binding.check(text) is None) == valid, (schema, text)
            tally[valid] += 1
    assert min(tally[True], tally[False]) > 500


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Dog | None" = None


class Owner(BaseModel):
    """Has annotations of each kind."""

    name: str = Field(min_length=1, max_length=2000, examples=["Ada"], alias="full name")
    title: Colour = Field(Colour.RED, description="A property named like a keyword")
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=2)
    limit: float = Field(math.inf, json_schema_extra={"x-unit": "kg"})


@pytest.mark.parametrize(
    "typed",
    [
        Owner,
        Dog,
        Any,
        Cat | Dog | int | None,
        datetime.date,
        datetime.datetime,
        datetime.time,
        datetime.timedelta,
        pydantic.NaiveDatetime,
        uuid.UUID,
        pydantic.UUID4,
        pydantic.HttpUrl,
        pydantic.AnyUrl,
        pydantic.SecretStr,
        pydantic.IPvAnyAddress,
        ipaddress.IPv6Address,
        pathlib.Path,
        bytes,
        decimal.Decimal,
        pydantic.condecimal(gt=0, max_digits=5, decimal_places=2),
        pydantic.condecimal(max_digits=3),
        pydantic.confloat(gt=0, lt=1),
        pydantic.conint(multiple_of=7),
        pydantic.constr(pattern=r"^\d{3}-\w+$", max_length=9),
        tuple[int, str],
        tuple[int, ...],
        set[str],
        pydantic.conset(Colour, min_length=2),
        dict[str, list[int]],
        dict[int, bool],
        dict[Colour, int],
    ],
    ids=lambda typed: str(typed)[:40],
)
def test_what_the_grammar_of_a_python_type_allows_passes_pydantic(typed):
    texts = texts_of(schema_of(typed), 25)
    assert len(texts) > 15
    for text in texts:
        pydantic.TypeAdapter(typed).validate_json(text)


@pytest.mark.parametrize("name", sorted(formats.FORMATS))
def test_formats_yield_only_what_their_standard_allows(name):
    schema = {"type": "string", "format": name}
    texts = texts_of(schema, 12)
    assert texts
    for text in texts:
        assert independent(schema).is_valid(json.loads(text)), text


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


INTEGER = {"type": "integer"}
OLD_DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"


@pytest.mark.parametrize(
    ("schema", "allowed", "barred"),
    [
        ({}, ['{"a": [1, 2.5e3], "b":null}', '"\\n"'], ["[1,  2]", "{ }", " 1", "1\n", "[1,]"]),
        ({"type": "number"}, ["-0.5", "9" * 19], ["1" * 20, "0." + "1" * 16, "1e999", "01"]),
        (record("a", a=INTEGER), ['{"a": 1}'], ["{}", '{"a": 1, "b": 2}', '{"a": 1, "a": 1}']),
        (
            record(a=INTEGER) | {"additionalProperties": True},
            ['{"a": 1, "b": "x"}', '{"ab": "x"}'],
            ['{"a": 1, "a": "x"}', '{"\\u0061": "x"}'],
        ),
        (
            record(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 2, "maxProperties": 2},
            ['{"a": 1, "c": 1}', '{"b": 1, "c": 1}'],
            ['{"a": 1}', '{"a": 1, "b": 1, "c": 1}'],
        ),
        (
            {"allOf": [record("a", a=INTEGER), record("b", a={"minimum": 5}, b=INTEGER)]},
            ['{"a": 5, "b": 0}'],
            ['{"a": 4, "b": 0}', '{"a": 5}'],
        ),
        (
            record(a={}, b={}) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            ['{"a": 1}', '{"b": 1}'],
            ["{}", '{"a": 1, "b": 1}'],
        ),
        (
            {"anyOf": [{"const": {"a": 1}}, record("a", a={"type": "string"})]},
            ['{"a": 1}', '{"a": "x"}'],
            ['{"a": 2}'],
        ),
        ({"pattern": r"\d{2}"}, ['"a12b"', "7"], ['"a1b2"', '"١٢"']),
        ({"type": "string", "pattern": OLD_DECIMAL}, ['"-123.45"', '"7"'], ['""', '"."']),
        ({"type": "string", "maxLength": 2}, ['"é😀"', '"\\"\\n"'], ['"abc"']),
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
        ({"type": "string", "not": {"enum": ["a"]}}, ['"ab"'], ['"a"']),
        ({"type": "integer", "multipleOf": 7}, ["-14", "0", "700"], ["-15", "8"]),
        ({"type": "number", "multipleOf": 0.25}, ["-1.75", "2", "0.50"], ["0.3", "0.251"]),
        ({"items": {"enum": [1, 2]}, "uniqueItems": True}, ["[2, 1]", "[]"], ["[1, 1]"]),
        ({"minimum": 1, "exclusiveMinimum": True, "type": "integer"}, ["2"], ["1"]),
        ({"items": [INTEGER], "additionalItems": False}, ["[1]"], ['["a"]', "[1, 2]"]),
        ({"type": "STRING", "nullable": True, "enum": ["a"]}, ["null", '"a"'], ['"b"']),
        ({"allOf": [INTEGER], "nullable": True, "format": "int32"}, ["null", "1"], ['"1"']),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": INTEGER}}, ["1"], ["1.5"]),
        ({"$ref": "#n", "$defs": {"x": INTEGER | {"$anchor": "n"}}}, ["1"], ["1.5"]),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]"]),
        ({"x-guidance": {"whitespace_flexible": True}}, ["[1]"], ["[  1]"]),
    ],
)
def test_what_a_grammar_allows(schema, allowed, barred):
    assert [text for text in allowed + barred if admits(schema, text)] == allowed
    assert not any(map(bind(JsonSchema(schema)).check, allowed))


THOUSANDTHS = st.integers(-1200, 1200) | st.integers(-(10**7), 10**7)


@given(THOUSANDTHS, st.integers(2, 3000), st.booleans(), st.booleans(), st.lists(THOUSANDTHS))
def test_a_range_admits_exactly_its_numbers(low, width, exclusive, whole, others):
    unit, high = 1 if whole else 1000, low + width
    keywords = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    schema = dict(zip(keywords, (low / unit, high / unit), strict=True))
    schema["type"] = "integer" if whole else "number"
    for count in [low - 1, low, low + 1, high - 1, high, high + 1, round(high, -2), *others]:
        inside = low < count < high if exclusive else low <= count <= high
        assert admits(schema, str(count if whole else count / unit)) == inside, count


def test_texts_around_the_value_are_demanded_and_not_checked():
    binding = read_parameters("f", record("a", a=INTEGER)).whole(" ", ("}",))
    assert lark.matches(binding.grammar, ' {"a": 1}}')
    assert not lark.matches(binding.grammar, '{"a": 1}')
    assert binding.check('{\n  "a": 1.0,\n  "other": 2\n}') is None


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"a": [1, "x"]}', "'x' at #/a/1 is not of type integer"),
        ("{}", "lacks 'a'"),
        ('{"a": [1', "not JSON"),
        ('{"a": [NaN]}', "not JSON"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_the_check_says_what_is_wrong(text, fault):
    assert fault in bind(JsonSchema(record("a", a={"items": INTEGER}))).check(text)


def test_the_check_neither_backtracks_nor_follows_a_reference_twice():
    assert "pattern" in bind(JsonSchema({"pattern": "^(a+)+$"})).check(f'"{"a" * 5000}!"')
    links = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(50)}
    binding = bind(JsonSchema({"$ref": "#/$defs/0", "$defs": links | {"50": INTEGER}}))
    assert binding.check("1") is None


@pytest.mark.parametrize(
    ("inner", "kind", "words"),
    [
        ({"uniqueItems": True}, Unsupported, "uniqueItems at #/properties/a"),
        ({"contains": {}}, Unsupported, "contains at #/properties/a"),
        ({"format": "regex"}, Unsupported, "format regex at #/properties/a"),
        ({"pattern": r"(a)\1"}, Unsupported, "pattern at #/properties/a uses a backreference"),
        ({"minProperties": 3}, Unsupported, "minProperties at #/properties/a"),
        ({"type": "number", "multipleOf": 0.3}, Unsupported, "multipleOf 0.3 at #/properties/a"),
        ({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, Unsupported, "oneOf .*/a/oneOf/1"),
        ({"$ref": "other.json#/a"}, Unsupported, "is not fetched"),
        ({"$ref": "#/$defs/gone"}, InvalidRequest, "names nothing"),
        ({"anyOf": [{"$ref": "#/properties/a"}]}, InvalidRequest, "back to itself"),
        ({"$ref": "#"}, InvalidRequest, "contain itself without end"),
        ({"type": "text"}, InvalidRequest, "type at #/properties/a must be"),
        ({"required": True}, InvalidRequest, "required at #/properties/a must be"),
        ({"maxLength": "9"}, InvalidRequest, "maxLength at #/properties/a must be"),
        ({"minimum": math.nan}, InvalidRequest, "minimum at #/properties/a must be"),
        ({"enum": []}, InvalidRequest, "enum at #/properties/a must be"),
        ({"const": [math.inf]}, InvalidRequest, "not JSON"),
        ({"const": "\ud800"}, InvalidRequest, "lone surrogate"),
        ({"default": object()}, InvalidRequest, "not JSON"),
        ("string", InvalidRequest, "#/properties/a must be a schema"),
        ({"minimum": 2, "exclusiveMaximum": 2}, InvalidRequest, "contradict"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, InvalidRequest, "satisfy #/properties/a"),
        ({"type": "string", "format": "date", "maxLength": 5}, InvalidRequest, "#/properties/a"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(inner, kind, words):
    with pytest.raises(InvalidRequest, match=f"^response_format: .*{words}") as caught:
        bind(JsonSchema(record("a", a=inner)), parameter="response_format")
    assert (type(caught.value), caught.value.parameter) == (kind, "response_format")


KEYWORDS = st.sampled_from(
    """type enum const properties required items prefixItems additionalProperties anyOf oneOf
    allOf not if then $ref $defs pattern format minimum exclusiveMaximum multipleOf minItems
    maxLength uniqueItems nullable propertyNames patternProperties dependencies
    description""".split()  # noqa: SIM905
)
JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, 2, -1, 0.5, 1e308, "", "#", "(", "integer", "object"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=400)
@given(st.dictionaries(KEYWORDS, JUNK, max_size=4))
def test_junk_is_bound_or_refused(schema):
    native_parameters(schema)
    with contextlib.suppress(InvalidRequest):
        binding = bind(JsonSchema(schema))
        assert (text := text_from(binding.grammar, 0)) is None or binding.check(text) is None
        binding.portable()
