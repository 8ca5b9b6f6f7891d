import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.core.checks import limits
from corral.core.checks.json_size import JsonCounter
from corral.core.errors import InvalidRequest

texts = st.text('"\\[]{},: aé\n', max_size=6)
documents = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts, inner, max_size=4),
)


def counted(content, cuts=()):
    counter, edges = JsonCounter("It"), [0, *sorted(cuts), len(content)]
    for start, end in itertools.pairwise(edges):
        counter.add(content[start:end])
    return counter


def holdings(value):
    """The values and the structures in it."""
    if not isinstance(value, dict | list):
        return 1, int(isinstance(value, str))
    inner = [holdings(item) for item in (value.values() if isinstance(value, dict) else value)]
    names = len(value) * isinstance(value, dict)
    return 1 + (sum(values for values, _ in inner) or 1), 1 + names + sum(n for _, n in inner)


@given(documents, st.booleans(), st.lists(st.integers(0, 60)))
def test_the_counts_are_the_parsers_wherever_the_blocks_are_cut(document, escaped, cuts):
    content = json.dumps(document, ensure_ascii=escaped).encode()
    for places in ([min(cut, len(content)) for cut in cuts], range(len(content))):
        counter = counted(content, places)
        assert (counter.values, counter.structures) == holdings(document)


@pytest.mark.parametrize("digits", ["QUJD", r"QU\/D", r"QU\u002BD", r"QUJD\n"])
def test_an_image_is_not_counted_as_text_until_it_turns_out_to_be_some(digits, monkeypatch):
    monkeypatch.setattr(limits, "JSON_TEXT_BYTES", 200_000)
    start = '{"url": "data:image/png;base64,' + digits * 100_000
    counted(f'{start}"}}'.encode())
    for ending in (" word", "😀", r"\ud83d\ude00"):
        with pytest.raises(InvalidRequest, match="of text"):
            counted(f'{start}{ending}"}}'.encode())
