"""Proves each hook on a small model: that the engine calls it, and that it does its job.

Without its hook, each of these checks fails.
"""

from __future__ import annotations

import array
import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from corral.core.errors import EngineError, InvalidRequest
from corral.core.util.processes import run_on_new_loop
from corral.core.util.units import MIB
from corral.engine.builds.engine import Engine
from corral.engine.builds.trial import serving
from corral.engine.builds.trial_models import write_counting_model, write_random_model
from corral.engine.client import logprobs, slot_files
from corral.engine.client.generation import Target
from corral.engine.client.worker import Worker
from corral.engine.hooks.board import SCORE
from corral.engine.process import usage
from corral.engine.process.process import Interrupted, OutOfMemory
from corral.engine.process.scratch import Scratch
from corral.grammar.notations import lark
from corral.planner import defaults
from corral.planner.plan import Plan

_SECONDS = 120
# Of the random model, these take 64 MiB.
_PLAN = Plan(256, 256, tokens=2**16, slots=2, batch=64, threads=1, speculates=True, repacks=False)
_SAVED_BYTES = 48 * MIB
_PROMPT = [1, *(3 + ord("a") + 7 * at % 26 for at in range(40))]
# Another shape of batch moves a logprob by a few hundredths, and a wrong context by whole units.
_MOST_ERROR = 0.25


@dataclass(frozen=True, slots=True)
class _Unhooked:
    """What the engine does by itself."""

    resident_bytes: int
    logprobs: list[float]
    """Of the last tokens of the prompt."""


def failures_among(libraries: Sequence[Path], engine: Engine, home: Path) -> dict[Any, str]:
    """What is wrong with each hook that fails. Raises what is no hook's fault. Blocks."""
    scratch = Scratch(home / "run")
    try:
        return run_on_new_loop(_failures(libraries, engine, home, scratch.path))
    finally:
        scratch.remove()


async def _failures(
    libraries: Sequence[Path], engine: Engine, home: Path, folder: Path
) -> dict[str, str]:
    random = write_random_model(folder / "random.gguf", 256, 2)
    counting = write_counting_model(folder / "counting.gguf")
    async with serving(engine, random, _PLAN, home) as worker:
        scores = [await _logprob(worker, 0, length) for length in range(36, 41)]
        unhooked = _Unhooked(_resident_bytes(worker), scores)
    failures = {}
    for library in libraries:
        check, model = _CHECKS[library.stem], counting if library.stem == "drafts" else random
        try:
            async with (
                asyncio.timeout(_SECONDS),
                serving(replace(engine, hooks=(library,)), model, _PLAN, home) as worker,
            ):
                await check(worker, unhooked)
        except (OutOfMemory, Interrupted):
            raise
        except TimeoutError:
            failures[library.stem] = "the engine hung with it"
        except (EngineError, InvalidRequest) as error:
            cause = getattr(error, "cause", str(error))
            failures[library.stem] = cause.removeprefix("The model failed to load: ")
    return failures


async def _check_lazy_memory(worker: Worker, unhooked: _Unhooked) -> None:
    _compare([await _logprob(worker, 0, 40)], unhooked.logprobs[-1:])
    if _resident_bytes(worker) > unhooked.resident_bytes - _SAVED_BYTES:
        raise EngineError("an empty KV cache still takes its memory")


async def _check_token_text(worker: Worker, _: _Unhooked) -> None:
    grammar = f'{lark.HEADER}start: "a b"'
    reply = await worker.call(
        "/completion", {"prompt": _PROMPT, "n_predict": 3, "grammar": grammar}
    )
    if reply["content"] != "a b":
        raise EngineError("llguidance still misreads a token that starts with a space")


async def _check_drafts(worker: Worker, _: _Unhooked) -> None:
    """The model counts on from 12, and the prompt foretells that as far as 20. So a first draft
    is right, and the second, which is twice as long and one more, is partly wrong."""
    prompt = [*range(10, 21), *range(90, 120), 10, 11, 12]
    body = {"prompt": prompt, "n_predict": 24, "temperature": 0, "id_slot": 0}
    for allowed, expected in ((True, 3 * defaults.SHORTEST_DRAFT + 1), (False, 0)):
        worker.process.allow_drafts(0, allowed)
        reply = await worker.call("/completion", body | {"return_tokens": True})
        if reply["tokens"] != list(range(13, 37)):
            raise EngineError("it changes the reply")
        if (count := reply["timings"].get("draft_n", 0)) != expected:
            raise EngineError(f"the engine drafted {count} tokens, and not {expected}")


async def _check_prefix_sharing(worker: Worker, unhooked: _Unhooked) -> None:
    await _logprob(worker, 0, 40)
    await slot_files.share(worker, 1, 0, array.array("i", _PROMPT[:30]).tobytes())
    body = {"prompt": _PROMPT[:36], "n_predict": 0, "id_slot": 1}
    if (cached := (await worker.call("/completion", body))["timings"]["cache_n"]) != 30:
        raise EngineError(f"a slot got {cached} of the 30 tokens that it was to share")
    _compare([await _logprob(worker, 1, 40)], unhooked.logprobs[-1:])
    # It stands in the way of ordinary restores too.
    await slot_files.save(worker, 1, path := slot_files.new_path(worker))
    await slot_files.restore(worker, 0, path)
    _compare([await _logprob(worker, 0, 40)], unhooked.logprobs[-1:])


async def _check_scoring(worker: Worker, unhooked: _Unhooked) -> None:
    board = worker.process.board
    if not board or board.most_rows < defaults.SCORED_ROWS:
        raise EngineError("the engine leaves no room for its logits")
    board.order(1, 36, _PROMPT[36:], 1)
    await worker.call("/completion", {"prompt": _PROMPT[:-1], "n_predict": 0, "id_slot": 1})
    _compare([SCORE.unpack_from(row)[1] for row in board.collect()], unhooked.logprobs)


_CHECKS = {
    "lazy_memory": _check_lazy_memory,
    "token_text": _check_token_text,
    "drafts": _check_drafts,
    "prefix_sharing": _check_prefix_sharing,
    "scoring": _check_scoring,
}


async def _logprob(worker: Worker, slot: int, length: int) -> float:
    """Of the prompt's token after its first `length`."""
    row = await logprobs.force(Target(worker, slot), _PROMPT[:length], _PROMPT[length], 1)
    return float(SCORE.unpack_from(row)[1])


def _resident_bytes(worker: Worker) -> int:
    return usage.resident_bytes(worker.process.family)


def _compare(found: list[float], expected: list[float]) -> None:
    if len(found) != len(expected):
        raise EngineError(f"the engine gave {len(found)} logprobs, and not {len(expected)}")
    if not all(abs(a - b) < _MOST_ERROR for a, b in zip(found, expected, strict=True)):
        raise EngineError("it changes the model's logprobs")
