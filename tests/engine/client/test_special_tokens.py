"""A text that is tokenized in parts must give what the engine makes of it whole."""

import asyncio
import random

import pytest

import corral
from corral.core.checks import limits
from corral.engine.client import special_tokens
from corral.engine.client.worker import Worker
from tests.support.helpers import worker_of
from tests.support.tiny import CHATML, tiny_model


def on_worker(model, work):
    return model._async._handle.background_loop.block_on(work(worker_of(model)))


def whole(text, **options):
    async def ask(worker):
        return (await worker.call("/tokenize", {"content": text, **options}))["tokens"]

    return ask


@pytest.fixture
def sent(monkeypatch):
    """The texts that go to the engine's tokenizer."""
    texts, call = [], Worker.call

    async def noted(self, path, body=None, *arguments, **options):
        if path == "/tokenize":
            texts.append(str(body["content"]))
        return await call(self, path, body, *arguments, **options)

    monkeypatch.setattr(Worker, "call", noted)
    return texts


@pytest.mark.parametrize("kind", ["bpe", "user-defined"])
def test_parts_tokenize_like_the_whole(smol, tmp_path, monkeypatch, sent, kind):
    monkeypatch.setattr(special_tokens, "_PER_PART", 7)
    marks = ["<|im_end|>", "<|im_start|>", "[SEP]", "[MASK]", "<think>", "</think>"]
    pieces, rng = [*marks, "<|im_", "<", " ", "  ", "\n", "word", "é", "'s"], random.Random(0)
    tiny = tiny_model(tmp_path, "llama", layers=1, template=CHATML + "{# <think></think> #}")
    model = smol if kind == "bpe" else corral.load(tiny)
    try:
        for add, parse in [(True, True), (False, True), (True, False)]:
            text = "".join(rng.choices(pieces, k=500))
            options = {"add_special": add, "parse_special": parse}
            sent.clear()
            found = on_worker(model, lambda w, t=text, o=options: w.tokenizer.encode(t, **o))
            assert (max(map(len, sent)) < len(text) / 3) == (parse or kind == "user-defined")
            assert found == on_worker(model, whole(text, **options))
    finally:
        if model is not smol:
            model.close()


def test_the_engines_work_is_linear_and_ends_with_its_caller(smol, sent):
    text = "<|im_end|>" * 2 * limits.SPECIAL_TOKENS
    assert smol.tokenize(text) == smol.tokenize("<|im_end|>") * 2 * limits.SPECIAL_TOKENS
    assert max(map(len, sent)) < 6000
    assert sum(map(len, sent)) < 1.01 * len(text)

    async def leave(worker):
        task = asyncio.create_task(worker.tokenizer.encode(text, parse_special=True))
        while len(sent) < 3:
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    sent.clear()
    on_worker(smol, leave)
    assert len(sent) == 3
