from hypothesis import given, settings
from hypothesis import strategies as st

from corral.runtime.reply.stops import StopMatcher


def slowly(text, stops):
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            longest = max(hits, key=len)
            return text[: end - len(longest)], longest
    return text, None


@settings(max_examples=500)
@given(st.lists(st.text("abé", max_size=4)), st.lists(st.text("abé", min_size=1, max_size=4)))
def test_where_the_pieces_are_cut_does_not_matter(pieces, stops):
    matcher, shown = StopMatcher(stops), ""
    for piece in pieces:
        shown += matcher.feed(piece)
        if matcher.matched:
            break
    assert (shown + matcher.flush(), matcher.matched) == slowly("".join(pieces), stops)


def test_only_a_possible_start_is_held_back():
    matcher = StopMatcher(["END"])
    assert [matcher.feed(piece) for piece in ("The E", "N", "ergy")] == ["The ", "", "ENergy"]
