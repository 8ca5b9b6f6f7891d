"""Choosing among a repository's files, by names in the patterns that publishers use."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.store.sources.gguf_files import (
    model_in_place,
    parts_of,
    pick_weights,
    tag_of,
    weights_among,
)


def named(tags):
    return [f"Model-30B-A3B-{tag}.gguf" for tag in tags.split()]


def picked(names, tag=None):
    return pick_weights(weights_among(names), tag)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("Q8_0 UD-Q4_K_M Q4_K_M Q4_0", "Q4_K_M"),
        ("BF16 Q8_0 MXFP4_MOE UD-IQ1_S UD-Q4_K_S UD-Q4_K_M UD-Q4_K_XL", "UD-Q4_K_M"),
        ("UD-IQ1_S UD-IQ2_M UD-Q3_K_XL UD-Q4_K_XL UD-Q6_K_XL", "UD-Q4_K_XL"),
        ("Q8_0 MXFP4_MOE", "MXFP4_MOE"),
        ("IQ2_M Q4_1 Q5_K_M", "Q4_1"),
        ("UD-IQ1_S UD-Q5_K_XL UD-Q8_K_XL", "UD-Q5_K_XL"),
        ("TQ1_0 UD-IQ1_S UD-IQ2_M UD-IQ3_S", "UD-IQ3_S"),
        ("F32 BF16 F16", "F16"),
        ("Q4_K_M-MTP Q8_0", "Q8_0"),
    ],
)
def test_the_default_has_about_four_bits(tags, expected):
    assert picked(named(tags)) == picked(named(tags)[::-1]) == named(expected)[0]


@pytest.mark.parametrize(
    ("tags", "tag", "expected"),
    [
        ("Q8_0 UD-Q4_K_M", "Q4_K_M", "UD-Q4_K_M"),
        ("UD-Q4_K_M Q4_K_M-imat Q4_K_M", "Q4_K_M", "Q4_K_M"),
        ("Q4_K_M UD-Q4_K_XL", "Q4_K_XL", "UD-Q4_K_XL"),
        ("Q4_K_XL UD-Q4_K_XL", "UD-Q4_K_XL", "UD-Q4_K_XL"),
        ("Q8_0 MXFP4_MOE", "MXFP4_MOE", "MXFP4_MOE"),
        ("Q8_0 MXFP4_MOE", "MXFP4", "MXFP4_MOE"),
        ("Q4_K_M i1-Q4_K_M", "i1-q4_k_m", "i1-Q4_K_M"),
        ("UD-Q4_K_XL-00001-of-00001", "Q4_K_XL", "UD-Q4_K_XL-00001-of-00001"),
        # Part of a word is another quantisation.
        ("Q4_K_M Q4_K_S", "Q4_K", None),
        ("BF16", "F16", None),
        ("TQ1_0", "Q1_0", None),
    ],
)
def test_a_tag_matches_whole_words(tags, tag, expected):
    assert picked(named(tags), tag) == (expected and named(expected)[0])


@pytest.mark.parametrize(
    ("others", "role", "expected"),
    [
        ("mmproj-F32 mmproj-BF16 mmproj-F16", "projector", "mmproj-F16"),
        ("mmproj-m-f16 mmproj-m-Q8_0", "projector", "mmproj-m-Q8_0"),
        ("mmproj-Q8_0 Q4_0/mmproj-F32 Q8_0/mmproj-Q4_0", "projector", "Q4_0/mmproj-F32"),
        ("mmproj-other-Q4_0 mmproj-m-F16", "projector", "mmproj-m-F16"),
        ("Q8_0/mmproj-F16", "projector", None),
        ("MTP/m-BF16-MTP MTP/m-Q4_0-MTP MTP/m-Q8_0-MTP", "draft", "MTP/m-Q4_0-MTP"),
        ("MTP/m-Q4_0-MTP mtp-m", "draft", "mtp-m"),
        ("eagle3-m-Q4_0 dflash-m-Q4_0 dspark-m-BF16", "draft", "dspark-m-BF16"),
        ("dspark-m-Q4_0 mtp-m-BF16 mtp-m-Q8_0", "draft", "mtp-m-Q8_0"),
        ("imatrix m-Q8_0 smtp-m", "draft", None),
    ],
)
def test_companions_are_the_nearest(others, role, expected):
    names = ["Q4_0/m-Q4_0.gguf", *(f"{name}.gguf" for name in others.split())]
    assert dict(parts_of(names[0], names, "a/b")).get(role) == (expected and f"{expected}.gguf")


@pytest.mark.parametrize(
    ("head", "is_taken"),
    [("mtp-eye.gguf", True), ("MTP/eye-Q8_0-MTP.gguf", True), ("mtp-other.gguf", False)],
)
def test_a_head_beside_a_local_file_must_bear_its_name(tmp_path, head, is_taken):
    (tmp_path / "MTP").mkdir()
    for name in ("eye-Q4_0.gguf", head):
        (tmp_path / name).touch()
    found = model_in_place(tmp_path / "eye-Q4_0.gguf").draft_head
    assert found == (tmp_path / head if is_taken else None)


WORDS = st.sampled_from(["m", "UD", "Q4_K_M", "q8_0", "MTP", "mtp", "eagle3", "mmproj", "(", "é"])
NAMES = st.builds(
    lambda folders, words: "/".join([*folders, "-".join(words)]) + ".gguf",
    st.lists(WORDS, max_size=2),
    st.lists(WORDS, max_size=4),
)


@given(st.lists(NAMES, max_size=8, unique=True))
def test_every_tag_on_offer_finds_its_file_and_no_file_has_two_roles(names):
    for name in weights_among(names):
        assert tag_of(picked(names, tag_of(name))) == tag_of(name)
        chosen = [file for _, file in parts_of(name, names, "a/b")]
        assert len(set(chosen)) == len(chosen)
