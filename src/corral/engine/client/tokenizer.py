"""Turns text into the ids that the model's own tokenizer gives."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import orjson

from corral.core.util.tasks import in_named_thread
from corral.core.util.text import whole_characters
from corral.engine.client.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tokenizers

Route: TypeAlias = Callable[[dict[str, Any]], Awaitable[bytes]]
"""The engine's /tokenize."""
Place: TypeAlias = Literal["start", "inside", "engine"]
"""A text is at the start of all that is tokenized, or inside it. Or else it is a prompt that the
engine will split itself, so that its tokens must be the engine's."""

_SHORT_TEXT, _LONG_TEXT = 1000, 1 << 18


class Tokenizer:
    """The engine's, after the steps that it lacks."""

    def __init__(self, vocabulary: Vocabulary, route: Route) -> None:
        self._vocabulary, self._route = vocabulary, route
        self._wrapping: tuple[list[int], list[int]] | None = None

    async def encode(
        self,
        text: str | list[str],
        *,
        add_special: bool = False,
        parse_special: bool = False,
        place: Place = "start",
    ) -> list[int]:
        """A list is one text, cut where no token may span."""
        texts = [text] if isinstance(text, str) else text
        places: list[Place] = [place, *["inside" if place == "start" else place] * (len(texts) - 1)]
        before, after = await self.wrapping() if add_special else ([], [])
        return list(chain(before, *await self._each(texts, places, parse_special), after))

    async def encode_each(
        self, texts: Sequence[str], *, parse_special: bool = False
    ) -> list[list[int]]:
        """Many texts at once, with no tokens added."""
        return await self._each(texts, ["start"] * len(texts), parse_special)

    async def wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the model wants before and after a text."""
        if self._wrapping is None:
            bare, whole = [await self._ask(["a"], False, add_special=add) for add in (False, True)]
            start = whole.index(bare[0])
            self._wrapping = whole[:start], whole[start + len(bare) :]
        return self._wrapping

    async def _each(
        self, texts: Sequence[str], places: Sequence[Place], parse_special: bool
    ) -> list[list[int]]:
        def lay_out() -> tuple[list[str | int], dict[int, str]]:
            """What goes in one call, and the texts with too many special tokens for that."""
            content, crowded = list[str | int](), {}
            for at, (text, place) in enumerate(zip(texts, places, strict=True)):
                if len(text) > _SHORT_TEXT and self._vocabulary.parsed(parse_special).crowd(text):
                    crowded[at] = text
                else:
                    content += self._prepared(text, place, parse_special)
                # The engine passes numbers through, so -1 marks the end of each text.
                content.append(-1)
            return content, crowded

        is_short = sum(map(len, texts)) < _LONG_TEXT
        content, crowded = lay_out() if is_short else await in_named_thread("texts", lay_out)
        tokens, each, start = await self._ask(content, parse_special), [], 0
        for _ in texts:
            end = tokens.index(-1, start)
            each.append(tokens[start:end])
            start = end + 1
        for at, text in crowded.items():
            each[at] = await self._in_parts(text, places[at], parse_special)
        return each

    def _prepared(self, text: str, place: Place, parse_special: bool) -> list[str | int]:
        vocabulary = self._vocabulary
        if place == "engine":
            return [text]
        text = vocabulary.normalised(text)
        if not vocabulary.prepend_scheme:
            return [text]
        special = vocabulary.parsed(parse_special)
        if vocabulary.prepend_scheme == "always":
            return special.without_leading_spaces(text, vocabulary.space_token)
        prepends = place == "start" and text[:1] not in ("", " ", "▁") and not special.opens(text)
        return [" " * prepends + text]

    async def _in_parts(self, text: str, place: Place, parse_special: bool) -> list[int]:
        special = self._vocabulary.parsed(parse_special)

        def ask(part: str) -> Awaitable[list[int]]:
            return self._ask(self._prepared(part, place, parse_special), parse_special)

        tokens: list[int] = []
        shared: list[int] = []
        for part, last in special.parts(text):
            found = await ask(part)
            if found[: len(shared)] != shared or (last is not None and found[-1:] != [last]):
                # The engine has its own idea of which tokens are special.
                special.check_whole(text)
                return await ask(text)
            tokens += found[len(shared) :]
            shared = found[-1:]
        return tokens

    async def _ask(
        self, content: list[str | int], parse_special: bool, *, add_special: bool = False
    ) -> list[int]:
        """Millions of tokens are parsed a slice at a time, so that other requests go on."""
        body = {"content": content, "add_special": add_special, "parse_special": parse_special}
        answer = await self._route(body)
        start, last = answer.index(b"[") + 1, answer.rindex(b"]")
        tokens: list[int] = []
        while (end := answer.find(b",", start + _LONG_TEXT, last)) > 0:
            tokens += orjson.loads(b"[%b]" % answer[start:end])
            start = end + 1
            await asyncio.sleep(0)
        tokens += orjson.loads(b"[%b]" % answer[start:last])
        return tokens


class LibraryTokenizer(Tokenizer):
    """That of `tokenizers`. The engine's WordPiece and Unigram get whole scripts wrong."""

    def __init__(self, vocabulary: Vocabulary, route: Route, own: tokenizers.Tokenizer) -> None:
        super().__init__(vocabulary, route)
        self._own = own

    async def _each(
        self, texts: Sequence[str], places: Sequence[Place], parse_special: bool
    ) -> list[list[int]]:
        def encode() -> list[list[int]]:
            self._own.encode_special_tokens = not parse_special
            whole = list(map(whole_characters, texts))
            found = self._own.encode_batch_fast(whole, add_special_tokens=False)
            return [encoding.ids for encoding in found]

        # One thread, since the tokenizer holds that switch.
        return await in_named_thread("texts", encode)
