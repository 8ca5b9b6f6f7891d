"""A model's speed where it runs, measured through the library as a program would meet it."""

from __future__ import annotations

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from corral.core.util.progress import Progress, Update
from corral.library.async_model import AsyncModel

# Each is one token in common vocabularies.
_WORDS = (
    "The A One That Every No Some This",
    "old young quiet small large green dark bright cold warm strange happy heavy clean long early",
    "farmer teacher king doctor child horse driver friend writer captain bird queen artist soldier",
    "found made saw took left kept sold painted opened moved watched carried built lost followed",
    "the a one that every another his her",
    "river stone market garden engine letter window forest bridge table road book door field ship",
    "near behind under beside before after without above",
    "the a that our their some",
    "house city hill wall lake church school station tree farm coast valley tower island gate",
)
_CLIENTS = 8


def prose(tokens: int, rng: random.Random) -> str:
    """About that many tokens of sentences that no cache has seen."""
    lists = [words.split() for words in _WORDS]
    sentences = max(round(tokens / (len(lists) + 1)), 1)
    return " ".join(" ".join(map(rng.choice, lists)) + "." for _ in range(sentences))


@dataclass(frozen=True, slots=True)
class Speed:
    name: str
    what: str
    unit: str
    median: float
    least: float
    most: float


class Bench:
    def __init__(self, model: AsyncModel) -> None:
        self._model = model
        self._rng = random.Random()
        self._mode = model.info.abilities[0]
        self._prompt_tokens = min(1000, model.info.context // 2)

    async def run(self, rounds: int, progress: Progress) -> list[Speed]:
        size = self._prompt_tokens
        trials: dict[str, list[tuple[Callable[[], Awaitable[float]], str, str]]] = {
            "generate": [
                (self.decode, "one client writes 64 tokens", "tokens/s"),
                (self.prefill, f"about {size} unseen tokens are read", "tokens/s"),
                (self.crowd, f"{_CLIENTS} clients write 32 tokens each", "tokens/s"),
            ],
            "embed": [(self.embed, "64 passages of 100 tokens", "passages/s")],
            "rerank": [(self.rerank, "64 passages of 100 tokens", "passages/s")],
        }
        speeds = []
        for trial, what, unit in trials[self._mode]:
            rates: list[float] = []
            for done in range(rounds):
                progress(Update(f"Timing {trial.__name__}", done, rounds, "items"))
                rates.append(await trial())
            spread = (statistics.median(rates), min(rates), max(rates))
            speeds.append(Speed(trial.__name__, what, unit, *spread))
        return speeds

    async def decode(self) -> float:
        return await self._write(1, 64)

    async def crowd(self) -> float:
        return await self._write(_CLIENTS, 32)

    async def prefill(self) -> float:
        prompt = prose(self._prompt_tokens, self._rng)
        reply = await self._model.complete(prompt, max_tokens=1, cache=False)
        return reply.usage.prompt_tokens / reply.timings.prompt_seconds

    async def embed(self) -> float:
        return await self._passages(lambda texts: self._model.embed(texts, truncate=True))

    async def rerank(self) -> float:
        return await self._passages(lambda texts: self._model.rerank("Who?", texts, truncate=True))

    async def _write(self, clients: int, tokens: int) -> float:
        # Text that repeats itself would be drafted, and flatter the figure.
        replies = (
            self._model.complete(
                prose(10, self._rng), max_tokens=tokens, ignore_eos=True, temperature=1.5
            )
            for _ in range(clients)
        )
        start = time.perf_counter()
        written = sum(reply.usage.completion_tokens for reply in await asyncio.gather(*replies))
        return written / (time.perf_counter() - start)

    async def _passages(self, work: Callable[[list[str]], Awaitable[object]]) -> float:
        texts = [prose(100, self._rng) for _ in range(64)]
        start = time.perf_counter()
        await work(texts)
        return len(texts) / (time.perf_counter() - start)
