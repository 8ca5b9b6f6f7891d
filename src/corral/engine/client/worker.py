"""One loaded model. Every call to the engine passes here, and fails with Corral's errors."""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import orjson

from corral.core.errors import EngineError, InvalidRequest, Unavailable
from corral.core.tasks import in_turn
from corral.engine.builds.engine import Engine
from corral.engine.client.device_sampling import DeviceSampling
from corral.engine.client.vocabulary import Vocabulary
from corral.engine.client.wire import Listener, Refused
from corral.engine.process.launch import Launch
from corral.engine.process.process import Process

_SHORT_TEXT, _LONG_TEXT = 1000, 1 << 18


class Worker:
    def __init__(self, engine: Engine, launch: Launch, process: Process) -> None:
        self.engine = engine
        self.has_llguidance = engine.has_llguidance
        self.launch = launch
        self.plan = launch.plan
        self.process = process
        self.vocabulary = Vocabulary(launch.files.header)
        self.device_sampling = DeviceSampling()
        self.has_served = False
        self.calls = self.progress = self._queued_calls = 0
        self._check: asyncio.Task[None] | None = None
        self._wrapping: tuple[list[int], list[int]] | None = None

    @classmethod
    async def start(cls, engine: Engine, launch: Launch, home: Path) -> Worker:
        return cls(engine, launch, await Process.start(engine, launch, home))

    async def call(
        self,
        path: str,
        body: Any = None,
        listener: Listener | None = None,
        *,
        blame: str = "",
        raw: bool = False,
    ) -> Any:
        """With `blame`, any error from the engine is the request's fault, and opens that way.
        With `raw`, the answer is not parsed."""

        def listen(event: Any) -> bool:
            self.progress += 1
            return bool(listener and listener(event))

        # These routes answer from their own threads even while the engine's main loop hangs.
        queued = not path.endswith(("tokenize", "/apply-template", "/input_tokens", "/props"))
        self.calls += 1
        self._queued_calls += queued
        answered = False
        try:
            answer = await self.process.wire.call(path, body, listen if listener else None, raw=raw)
            answered = True
            return answer
        except asyncio.CancelledError:
            self._check_for_life()
            raise
        except orjson.JSONEncodeError as error:
            raise InvalidRequest(f"The request is not valid Unicode or JSON: {error}.") from None
        except Refused as refusal:
            if blame or refusal.status == 400:
                opening = blame or "The engine refused the request"
                raise InvalidRequest(f"{opening}: {refusal}") from None
            raise EngineError(f"The engine failed: {refusal}", self.process.tail) from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise Unavailable("Too many files are open. Try again shortly.") from None
            raise await self.process.failure() from None
        finally:
            self.calls -= 1
            self._queued_calls -= queued
            self.progress += answered and (queued or not self._queued_calls)

    def _check_for_life(self) -> None:
        """A caller gave up, perhaps since the engine hangs. Keep a call open that only its main
        loop can answer, so that the watchdog goes on counting."""

        async def check() -> None:
            try:
                with contextlib.suppress(Refused, OSError):
                    await self.process.wire.call("/lora-adapters")
                self.progress += 1
            finally:
                self.calls -= 1
                self._queued_calls -= 1

        if self.process.alive and (self._check is None or self._check.done()):
            self.calls += 1
            self._queued_calls += 1
            self._check = asyncio.create_task(check())

    async def tokenize(
        self, text: str | list[str], *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        """Of several texts, only the first gets the tokens of `add_special`."""
        texts = [text] if isinstance(text, str) else text
        if not await self._crowded(texts, parse_special):
            return await self._tokens(text, add_special, parse_special)
        before, after = await self.wrapping() if add_special else ([], [])
        first, *rest = await self.tokenize_each(texts, parse_special=parse_special)
        return list(chain(before, first, after, *rest))

    async def tokenize_each(
        self, texts: Sequence[str], *, parse_special: bool = False
    ) -> list[list[int]]:
        """Many texts in one call, with no tokens added."""
        crowded = await self._crowded(texts, parse_special)
        # The engine passes numbers through, so -1 marks the end of each text.
        content = [x for at, text in enumerate(texts) for x in ("" if at in crowded else text, -1)]
        tokens, each, start = await self._tokens(content, False, parse_special), [], 0
        for _ in texts:
            end = tokens.index(-1, start)
            each.append(tokens[start:end])
            start = end + 1
        for at in crowded:
            each[at] = await self._in_parts(texts[at], parse_special)
        return each

    async def _crowded(self, texts: Sequence[str], parse_special: bool) -> set[int]:
        """The places of the texts that hold too many special tokens for one call."""

        def find() -> set[int]:
            special = self.vocabulary.parsed(parse_special)
            return {at for at, text in enumerate(texts) if special.crowd(text)}

        if (size := sum(map(len, texts))) < _SHORT_TEXT:
            return set()
        return find() if size < _LONG_TEXT else await in_turn("texts", find)

    async def _in_parts(self, text: str, parse_special: bool) -> list[int]:
        special = self.vocabulary.parsed(parse_special)
        tokens: list[int] = []
        shared: list[int] = []
        for part, last in special.parts(text):
            found = await self._tokens(part, False, parse_special)
            if found[: len(shared)] != shared or (last is not None and found[-1:] != [last]):
                # The engine has its own idea of which tokens are special.
                special.check_whole(text)
                return await self._tokens(text, False, parse_special)
            tokens += found[len(shared) :]
            shared = found[-1:]
        return tokens

    async def _tokens(self, content: object, add_special: bool, parse_special: bool) -> list[int]:
        """Millions of them are parsed a slice at a time, so that other requests go on."""
        body = {"content": content, "add_special": add_special, "parse_special": parse_special}
        answer = await self.call("/tokenize", body, raw=True)
        start, last = answer.index(b"[") + 1, answer.rindex(b"]")
        tokens: list[int] = []
        while (end := answer.find(b",", start + _LONG_TEXT, last)) > 0:
            tokens += orjson.loads(b"[%b]" % answer[start:end])
            start = end + 1
            await asyncio.sleep(0)
        tokens += orjson.loads(b"[%b]" % answer[start:last])
        return tokens

    async def wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the model wants before and after a text."""
        if self._wrapping is None:
            bare, whole = await self.tokenize("a"), await self.tokenize("a", add_special=True)
            start = whole.index(bare[0])
            self._wrapping = whole[:start], whole[start + len(bare) :]
        return self._wrapping

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str((await self.call("/detokenize", {"tokens": tokens}))["content"])

    async def spell(self, tokens: Sequence[int]) -> list[bytes]:
        """Each token's bytes, which need not be whole characters."""
        body = {"content": list(set(tokens)), "with_pieces": True}
        listed = (await self.call("/tokenize", body))["tokens"]
        pieces = ((token["id"], token["piece"]) for token in listed)
        known = {id: p.encode() if isinstance(p, str) else bytes(p) for id, p in pieces}
        return [known[token] for token in tokens]
