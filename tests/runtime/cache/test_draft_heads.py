"""Draft heads on the real engine: they draft, and they change nothing."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from PIL import Image

import corral
from corral.engine.hooks.build import Hooks
from tests.store.hub_server import serving_hub
from tests.support import draft_heads
from tests.support.gguf_files import edited
from tests.support.helpers import corral_cli, worker_of
from tests.support.tiny import layout_of, tiny_model, tiny_projector, write_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")

# The model's architecture, what makes the head, and its kind.
CASES = {
    "own MTP, hybrid": ("qwen35", draft_heads.with_mtp, "mtp"),
    "own MTP, latent": ("deepseek2", draft_heads.with_mtp, "mtp"),
    "MTP file": ("qwen35", draft_heads.mtp, "mtp"),
    "assistant": ("gemma4", draft_heads.assistant, "mtp"),
    "EAGLE-3": ("llama", draft_heads.eagle3, "eagle3"),
    "EAGLE-3, window": ("gpt-oss", draft_heads.eagle3, "eagle3"),
    "DFlash": ("qwen35", draft_heads.dflash, "dflash"),
    "DSpark": ("qwen3moe", draft_heads.dspark, "dspark"),
}
# With so few letters, a random head is often right.
LETTERS = "abcd"
# Two tokens whose logprobs are nearer than this may swap with the rounding.
TIE = 0.1
# Threads only slow down models this small.
load = partial(corral.load, threads=1, progress=False)


def with_head(folder, architecture, make):
    """A model's file, with its head inside it or beside it."""
    layout = layout_of(architecture)
    write = partial(write_model, letters=LETTERS)
    if make is draft_heads.with_mtp:
        return write(folder / "m.gguf", make(layout))
    write(folder / "mtp-m.gguf", make(layout), seed=1)
    return write(folder / "m.gguf", layout)


def prompts():
    """They share a long start. One goes on from another, and one is a start of another."""
    rng = random.Random(0)
    start, first, second, more = ("".join(rng.choices("UVWXYZ ", k=n)) for n in (700, 90, 90, 40))
    return [start + first, start + second, start + second + more, start[:500]]


def written(model, prompt, max_tokens=40, **options):
    return model.complete(prompt, temperature=0, max_tokens=max_tokens, **options)


def assert_same_text(reply, reference):
    """Up to the first place, if any, where the reference could have gone either way."""
    for letter, token in zip(reply.text, reference.tokens, strict=True):
        if letter != token.text:
            best, second = token.alternatives[:2]
            assert (letter, best.logprob - second.logprob < TIE) == (second.text, True)
            return


def drafted_by_head(model):
    """Tokens drafted and accepted, in replies too short for their text to repeat itself."""
    worker, background_loop = worker_of(model), model._async._handle.background_loop
    worker.process.allow_drafts(0, True)
    body = {"n_predict": 5, "temperature": 0, "id_slot": 0, "cache_prompt": False}
    calls = (worker.call("/completion", body | {"prompt": f"{n}"}) for n in range(100, 112))
    timings = [background_loop.block_on(call)["timings"] for call in calls]
    return [sum(t.get(key, 0) for t in timings) for key in ("draft_n", "draft_n_accepted")]


@pytest.mark.parametrize("case", CASES)
def test_a_head_drafts_and_changes_nothing(tmp_path, case):
    architecture, make, kind = CASES[case]
    path = with_head(tmp_path, architecture, make)
    with load(path, speculate=False) as model:
        plain = {p: written(model, p, logprobs=2, cache=False) for p in prompts()}
    assert len({reply.text for reply in plain.values()}) > 1
    with load(path, slots=2) as model:
        assert worker_of(model).plan.draft_head == kind
        for prompt, reference in plain.items():
            assert_same_text(written(model, prompt), reference)
        with ThreadPoolExecutor(4) as threads:
            replies = threads.map(lambda prompt: written(model, prompt), [*plain] * 2)
            for reply, reference in zip(replies, [*plain.values()] * 2, strict=True):
                assert_same_text(reply, reference)
        # Each of these takes back a few more tokens of what the slot holds.
        prompt, whole = next(iter(plain.items()))
        for cut in range(30, 22, -2):
            reply = written(model, prompt + whole.text[:cut], max_tokens=2)
            assert_same_text(reply, replace(whole, tokens=whole.tokens[cut : cut + 2]))
    # A new worker has the saved prompts, with a head or without, and no head has seen them.
    for speculate in (False, None):
        with load(path, slots=2, speculate=speculate) as model:
            restored = [written(model, prompt) for prompt in plain]
            assert restored[0].usage.cached_tokens > 200
            for reply, reference in zip(restored, plain.values(), strict=True):
                assert_same_text(reply, reference)
            counts = drafted_by_head(model)
            assert 0 < counts[1] < counts[0] if speculate is None else counts == [0, 0]


@pytest.mark.parametrize("case", ["own MTP, hybrid", "assistant"])
def test_logprobs_are_the_models_own(tmp_path, hooked, case):
    path, prompt = with_head(tmp_path, *CASES[case][:2]), prompts()[0]
    with load(path, speculate=False) as model:
        plain = written(model, prompt, logprobs=2)
    with load(path, slots=2) as model:
        assert worker_of(model).plan.draft_head
        drafted = written(model, prompt, logprobs=2)
    assert [(t.id, t.logprob, len(t.alternatives)) for t in drafted.tokens] == [
        (t.id, pytest.approx(t.logprob, abs=TIE), 2) for t in plain.tokens
    ]


def test_a_recurrent_model_drafts_only_alone(tmp_path, monkeypatch):
    """In a crowded batch the engine would lose the states by which it takes a draft back."""
    path, rng = with_head(tmp_path, "qwen35", draft_heads.with_mtp), random.Random(0)
    sizes = {"".join(rng.choices("UVWXYZ ", k=rng.randint(5, 60))): n for n in [8, 16, 24, 32] * 12}
    with load(path, speculate=False) as model:
        plain = [written(model, prompt, size, logprobs=2) for prompt, size in sizes.items()]
    with load(path, slots=6) as model, ThreadPoolExecutor(6) as threads:
        replies = threads.map(partial(written, model), sizes, sizes.values())
        for reply, reference in zip(replies, plain, strict=True):
            assert_same_text(reply, reference)
        # The engine goes on for a moment with a reply that was cut short.
        assert written(model, "UV", 2000, stop=list(LETTERS)).text == ""
        process, allowed = worker_of(model).process, []
        switch = process.allow_drafts
        monkeypatch.setattr(
            process, "allow_drafts", lambda *to: (switch(*to), allowed.append(to[1]))
        )
        written(model, "XY", 400)
    assert any(allowed)


def test_without_the_hooks_that_takes_few_slots(tmp_path, monkeypatch):
    monkeypatch.setattr(Hooks, "working", lambda self, engine: ())
    path = with_head(tmp_path, "qwen35", draft_heads.mtp)
    assert [corral.fit(path, slots=n).draft_head for n in (None, 3, 2)] == [None, None, "mtp"]
    with pytest.raises(corral.Unsupported, match="slots=2 or fewer"):
        load(path, draft=tmp_path / "mtp-m.gguf")


def dflash_for_images(model):
    head = draft_heads.dflash(model)
    return head._replace(keys=head.keys | {"rope.dimension_sections": [16, 0, 0, 0]})


@pytest.mark.parametrize(
    ("architecture", "make", "kind"),
    [
        ("qwen35", draft_heads.with_mtp, "mtp"),
        ("gemma4", draft_heads.assistant, "mtp"),
        ("gemma4", draft_heads.dflash, "dflash"),
        ("qwen35", dflash_for_images, "dflash"),
        # The engine would fail these requests.
        ("qwen35", draft_heads.dflash, None),
        ("llama", draft_heads.eagle3, None),
    ],
)
def test_a_head_follows_an_image_or_is_left_out(tmp_path, architecture, make, kind):
    path, projector = with_head(tmp_path, architecture, make), tiny_projector(tmp_path)
    Image.new("RGB", (64, 64), "red").save(image := tmp_path / "red.png")
    options = {"images": [image], "temperature": 0, "max_tokens": 12}
    with load(path, projector=projector) as model:
        assert worker_of(model).plan.draft_head == kind
        # A request for logprobs drafts nothing.
        assert_same_text(model.chat("Hi", **options), model.chat("Hi", logprobs=2, **options))


def test_a_repositorys_head_is_planned_pulled_and_used(tmp_path, monkeypatch):
    path = with_head(tmp_path, "gemma4", draft_heads.assistant)
    files = {"g-UD-Q4_K_XL.gguf": path, "MTP/g-Q4_0-MTP.gguf": tmp_path / "mtp-m.gguf"}
    with serving_hub(tmp_path, monkeypatch) as hub:
        hub.publish("a/b", {name: file.read_bytes() for name, file in files.items()})
        assert "a draft head (mtp)" in corral_cli("fit", "a/b").stdout
        with_it, without = (corral.fit("a/b", ctx=512, speculate=s) for s in (None, False))
        assert (with_it.draft_head, without.draft_head) == ("mtp", None)
        added = with_it.devices[0].weights_bytes - without.devices[0].weights_bytes
        assert added == pytest.approx((tmp_path / "mtp-m.gguf").stat().st_size, rel=0.1)
        # It reads the model's cache, in whatever type that has.
        with load("a/b", kv_type="q8_0") as model:
            assert drafted_by_head(model)[1] > 0


def test_the_setting_names_a_head_or_says_why_it_cannot(tmp_path):
    model, other = tiny_model(tmp_path, "llama"), tiny_model(tmp_path, "gemma3")
    head = write_model(tmp_path / "head.gguf", draft_heads.eagle3(layout_of("llama")))
    with load(model, draft=head) as loaded:
        assert drafted_by_head(loaded)[0]
    with pytest.raises(corral.InvalidSetting, match=r"cannot draft for .*beside gemma3"):
        load(other, draft=head)
    with pytest.raises(corral.InvalidModel, match=r"is a draft head.*`draft`"):
        load(head)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"numbers": {"gemma4-assistant.embedding_length_out": 96}}, "width 96, not 64"),
        # Only the engine finds this out.
        ({"without": ["blk.1.attn_q.weight"]}, "blk.1.attn_q.weight"),
    ],
)
def test_a_model_runs_without_a_head_that_cannot(tmp_path, caplog, change, reason):
    path, head = with_head(tmp_path, "gemma4", draft_heads.assistant), tmp_path / "mtp-m.gguf"
    edited(head, tmp_path / "edited", **change).replace(head)
    with load(path) as model:
        assert len(written(model, "Hello").text) == 40
        assert worker_of(model).plan.draft_head is None
    (warning,) = caplog.messages
    assert "runs without its draft head" in warning
    assert reason in warning
    with pytest.raises(corral.CorralError, match=reason):
        load(path, draft=head)


def test_a_head_that_is_half_downloaded_does_not_stop_its_model(tmp_path, caplog):
    path, head = with_head(tmp_path, "gemma4", draft_heads.assistant), tmp_path / "mtp-m.gguf"
    head.write_bytes(head.read_bytes()[:-999])
    assert corral.fit(path).draft_head is None
    with load(path) as model:
        assert len(written(model, "Hello").text) == 40
    assert "mtp-m.gguf is cut short" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_drafts_from_the_prompt_rest_while_they_cost_more_than_they_save(tmp_path, architecture):
    rng = random.Random(0)
    with load(write_model(tmp_path / "m.gguf", layout_of(architecture), letters="abcd")) as model:
        worker, background_loop = worker_of(model), model._async._handle.background_loop
        written(model, "ab")
        assert (worker.process.board.draft_price > 1) == (architecture == "qwen35")

        def drafted(price):
            worker.process.allow_drafts(0, True)
            worker.process.board.draft_price = price
            body = {"prompt": "".join(rng.choices("abcd", k=1500)), "id_slot": 0, "seed": 1}
            body |= {"n_predict": 300, "temperature": 100, "top_k": 4, "top_p": 1, "min_p": 0}
            body["logit_bias"] = [[token, 100] for token in model.tokenize("abcd")]
            return background_loop.block_on(worker.call("/completion", body))["timings"]["draft_n"]

        assert 0 < 4 * drafted(2) < drafted(0)
