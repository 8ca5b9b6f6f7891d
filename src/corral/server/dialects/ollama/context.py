"""Ollama's `context`: a conversation that the client holds as token ids."""

from __future__ import annotations

import secrets
from dataclasses import replace

from corral.core.checks import notices
from corral.core.errors import ModelNotFound, Unavailable, Unsupported
from corral.core.types.messages import Message
from corral.core.types.request import Chat, Completion, Request
from corral.runtime.models.spec import Spec
from corral.runtime.runtime import Runtime

_LINGER_SECONDS = 2


def lingering(spec: Spec) -> Spec:
    """For a step that another follows at once."""
    seconds = max(spec.settings.keep_alive, _LINGER_SECONDS)
    return replace(spec, settings=spec.settings.model_copy(update={"keep_alive": seconds}))


async def resumed(runtime: Runtime, spec: Spec, context: list[int], chat: Chat) -> Completion:
    """`context`, then what the template puts between the end of a reply and the next one."""
    *system, question = chat.messages
    clash = Unsupported("context cannot go with images or think. Use /api/chat.", "context")
    if question.images:
        raise clash
    if chat.reasoning:
        notices.tolerate(clash, "field", "think cannot go with context. It was ignored.")
    so_far, mark = await runtime.tokens.detokenize(spec, context), secrets.token_hex(8)
    news = [message for message in system if message.text not in so_far]
    turns = (Message("user", ("Hello",)), Message("assistant", (mark,)), *news, question)
    rendered = await runtime.tokens.render(spec, Request(Chat(turns, reasoning=False)))
    rest = await runtime.tokens.tokenize(spec, rendered.text.partition(mark)[2], add_special=False)
    return Completion((*context, *rest))


async def after(runtime: Runtime, spec: Spec, prompt: Chat | Completion, reply: str) -> list[int]:
    """Empty for a prompt with images, which token ids cannot hold. Reasoning is left out."""
    plain = replace(prompt, reasoning=False) if isinstance(prompt, Chat) else prompt
    try:
        before = (await runtime.tokens.render(lingering(spec), Request(plain))).tokens
        written = await runtime.tokens.tokenize(spec, reply, add_special=False, parse_special=False)
    except (ModelNotFound, Unavailable):
        # A shutdown, a removal or a full queue should not fail a reply that is already written.
        return []
    return before + written if min(before) >= 0 else []
