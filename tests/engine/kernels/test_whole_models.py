"""Whole models on Corral's kernels and on llama.cpp's, against the same weights as floats."""

import random
import string

import numpy as np
import pytest

import corral
from tests.engine.kernels.test_kernels import has_own_kernels
from tests.support.gguf_files import rounded
from tests.support.helpers import worker_of
from tests.support.tiny import layout_of, write_model

pytestmark = [has_own_kernels, pytest.mark.usefixtures("own_home")]
TEXT = "".join(random.Random(0).choices(string.ascii_lowercase, k=250))


def logprobs(path, *, own_kernels):
    with corral.load(path, progress=False, threads=2) as model:
        assert bool(worker_of(model).engine.own_kernels) == own_kernels
        reply = model.complete(TEXT, max_tokens=1, prompt_logprobs=1, cache=False)
    return np.array([token.logprob for token in reply.prompt_tokens[1:]])


@pytest.mark.parametrize("kind", ["gpt-oss", "qwen35"])
def test_ours_are_as_near_to_floats_as_llama_cpps(tmp_path, monkeypatch, kind):
    """Both round their inputs to bytes, each in its own way. Where that turns a router's near tie,
    a token is far off with either, so the worst ones say nothing."""
    model = write_model(tmp_path / "model.gguf", layout_of(kind, width=256))
    packed = rounded(model, tmp_path / "packed.gguf", as_floats=False)
    ours = logprobs(packed, own_kernels=True)
    monkeypatch.setenv("CORRAL_NATIVE", "0")
    theirs = logprobs(packed, own_kernels=False)
    exact = logprobs(rounded(model, tmp_path / "floats.gguf", as_floats=True), own_kernels=False)
    errors = [np.quantile(abs(found - exact), [0.5, 0.8]) for found in (ours, theirs)]
    assert (errors[0] < 1.4 * errors[1]).all()
