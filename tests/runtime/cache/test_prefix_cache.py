"""The prefix cache's index and accounts, with no engine."""

import concurrent.futures
import itertools
import random
import secrets
import stat

from hypothesis import given, settings
from hypothesis import strategies as st

from corral.runtime.cache.prefix_cache import PrefixCache
from corral.runtime.cache.prefixes import Kind, State, pack, shared

sequences = st.lists(st.sampled_from([1, 257, 65537, -5]), min_size=1, max_size=6)


def state(tokens, stops=None, scope="s"):
    return State(scope, pack(tokens), stops)


def put(cache, tokens, content=b"x" * 100, *, anchor=False, **fields):
    file = cache.folder.parents[1] / secrets.token_hex(8)
    file.write_bytes(content)
    cache.add(file, state(tokens, **fields), Kind(anchor))


def files(cache):
    return [path for path in cache.folder.iterdir() if not path.name.startswith("index.")]


def run(start):
    return list(range(start, start + 100))


@given(sequences, sequences)
def test_shared_length(left, right):
    alike = [count for count in range(len(left) + 1) if left[:count] == right[:count]]
    assert shared(pack(left), pack(right)) == max(alike)


def test_a_model_that_cannot_rewind_serves_only_from_its_checkpoints():
    held = state(range(100), stops=(40, 96))
    served = [held.serves(state([*range(common), -1, -1])) for common in (100, 99, 95, 39)]
    assert served == [100, 96, 40, 0]
    assert held.serves(state(range(200), scope="other")) == 0


@settings(max_examples=60)
@given(st.lists(sequences, max_size=10), sequences, st.sampled_from([None, ()]))
def test_the_index_finds_the_entry_that_serves_most(tmp_path_factory, stored, prompt, stops):
    cache, wanted = PrefixCache(tmp_path_factory.mktemp("cache"), 10**6), state([*prompt, 9])
    for tokens in stored:
        put(cache, tokens, anchor=True, stops=stops)
    best = max((state(tokens, stops).serves(wanted) for tokens in stored), default=0)
    assert max((entry.state.serves(wanted) for entry in cache.near(wanted)), default=0) == best


def test_the_least_recently_used_entry_goes_and_all_is_private(tmp_path):
    cache = PrefixCache(tmp_path, 250)
    put(cache, run(0))
    put(cache, run(1000))
    (oldest,) = [e for e in cache.near(state(run(0))) if e.state == state(run(0))]
    assert cache.lend(oldest, tmp_path / "lent")
    put(cache, run(2000))
    put(cache, run(3000), b"x" * 300)
    assert len(files(cache)) == 2
    assert oldest.name in [path.name for path in files(cache)]
    assert not any(
        stat.S_IMODE(p.stat().st_mode) & 0o077 for p in [cache.folder, *cache.folder.iterdir()]
    )


def test_a_conversation_replaces_its_own_last_save_but_no_anchor(tmp_path):
    cache = PrefixCache(tmp_path, 10**6)
    put(cache, range(100), anchor=True)
    for length in (200, 300, 400):
        put(cache, range(length))
    assert len(files(cache)) == 2


def test_the_last_two_turns_of_a_conversation_are_kept(tmp_path):
    cache = PrefixCache(tmp_path, 10**6)
    for length in (100, 200, 300, 400):
        put(cache, range(length), anchor=Kind.TURN, stops=())
    edits = [state([*range(length), -1]) for length in (450, 350, 250)]
    served = [max(entry.state.serves(edit) for entry in cache.near(edit)) for edit in edits]
    assert served == [400, 300, 0]


def test_a_damaged_index_is_a_miss_and_then_starts_afresh(tmp_path):
    cache = PrefixCache(tmp_path, 10**6)
    put(cache, run(0))
    (cache.folder / "index.sqlite").write_bytes(b"rubbish" * 999)
    assert cache.near(state(run(0))) == []
    put(cache, run(0))
    assert len(cache.near(state(run(0)))) == len(files(cache)) == 1


def churn(home, seed):
    cache, rng, lent = PrefixCache(home, 500), random.Random(seed), 0
    for turn in range(40):
        start = rng.randrange(10) * 1000
        put(cache, run(start), pack(run(start))[:100])
        for number, entry in enumerate(cache.near(state(run(start)))):
            if cache.lend(entry, target := home / f"{seed}-{turn}-{number}"):
                assert target.read_bytes() == entry.state.tokens[:100]
                lent += 1
    return lent


def test_separate_connections_share_a_cache(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert min(threads.map(churn, itertools.repeat(tmp_path), range(4))) > 0
    assert 0 < len(files(PrefixCache(tmp_path, 500))) <= 5


def test_a_lowered_size_trims_the_oldest_entries(tmp_path):
    for start in range(4):
        put(PrefixCache(tmp_path, 1000), run(start))
    (cache := PrefixCache(tmp_path, 250)).trim()
    assert len(files(cache)) == 2
    assert any(entry.state == state(run(3)) for entry in cache.near(state(run(3))))
    PrefixCache(tmp_path, 0).trim()
    assert not files(cache)
