import pytest

import corral
from tests.support import gguf_files
from tests.support.helpers import SMOL

PROMPT = "The old lighthouse keeper climbed the stairs every night and looked out at the"


@pytest.fixture(scope="module")
def files(home, tmp_path_factory):
    base, folder = corral.pull(SMOL).path, tmp_path_factory.mktemp("adapters")
    return [gguf_files.adapter(base, folder / f"{name}.gguf", ord(name)) for name in "ab"]


def fingerprint(model, **options):
    reply = model.complete(PROMPT, temperature=0, logprobs=0, max_tokens=3, **options)
    return [(token.id, pytest.approx(token.logprob, abs=0.05)) for token in reply.tokens]


def test_scales_apply_and_no_state_passes_between_them(files):
    # Q8_0 rounds activations, which moves a logprob by up to 0.4 with the shape of the batch.
    exact = f"{SMOL}:F16"
    settings = [None, {}, {"a": 1}, {"b": 1}, {"a": -1, "b": 0.5}]
    with corral.load(exact, slots=1, adapters={files[0]: 1, files[1]: 0}) as model:
        cold = [fingerprint(model, adapters=scales, cache=False) for scales in settings]
        for at in (0, 1, 2, 2, 3, 0, 4, 1, 1, 3):
            assert fingerprint(model, adapters=settings[at]) == cold[at]
    default, off, first, second, mixed = cold
    with corral.load(exact, slots=1) as plain:
        assert off == fingerprint(plain, cache=False)
    assert default == first != off != second != first != mixed


def test_a_file_that_is_no_adapter_for_this_model_is_refused(home, tmp_path):
    base = corral.pull(SMOL).path
    foreign = gguf_files.adapter(base, tmp_path / "foreign.gguf", 0, "gemma3")
    for path in (base, foreign):
        with pytest.raises(corral.InvalidModel, match="not a LoRA adapter for llama"):
            corral.load(SMOL, adapters=[path])
    with pytest.raises(corral.ModelNotFound, match="missing"):
        corral.load(SMOL, adapters=[tmp_path / "missing.gguf"])
    with pytest.raises(corral.InvalidModel, match="not a projector"):
        corral.load(SMOL, projector=base)
