"""One loaded model. Every call to the engine passes here, and fails with Corral's errors."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from corral.core.errors import EngineError, InvalidRequest
from corral.engine.builds.engine import Engine
from corral.engine.client.device_sampling import DeviceSampling
from corral.engine.client.vocabulary import Vocabulary
from corral.engine.client.wire import Listener, Refused
from corral.engine.process.launch import Launch
from corral.engine.process.process import Process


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
        self, path: str, body: Any = None, listener: Listener | None = None, *, blame: str = ""
    ) -> Any:
        """With `blame`, any error from the engine is the request's fault, and opens that way."""

        def listen(event: Any) -> bool:
            self.progress += 1
            return bool(listener and listener(event))

        # These routes answer from their own threads even while the engine's main loop hangs.
        queued = not path.endswith(("tokenize", "/apply-template", "/input_tokens", "/props"))
        self.calls += 1
        self._queued_calls += queued
        answered = False
        try:
            answer = await self.process.wire.call(path, body, listen if listener else None)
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
        except OSError:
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
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        tokens: list[int] = (await self.call("/tokenize", body))["tokens"]
        return tokens

    async def tokenize_each(self, texts: Sequence[str]) -> list[list[int]]:
        """Many texts in one call, with no special tokens."""
        # The engine passes numbers through, so -1 marks the end of each text.
        content = [item for text in texts for item in (text, -1)]
        body = {"content": content, "add_special": False, "parse_special": False}
        tokens, each, start = (await self.call("/tokenize", body))["tokens"], [], 0
        for _ in texts:
            end = tokens.index(-1, start)
            each.append(tokens[start:end])
            start = end + 1
        return each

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
        answer = await self.call("/tokenize", {"content": tokens, "with_pieces": True})
        pieces = (token["piece"] for token in answer["tokens"])
        return [piece.encode() if isinstance(piece, str) else bytes(piece) for piece in pieces]
