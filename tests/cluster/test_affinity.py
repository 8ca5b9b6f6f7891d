from hypothesis import given
from hypothesis import strategies as st

from corral.cluster.affinity import Affinity, Candidate, Hint


def chat(*texts, model="m", **more):
    messages = [{"role": "user", "content": text} for text in texts]
    return Hint.of({"model": model, "messages": messages, **more})


def replica(name, running=0, loaded=True, stored=True):
    return Candidate(name, running, ["m"] * stored, {"m": 2} if loaded else {})


def test_the_longest_prefix_wins_until_its_replica_is_full():
    affinity = Affinity()
    affinity.remember(chat("rules", "one"), "a")
    affinity.remember(chat("rules", "two"), "b")
    follow_up = chat("rules", "one", "more")
    assert affinity.ranks(follow_up, [replica("a", 1), replica("b")])[0] == ["a"]
    assert affinity.ranks(follow_up, [replica("a", 2), replica("b")])[0] == ["b"]
    assert affinity.ranks(chat("other"), [replica("a"), replica("b")])[0] == ["a", "b"]


def test_a_loaded_model_goes_before_a_stored_one():
    replicas = [replica("a", loaded=False, stored=False), replica("b", loaded=False), replica("c")]
    assert Affinity().ranks(chat("a", model="M:latest"), replicas) == [["c"], ["b", "c"]]


def test_a_billing_stamp_does_not_change_the_route():
    one, two = (chat("a", system=f"x-anthropic-billing-header: cch={n};\nRules") for n in "12")
    assert one == two != chat("a")


@given(
    st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.booleans()), min_size=1, max_size=5),
    st.integers(0, 6),
)
def test_a_request_goes_only_where_its_model_is_if_it_is_anywhere(states, earlier):
    replicas = [replica(str(at), *state) for at, state in enumerate(states)]
    (affinity := Affinity()).remember(chat("a"), str(earlier))
    able = [each.id for each in replicas if each.stored] or [each.id for each in replicas]
    ranks = affinity.ranks(chat("a"), replicas)
    assert ranks[-1] == able
    assert all(set(rank) <= set(able) for rank in ranks)


def test_a_route_tells_nothing_of_another_callers_prompt():
    body = {"model": "m", "prompt": "a secret " * 99}
    others = [Hint.of(body, "b"), Hint.of(body | {"cache_salt": "s"}, "a")]
    others.append(Hint.of(body | {"options": {"cache_salt": "t"}}, "a"))
    assert Hint.of(body, "a") == Hint.of(body, "a")
    assert all(set(Hint.of(body, "a").prefixes).isdisjoint(hint.prefixes) for hint in others)
    assert Hint.of(body | {"cache": False}, "a").prefixes == ()
