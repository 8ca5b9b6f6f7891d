"""What can be refused before a model is loaded."""

from __future__ import annotations

from corral.core import limits
from corral.core.errors import InvalidRequest, PromptTooLong
from corral.core.request import Chat, Request
from corral.core.units import format_bytes


def check_request(request: Request) -> None:
    prompt = request.prompt
    if isinstance(prompt, Chat):
        if not any(message.text or message.images for message in prompt.messages):
            raise InvalidRequest("The conversation is empty.", "messages")
        check_size(sum(len(message.text) for message in prompt.messages))
    else:
        if not prompt.prefix and not prompt.suffix:
            raise InvalidRequest("The prompt is empty.", "prompt")
        check_size(len(prompt.prefix))


def check_size(characters: int) -> None:
    if characters > limits.PROMPT_BYTES:
        raise PromptTooLong(
            f"The prompt is too long: {format_bytes(characters)} of text, where the limit for any "
            f"model is {format_bytes(limits.PROMPT_BYTES)}."
        )
