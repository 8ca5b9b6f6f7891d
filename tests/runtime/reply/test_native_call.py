import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.core.types.syntax import Syntax
from corral.grammar import read_parameters
from corral.grammar.notations import lark
from corral.runtime.reply.native_call import NativeCall

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer", "maximum": 50},
        "tags": {"type": "array", "items": {"enum": ["a", "}"]}},
    },
    "required": ["count"],
}
EITHER = {"oneOf": [{"required": ["text"]}, {"required": ["count"]}]}
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.text(max_size=9) | st.none(),
        "count": st.integers(0, 99) | st.just("7"),
        "tags": st.lists(st.sampled_from(["a", "}", "b"]), max_size=2),
    },
)
GEMMA = Syntax('<|"|>', '<|"|>', '<|"|>')
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | st.text('a"\\\n{:,é', max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("abc_", min_size=1, max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("schema", [SCHEMA, EITHER])
@given(arguments=ARGUMENTS, size=st.integers(1, 9), indent=st.sampled_from([None, 1]))
def test_only_what_is_valid_is_passed_on_however_it_is_cut(schema, arguments, size, indent):
    parameters, text = read_parameters("f", schema), json.dumps(arguments, indent=indent)
    call = NativeCall(parameters)
    passed = "".join(call.feed(text[at : at + size]) for at in range(0, len(text), size))
    assert call.is_whole != call.is_faulty
    assert call.is_whole == (parameters.check(text) is None)
    if call.is_whole:
        assert passed == text
    else:
        assert json.loads((passed or "{") + "}") == call.kept
        assert all(parameters.takes(key, value) for key, value in call.kept.items())


def test_a_repeated_argument_is_a_fault_and_an_open_string_can_be_closed():
    call = NativeCall(read_parameters("f", SCHEMA))
    assert call.feed('{"count": 1, "count": 2}') == '{"count": 1'
    assert call.is_faulty
    call = NativeCall(read_parameters("f", SCHEMA))
    assert call.feed('{"text": "ab\\u00') + call.cut_short() == '{"text": "ab"'
    assert call.kept == {"text": "ab"}


@given(VALUES)
def test_values_without_escapes_are_written_admitted_and_read_back(value):
    text = GEMMA.write(value)
    assert json.loads(GEMMA.as_json(text)) == value
    binding = read_parameters("f", {"properties": {"a": {}}}).value("a", GEMMA, "", (",", "}"))
    assert lark.matches(binding.grammar, text + "}")
