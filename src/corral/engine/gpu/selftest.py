"""Tests a GPU's engine against the CPU's, by serving a small model on each as any other is."""

from __future__ import annotations

import asyncio
import contextlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from corral.core.errors import EngineError, InvalidRequest
from corral.core.util.processes import run_on_new_loop
from corral.engine.builds.engine import Engine
from corral.engine.builds.probe import Device, probe_wheel, usable_gpus
from corral.engine.builds.trial import serving
from corral.engine.builds.trial_models import VOCABULARY, write_random_model
from corral.engine.client.worker import Worker
from corral.engine.process.scratch import Scratch
from corral.planner.hybrid_cpus import performance_cores
from corral.planner.plan import DeviceMemory, Plan

_LAYERS = 2
_PROMPT = [1, *(3 + 37 * at % 251 for at in range(299))]
# A backend has other code for a batch, for a few tokens and for one.
_LENGTHS = (80, 84, 85, 86)
# Logprobs have a spread of about 2. Rounding moves them by a few hundredths.
_MOST_ERROR = 0.25
# A driver may first have to compile the engine's PTX.
_SECONDS = 900


def check(engine: Engine, on_cpu: Engine, home: Path, *, must_be_faster: bool) -> None:
    """Raises EngineError unless it computes what `on_cpu` does. Blocks.

    `must_be_faster` is for integrated GPUs, some of which are slower than their CPU.
    """
    gpus = usable_gpus(probe_wheel(engine.kernels, engine.build).devices)
    if not gpus:
        raise EngineError("it finds no GPU that it can use")
    trial = _Trial(engine, on_cpu, gpus, home)
    try:
        run_on_new_loop(asyncio.wait_for(trial.compare(), _SECONDS))
        if must_be_faster and all(gpu.kind == "igpu" for gpu in gpus):
            run_on_new_loop(asyncio.wait_for(trial.race(), _SECONDS))
    except TimeoutError:
        raise EngineError("it hung in its test") from None
    except InvalidRequest as error:
        raise EngineError(str(error)) from None
    finally:
        trial.scratch.remove()


class _Trial:
    def __init__(self, engine: Engine, on_cpu: Engine, gpus: list[Device], home: Path) -> None:
        self._engine, self._on_cpu, self._gpus, self._home = engine, on_cpu, gpus, home
        self.scratch = Scratch(home / "run")

    async def compare(self) -> None:
        """Each GPU takes the whole model, and the first also shares it with the CPU."""
        model = write_random_model(self.scratch.path / "small.gguf", 256, _LAYERS)
        async with self._serving(model) as worker:
            expected = await _logprobs(worker)
        for at, layers in [*((at, _LAYERS + 1) for at in range(len(self._gpus))), (0, _LAYERS)]:
            async with self._serving(model, at, layers) as worker:
                found = await _logprobs(worker)
            error = max(map(_distance, expected, found))
            if error > _MOST_ERROR:
                raise EngineError(
                    f"on {self._gpus[at].description} its results differ from the CPU's, "
                    f"by {error:.2g} in a logprob"
                )

    async def race(self) -> None:
        # Too large for a CPU's caches.
        model = write_random_model(self.scratch.path / "large.gguf", 2048, _LAYERS)
        seconds = []
        for layers in (0, _LAYERS + 1):
            async with self._serving(model, 0, layers) as worker:
                seconds.append(min([await _turn_seconds(worker) for _ in range(2)]))
        if seconds[1] > seconds[0]:
            raise EngineError(f"it measured {seconds[0] / seconds[1]:.0%} of the CPU's speed")

    def _serving(
        self, model: Path, gpu: int = 0, layers: int = 0
    ) -> contextlib.AbstractAsyncContextManager[Worker]:
        plan = Plan(512, 512, tokens=512, slots=1, batch=512, threads=performance_cores())
        if layers:
            names = ("RAM", *(each.name for each in self._gpus))
            devices = tuple(DeviceMemory(name, 0) for name in names)
            plan = replace(plan, gpu_layers=layers, main_gpu=gpu, devices=devices)
        engine = self._engine if layers else self._on_cpu
        return serving(engine, model, replace(plan, repacks=not engine.own_kernels), self._home)


async def _complete(worker: Worker, length: int, **fields: Any) -> Any:
    # The engine holds back what it has to say of a byte that is no whole character.
    letter = [[3 + ord("a"), 1000]]
    body = {"prompt": _PROMPT[:length], "temperature": 0, "logit_bias": letter}
    return await worker.call("/completion", body | fields)


async def _logprobs(worker: Worker) -> list[dict[int, float | None]]:
    replies = [await _complete(worker, n, n_predict=1, n_probs=VOCABULARY) for n in _LENGTHS]
    firsts = ((reply.get("completion_probabilities") or [{}])[0] for reply in replies)
    return [{t["id"]: t["logprob"] for t in first.get("top_logprobs", ())} for first in firsts]


def _distance(expected: dict[int, float | None], found: dict[int, float | None]) -> float:
    """The root of the mean square. The engine writes a NaN as null."""
    pairs = [(value, found.get(token)) for token, value in expected.items()]
    squares = [math.inf if a is None or b is None else (a - b) ** 2 for a, b in pairs]
    return math.sqrt(sum(squares) / len(squares)) if squares else math.inf


async def _turn_seconds(worker: Worker) -> float:
    """For a turn of a chat, in which half as many tokens are written as read."""
    timings = (await _complete(worker, 256, n_predict=24, cache_prompt=False))["timings"]
    return float(1 / timings["prompt_per_second"] + 0.5 / timings["predicted_per_second"])
