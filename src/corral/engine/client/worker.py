"""One loaded model. Every call to the engine passes here, and fails with Corral's errors."""

from __future__ import annotations

import asyncio
import contextlib
import errno
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from corral.core.errors import EngineError, InvalidRequest, Unavailable
from corral.core.util.tasks import in_thread
from corral.engine.builds.engine import Engine
from corral.engine.client.device_sampling import DeviceSampling
from corral.engine.client.http_client import Listener, Refused
from corral.engine.client.tokenizer import LibraryTokenizer, Tokenizer
from corral.engine.client.vocabulary import Vocabulary
from corral.engine.process.launch import Launch
from corral.engine.process.process import Process
from corral.gguf.tokenizer import read_tokenizer
from corral.gguf.traits import mode_of


class Worker:
    def __init__(self, engine: Engine, launch: Launch, process: Process) -> None:
        self.engine = engine
        self.has_llguidance = engine.has_llguidance
        self.launch = launch
        self.plan = launch.plan
        self.process = process
        self.vocabulary = Vocabulary(launch.files.header)
        self.tokenizer = Tokenizer(self.vocabulary, self._tokenize)
        self.device_sampling = DeviceSampling()
        self.board_turn = asyncio.Lock()
        """The hooks take one order to score at a time."""
        self.has_served = False
        self.calls = self.progress = self._queued_calls = 0
        self._check: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, engine: Engine, launch: Launch, home: Path) -> Worker:
        header = launch.files.header
        # A generator's text is split by the engine, whose chat route takes no token ids.
        is_generator = mode_of(header) == "generate"
        own = None if is_generator else await in_thread(lambda: read_tokenizer(header.metadata))
        worker = cls(engine, launch, await Process.start(engine, launch, home))
        if own:
            worker.tokenizer = LibraryTokenizer(worker.vocabulary, worker._tokenize, own)
        return worker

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
            answer = await self.process.http.call(path, body, listen if listener else None, raw=raw)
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
                    await self.process.http.call("/lora-adapters")
                self.progress += 1
            finally:
                self.calls -= 1
                self._queued_calls -= 1

        if self.process.alive and (self._check is None or self._check.done()):
            self.calls += 1
            self._queued_calls += 1
            self._check = asyncio.create_task(check())

    async def _tokenize(self, body: dict[str, Any]) -> bytes:
        return bytes(await self.call("/tokenize", body, raw=True))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        text = str((await self.call("/detokenize", {"tokens": tokens}))["content"])
        return text.removeprefix(" ") if self.vocabulary.prepend_scheme == "first" else text

    async def pieces(self, tokens: Sequence[int]) -> list[bytes]:
        """Each token's bytes, which need not be whole characters."""
        body = {"content": list(set(tokens)), "with_pieces": True}
        listed = (await self.call("/tokenize", body))["tokens"]
        pieces = ((token["id"], token["piece"]) for token in listed)
        known = {id: p.encode() if isinstance(p, str) else bytes(p) for id, p in pieces}
        return [known[token] for token in tokens]
