"""From a conversation or raw text to the tokens that the engine reads."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from corral.core.errors import Unsupported
from corral.core.types.messages import without_images
from corral.core.types.request import Chat, Completion
from corral.engine.chat.template import Template
from corral.engine.client import overlong
from corral.engine.client.tokenizer import Place
from corral.engine.client.worker import Worker

_DROPS_IMAGES = "This model's chat template drops images in that role."


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    """An image stands here as negative numbers made from its digest, one for each of its tokens."""
    text: str = ""
    images: tuple[bytes, ...] = ()
    body: dict[str, Any] | None = None
    """The conversation that it was rendered from, if any."""
    parsed: bool = False
    """Whether the request goes to the chat route, whose parser finds reasoning and tool calls."""
    ends: frozenset[int] = frozenset()
    """Tokens that end the answer, though more markup may follow before the engine stops."""

    @property
    def field(self) -> Any:
        """The prompt as the engine's completion route takes it."""
        if not self.images:
            return self.tokens
        images = [base64.b64encode(image).decode() for image in self.images]
        return {"prompt_string": self.text, "multimodal_data": images}


class Prompter:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.template = Template(worker)

    async def turn(self, chat: Chat, *, closed: bool = False) -> Prompt:
        """For the assistant's whole turn, parsed by the engine. `closed` ends its reasoning."""
        chat = await self._with_shown_images(chat)
        body, text = await self.template.for_turn(chat, closed=closed)
        if images := _images(chat):
            return Prompt(
                await self._with_images(text, images, body), text, images, body, parsed=True
            )
        return Prompt(await self._tokenize([text], "engine"), text, body=body, parsed=True)

    async def answer(self, chat: Chat, calls: str = "") -> Prompt:
        """For the answer alone, or the rest of `calls`, as plain text. Any reasoning is closed."""
        chat = await self._with_shown_images(chat)
        body, text = await self.template.for_answer(chat, calls)
        vocabulary, turn = self._worker.vocabulary, (await self.template.abilities()).turn
        ends = frozenset(() if calls else vocabulary.special_in(turn.answer_end).values())
        if images := _images(chat):
            return Prompt(await self._with_images(text, images, body), text, images, ends=ends)
        tokens = await self._tokenize(vocabulary.pieces(text), await self._place_of_chats())
        return Prompt(tokens, text, body=body, ends=ends)

    async def forks(self, prompt: Prompt) -> list[list[int]]:
        """The starts that later prompts are likely to share with this one and then part from: the
        system prompt, and all up to the last user message's end. Templates rewrite what follows."""
        texts = await self.template.around_users(prompt.body) if prompt.body else []
        place = "engine" if prompt.parsed or not texts else await self._place_of_chats()
        return [await self._tokenize([text], place) for text in texts]

    async def completion(self, completion: Completion) -> Prompt:
        vocabulary, tokenizer = self._worker.vocabulary, self._worker.tokenizer
        if not isinstance(prefix := completion.prefix, str):
            vocabulary.check(prefix, "prompt")
            return Prompt(list(prefix))
        if completion.suffix is None:
            return Prompt(await self._tokenize([prefix], "start"))
        # The engine's own infill route silently cuts both sides to fit one batch.
        if not (marks := vocabulary.infill):
            raise Unsupported("suffix needs a model with fill-in-the-middle tokens.", "suffix")
        sides = [*await tokenizer.encode_each([prefix, completion.suffix]), []]
        start, _ = await tokenizer.wrapping()
        return Prompt(start + [t for m, side in zip(marks, sides, strict=True) for t in (m, *side)])

    async def _place_of_chats(self) -> Place:
        """The engine takes a template's BOS token off the text, to add it as a token."""
        return "inside" if (await self.template.abilities()).writes_bos else "start"

    async def _with_shown_images(self, chat: Chat) -> Chat:
        """Many templates take images from the user alone, and not in a tool's result."""
        if not any(message.images and message.role != "user" for message in chat.messages):
            return chat
        (_, text), abilities = await self.template.for_turn(chat), await self.template.abilities()
        if text.count(abilities.image_marker) == len(_images(chat)):
            return chat
        refusal = Unsupported(_DROPS_IMAGES, "messages")
        messages = without_images(chat.messages, lambda m, _: None if m.role == "user" else refusal)
        return replace(chat, messages=messages)

    async def _tokenize(self, pieces: list[str], place: Place) -> list[int]:
        encode = partial(self._worker.tokenizer.encode, parse_special=True, place=place)
        await overlong.check_prompt(encode, pieces, self._worker.plan.context_limit)
        return await encode(pieces, add_special=True)

    async def _with_images(
        self, text: str, images: tuple[bytes, ...], body: dict[str, Any]
    ) -> list[int]:
        """Exact in number for one image, and in total for several."""
        marker = (await self.template.abilities()).image_marker
        if text.count(marker) != len(images):
            raise Unsupported(_DROPS_IMAGES, "messages")
        counted = await self._tokenize((await self.template.render(body)).split(marker), "engine")
        total = (await self._worker.call("/v1/chat/completions/input_tokens", body))["input_tokens"]
        share, extra = divmod(total - len(counted), len(images))
        first, *rest = text.split(marker)
        tokens = await self._tokenize([first], "engine")
        for image, after in zip(images, rest, strict=True):
            stand_in = -2 - int.from_bytes(hashlib.sha256(image).digest()[:4]) // 4
            tokens += [stand_in] * (share + extra)
            tokens += await self._worker.tokenizer.encode(after, parse_special=True, place="engine")
            extra = 0
        return tokens


RenderPrompt: TypeAlias = Callable[[Prompter], Awaitable[Prompt]]


def _images(chat: Chat) -> tuple[bytes, ...]:
    sources = (image.source for message in chat.messages for image in message.images)
    return tuple(source for source in sources if isinstance(source, bytes))
