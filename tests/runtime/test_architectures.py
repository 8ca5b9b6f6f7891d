"""Each architecture chats, and what it takes from a cache changes nothing."""

import random

import pytest

import corral
from tests.support.tiny import ARCHITECTURES, tiny_model

pytestmark = pytest.mark.usefixtures("own_home", "free_moves")


def said(role, seed, size):
    return {"role": role, "content": "".join(random.Random(seed).choices("ABCDEF ", k=size))}


def answer(model, messages, **options):
    return model.chat(messages, temperature=0, max_tokens=8, logprobs=0, **options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cached_equals_cold(tmp_path, architecture):
    path, system = tiny_model(tmp_path, architecture), said("system", 0, 400)
    first = [system, said("user", 1, 100)]
    with corral.load(path, threads=1) as model:
        longer = [*first, {"role": "assistant", "content": answer(model, first).text}]
        chats = [[*longer, said("user", 2, 50)], [system, said("user", 3, 100)]]
        replies = [answer(model, chat) for chat in chats]
    # After a restart, the start of this one comes from the disk.
    chats.append([system, said("user", 4, 100)])
    with corral.load(path, threads=1) as model:
        replies.append(answer(model, chats[-1]))
        colds = [answer(model, chat, cache=False) for chat in chats]
    for reply, cold in zip(replies, colds, strict=True):
        assert (reply.usage.cached_tokens >= 400, cold.usage.cached_tokens) == (True, 0)
        assert [(t.id, t.logprob) for t in reply.tokens] == [
            (t.id, pytest.approx(t.logprob, abs=0.1)) for t in cold.tokens
        ]
    # The comparison means something only if the middle of a prompt moves the logprobs.
    assert colds[1].tokens[0].logprob != colds[2].tokens[0].logprob
