"""Regexes, choices and GBNF."""

import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral import InvalidRequest, Unsupported
from corral.core.types.request import Choices, Gbnf, Regex
from corral.grammar import bind
from corral.grammar.budget import Budget
from corral.grammar.notations import lark
from corral.grammar.regex.patterns import Pattern

ATOMS = st.sampled_from(["a", "b", "1", ".", r"\d", r"\W", "[^a]", r'[\d"-]', r"\\", "(?i:A)", "é"])
PLAIN = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+?", "?", "{2}", "{,2}"]))
    ),
    max_leaves=4,
)
PARTS = PLAIN | st.builds("(?{}{})".format, st.sampled_from("=!"), PLAIN) | st.just(r"\Z")
BRANCH = st.builds(
    "{}{}".format, st.sampled_from(["", "^"]), st.lists(PARTS, max_size=3).map("".join)
)


@settings(max_examples=80)
@given(
    st.lists(BRANCH, min_size=1, max_size=2).map("|".join),
    st.lists(st.text('ab1"\\\né٣', max_size=4), min_size=8, max_size=12),
)
def test_patterns_match_what_pythons_do(source, texts):
    for whole, reference in ((True, re.fullmatch), (False, re.search)):
        pattern, grammar = Pattern(source, "it", Budget(), whole=whole), lark.Lark(Budget())
        quoted = grammar.alone(pattern.terminal(grammar, quoted=True))
        for text in texts:
            expected = bool(reference(source, text, re.ASCII))
            assert pattern.matches(text) == expected, text
            assert lark.matches(quoted, lark.literal(text)[1:-1]) == expected, text


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"[[]a/b{x}", "[a/b{x}", "a/b"),
        ("[a&&b]", "&", "c"),
        (r"\u00e9\ud83d\ude00\x41", "é😀A", "éA"),
        (r"(?<year>\d+)[^]", "1\n", "1"),
        (r"[\w-.]+", "a-.", ","),
        (r"\p{Lu}\s", "É\xa0", "é "),
        ("(?s)a.", "a\n", "a"),
    ],
)
def test_spellings_that_dialects_disagree_on(source, good, bad):
    binding = bind(Regex(source))
    assert binding.check(good) is None
    assert "does not match" in binding.check(bad)


@settings(max_examples=300)
@given(st.text(r"a1\[]()^$?*{},|-<=!:pxu", max_size=8))
def test_any_regex_is_bound_or_refused(source):
    with contextlib.suppress(InvalidRequest):
        bind(Regex(source)).portable()


def test_choices_are_literal():
    options = ("a.b", 'say "/x/"\n\x7f', "a", "", "r0 T0")
    binding = bind(Choices(options))
    for text in (*options, "axb", "a."):
        assert lark.matches(binding.grammar, text) == (text in options)
        assert (binding.check(text) is None) == (text in options)


ARITHMETIC = """# Sums
root ::= term ( ws [-+] ws term )*
term ::= [0-9]{1,4} |
    "(" root ")"  # nested

ws ::= ( " " | "\\t" |
    "\\u00A0" )?
"""


@pytest.mark.parametrize("source", [ARITHMETIC, "\ufeff" + ARITHMETIC.replace("\n", "\r\n")])
def test_a_sound_gbnf_grammar_is_passed_on(source):
    assert bind(Gbnf(source)).grammar == source.removeprefix("\ufeff")


@pytest.mark.parametrize(
    ("constraint", "kind", "words"),
    [
        (Regex("(a"), InvalidRequest, "never closed"),
        (Regex("a{5,2}"), InvalidRequest, "contradictory"),
        (Regex("(?=a)b"), InvalidRequest, "no text can match"),
        (Regex(r"\p{Nope}"), InvalidRequest, "unknown Unicode property"),
        (Regex("(?<=a)b"), Unsupported, "lookbehind"),
        (Regex(r"\bword"), Unsupported, "word boundary"),
        (Regex("((?!ab).)*"), Unsupported, "inside a repetition"),
        (Regex("(((a{1,999}){1,999}){1,999}){1,999}"), InvalidRequest, "nested counts"),
        (Choices(()), InvalidRequest, "1 to 10,000"),
        (Gbnf('start ::= "a"'), InvalidRequest, "no rule named root"),
        (Gbnf("root ::= word"), InvalidRequest, "word is used but not defined"),
        (Gbnf('root ::= "a"\nmy_rule ::= "b"'), InvalidRequest, "line 2"),
        (Gbnf('root ::= "a'), InvalidRequest, "never closed"),
        (Gbnf('root ::= "a"{0,5000}'), InvalidRequest, "count above 2,000"),
        (Gbnf('root ::= ("a"{0,99}){99}'), InvalidRequest, "more than 2,000 times"),
        (Gbnf('root ::= "a"? root "b" | "c"'), InvalidRequest, "left recursion"),
        (Gbnf('root ::= "a" root'), InvalidRequest, "can never end"),
        (Gbnf('root ::= "a"\0'), InvalidRequest, "NUL"),
        (Gbnf("%llguidance {}\nstart: /(/"), InvalidRequest, "line 1"),
        (Gbnf("root ::= <[999999]>"), Unsupported, "by its id"),
    ],
)
def test_a_refusal_gives_the_cause(constraint, kind, words):
    with pytest.raises(InvalidRequest, match=f"^given: .*{words}") as caught:
        bind(constraint, parameter="given")
    assert (type(caught.value), caught.value.parameter) == (kind, "given")
