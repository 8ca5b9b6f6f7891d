"""The one owner of what a slot holds. Every read, write, save and restore goes through it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from corral.core.errors import CorralError, EngineError
from corral.core.types.sampling import Sampling
from corral.engine.client import logprobs, slot_files
from corral.engine.client.generation import (
    Controls,
    Generation,
    Listener,
    Target,
    stream_completion,
)
from corral.engine.client.prompts import Prompt
from corral.engine.client.worker import Worker
from corral.runtime.cache.costs import Costs
from corral.runtime.cache.drafts import Drafts
from corral.runtime.cache.prefixes import State, first, pack

log = logging.getLogger("corral")

# Where the engine takes a checkpoint, counted from a prompt's end.
_CHECKPOINT_OFFSET = 4
_READ_ONLY = Controls(Sampling(temperature=0), 0)


class Slot:
    """It does one thing at a time. A move that fails leaves it as it was, or else empty."""

    def __init__(self, number: int, worker: Worker, costs: Costs, drafts: Drafts) -> None:
        self.number = number
        self.scales: tuple[float, ...] = ()
        """Of the adapters, for its present holder."""
        self.on_progress: Callable[[Generation], None] | None = None
        """Tells its present holder how far a prompt has been read."""
        self.kv_entries = 0
        """About how many tokens of the KV cache it takes."""
        self.saved = 0
        """How many of its tokens a snapshot has too."""
        self.used = 0.0
        self._worker = worker
        self._costs = costs
        self._drafts = drafts
        self._state = State()
        # Tokens after `_state`, whose ids the engine did not tell.
        self._unknown = 0
        # The prompt of the last call, if the engine may have written more than it told of.
        self._overrun: Prompt | None = None
        self._step: tuple[State, Generation] | None = None
        self._lock = asyncio.Lock()
        self._lent: dict[asyncio.Future[None], int] = {}

    @property
    def contents(self) -> State:
        """What it is known to hold at this moment."""
        if not self._step:
            return self._state
        prompt, generation = self._step
        count = max(len(self._state), generation.read_tokens)
        return replace(prompt, tokens=first(prompt.tokens, count))

    @property
    def length(self) -> int:
        return len(self._state) + self._unknown

    def likely_serves(self, prompt: State) -> int:
        """A prompt that goes on from all that is known probably repeats the rest too."""
        served = self._state.serves(prompt)
        return min(self.length, len(prompt) - 1) if served == len(self._state) else served

    async def decode(
        self, wanted: State, prompt: Prompt, controls: Controls, state: Generation, listen: Listener
    ) -> None:
        """`wanted` is the prompt with its scope."""
        async with self._lock:
            await self._run(wanted, prompt, controls, state, listen)

    async def read(self, scope: str, tokens: list[int]) -> int:
        """Hold exactly `tokens`. Returns how many of them had to be read."""
        state = Generation()
        await self.decode(State(scope, pack(tokens)), Prompt(tokens), _READ_ONLY, state, _go_on)
        return state.read_tokens - state.cached_tokens

    async def read_whole(self, wanted: State, prompt: Prompt) -> int:
        """Like `read`, for a prompt that may have images."""
        state = Generation()
        await self.decode(wanted, replace(prompt, parsed=False), _READ_ONLY, state, _go_on)
        return state.read_tokens - state.cached_tokens

    async def drop_overrun(self, following: Prompt) -> None:
        """The engine writes past a cut until it notices, and reuses those tokens where they fit the
        `following` prompt. A call that ends at the cut drops them, however many they are."""
        scope, cut = self._state.scope, self._overrun
        if not cut or self.likely_serves(State(scope, pack(following.tokens))) < self.length:
            return
        if cut.images:
            # The engine takes an image only in a whole prompt.
            await self.read_whole(State(scope, pack(cut.tokens)), cut)
        else:
            await self.read(scope, following.tokens[: self.length])

    async def score(
        self, scope: str, tokens: list[int], start: int, alternatives: int
    ) -> list[bytes]:
        """Rows for one or more of `tokens` from `start` on, from one call to the engine."""
        if self._worker.engine.has_hook("scoring"):
            await (turn := self._worker.board_turn).acquire()
            # The engine would go on filling an order that was called off.
            task = asyncio.create_task(self._score(scope, tokens, start, alternatives))
            task.add_done_callback(lambda _: turn.release())
            return await asyncio.shield(task)
        if self._state.scope != scope:
            await self.erase()
        async with self._changing():
            self.kv_entries = start
            with self._drafts.call():
                row = await logprobs.force(
                    self._target, tokens[:start], tokens[start], alternatives
                )
            stops = () if self._worker.plan.checkpoints else None
            self._state = State(scope, pack(tokens[:start]), stops)
        return [row]

    async def held_tokens(self) -> list[int]:
        """As the engine has them. This costs a save."""
        async with self._lock:
            return await slot_files.held_tokens(self._worker, self.number)

    async def save(self, path: Path) -> State | None:
        """What the file now holds, or None if that failed."""
        saved: State | None = None

        async def move() -> None:
            nonlocal saved
            async with self._lock:
                seconds = await slot_files.save(self._worker, self.number, path)
                self._costs.save.add(path.stat().st_size, seconds)
                # The file knows better what the slot holds, but not which images.
                if -1 not in (tokens := slot_files.read_tokens(path)):
                    self._state, self._unknown = replace(self._state, tokens=pack(tokens)), 0
                saved, self.saved = self._state, self.length

        await self._finish(move)
        return saved

    async def restore(self, state: State, path: Path) -> None:
        async def move() -> None:
            async with self._replacing(state.scope):
                seconds = await slot_files.restore(self._worker, self.number, path)
                self._costs.restore.add(path.stat().st_size, seconds)
                self._state, self.saved, self.kv_entries = state, len(state), len(state)

        await self._finish(move)

    async def share(self, source: Slot, prompt: State) -> None:
        """Take the KV entries of as much of `prompt` as `source` holds, even while that is busy."""

        async def move() -> None:
            async with self._replacing(prompt.scope):
                if not (count := source.contents.serves(prompt)):
                    return
                tokens, saved = first(prompt.tokens, count), min(source.saved, count)
                done = asyncio.get_running_loop().create_future()
                source._lent[done] = count
                try:
                    await slot_files.share(self._worker, self.number, source.number, tokens)
                finally:
                    del source._lent[done]
                    done.set_result(None)
                self._state, self.saved, self.kv_entries = State(prompt.scope, tokens), saved, count

        await self._finish(move)

    async def erase(self, is_unwanted: Callable[[], bool] = lambda: True) -> None:
        """The slot may change hands while this waits its turn, so `is_unwanted` is asked then."""

        async def move() -> None:
            async with self._lock:
                if self.kv_entries and is_unwanted():
                    await self._truncate(0)
                    await slot_files.erase(self._worker, self.number)
                    self.kv_entries = 0

        await self._finish(move)

    @property
    def _target(self) -> Target:
        return Target(self._worker, self.number, self.scales)

    async def _run(
        self, wanted: State, prompt: Prompt, controls: Controls, state: Generation, listen: Listener
    ) -> None:
        reuse, kept = self._state.scope == wanted.scope, self._state.serves(wanted)
        wanted = replace(wanted, stops=self._checkpoints(kept, len(wanted)))
        await self._truncate(kept)
        self._step, first_token = (wanted, state), None
        state.on_progress = self.on_progress
        self.kv_entries = max(self.kv_entries, 1)

        def timed(state: Generation) -> bool:
            nonlocal first_token
            first_token = first_token or (time.perf_counter(), state.generated_tokens)
            return listen(state)

        try:
            with self._drafts.call(state):
                await stream_completion(
                    self._target, prompt, replace(controls, reuse=reuse), state, timed
                )
        finally:
            self.used = time.monotonic()
            # If the engine said nothing, it may not have begun, and then holds what it held.
            if state.read_tokens:
                self._record(state)
            self._step, self._overrun = None, prompt if state.may_overrun else None
        self._costs.note_prefill(state.read_tokens - state.cached_tokens, state.read_seconds)
        if first_token and state.ended:
            started, count = first_token
            self._costs.note_decode(state.generated_tokens - count, time.perf_counter() - started)

    async def _score(
        self, scope: str, tokens: list[int], start: int, alternatives: int
    ) -> list[bytes]:
        board = self._worker.process.board
        assert board
        async with self._lock:
            # Of the tokens that the slot holds, the engine reads only a prompt's last again.
            is_held = self._state.shared(State(scope, pack(tokens[:start]))) == start
            for end in dict.fromkeys((start + 1 if is_held else len(tokens), start + 1)):
                board.order(self.number, start, tokens[start:end], alternatives)
                try:
                    read = tokens[: end - 1]
                    wanted = State(scope, pack(read))
                    await self._run(wanted, Prompt(read), _READ_ONLY, Generation(), _go_on)
                finally:
                    rows = board.collect()
                if rows:
                    return rows
        raise EngineError(f"The engine gave no log-probability for token {tokens[start]}.")

    def _record(self, generation: Generation) -> None:
        # The last token that was sampled has not been read.
        state, written = self.contents, max(generation.generated_tokens - 1, 0)
        if len(generation.ids) == generation.generated_tokens:
            self._state = replace(state, tokens=state.tokens + pack(generation.ids[:-1]))
        else:
            self._state, self._unknown = state, written
        self.kv_entries = self.length

    def _checkpoints(self, kept: int, length: int) -> tuple[int, ...] | None:
        """Those that the engine has once it has read from `kept` to `length`. They push out all
        earlier ones."""
        plan, end = self._worker.plan, length - _CHECKPOINT_OFFSET
        if not plan.checkpoints:
            return None
        # A sliding window can go back only to before where a prompt parts.
        margin = bool(plan.state_size.window)
        return tuple(at + margin for at in (length - plan.batch, end) if at > kept)

    async def _truncate(self, kept: int) -> None:
        """Disown the rest at once, and wait for those who are sharing it."""
        state = self._state
        self._state = replace(state, tokens=first(state.tokens, kept)) if kept else State()
        self._unknown, self._overrun, self.saved = 0, None, min(self.saved, kept)
        if sharing := [done for done, count in self._lent.items() if count > kept]:
            await asyncio.wait(sharing)

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._lock:
            await self._truncate(0)
            self.used = time.monotonic()
            yield

    @asynccontextmanager
    async def _replacing(self, scope: str) -> AsyncIterator[None]:
        changes_adapters = self.scales and self._state.scope != scope
        async with self._changing():
            if changes_adapters:
                # The engine empties a slot whose adapters change, so change them beforehand.
                controls = replace(_READ_ONLY, reuse=False)
                with self._drafts.call(state := Generation()):
                    await stream_completion(self._target, Prompt([0]), controls, state, _go_on)
            if self._worker.launch.has_draft_cache:
                # Only this also empties the cache of a draft model or head.
                await slot_files.erase(self._worker, self.number)
            yield

    async def _finish(self, move: Callable[[], Awaitable[None]]) -> None:
        """The engine cannot call off a move, so it runs to its end even if the caller leaves."""

        async def attempt() -> None:
            try:
                await move()
            except (CorralError, OSError) as error:
                log.debug("Slot %d could not be moved: %s", self.number, error)

        await asyncio.shield(attempt())


def choose(idle: list[Slot], prompt: State, few_tokens: int) -> Slot:
    """The slot that has most of the prompt, unless that trades a conversation for a little of it.
    Otherwise an empty one, or the least recently used."""

    def merit(slot: Slot) -> tuple[int, bool, float]:
        gain = slot.likely_serves(prompt)
        wasteful = slot.length - gain > max(4 * gain, few_tokens)
        return -1 if wasteful else gain, not slot.length, -slot.used

    return max(idle, key=merit)


def _go_on(_: Generation) -> bool:
    return True
