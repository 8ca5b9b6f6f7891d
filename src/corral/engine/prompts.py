"""From a conversation or raw text to the tokens that the engine reads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from corral.core.errors import Unsupported
from corral.core.messages import Message
from corral.core.request import Chat, Completion
from corral.engine.worker import Worker


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]


class Prompter:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def chat(self, chat: Chat) -> Prompt:
        worker, files = self._worker, self._worker.launch.files
        if not files.template and "tokenizer.chat_template" not in files.header.metadata:
            # The engine would silently use ChatML.
            raise Unsupported(
                "This model has no chat template. Use a raw completion, or set `template`."
            )
        body = {"messages": worker.vocabulary.defuse([_message(m) for m in chat.messages])}
        answer = await worker.call("/apply-template", body, blame="The chat template refused")
        pieces = worker.vocabulary.pieces(answer["prompt"])
        return Prompt(await worker.tokenize(pieces, add_special=True, parse_special=True))

    async def completion(self, completion: Completion) -> Prompt:
        if isinstance(completion.prefix, str):
            text = completion.prefix
            return Prompt(await self._worker.tokenize(text, add_special=True, parse_special=True))
        self._worker.vocabulary.check(completion.prefix, "prompt")
        return Prompt(list(completion.prefix))


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "content": message.text}
