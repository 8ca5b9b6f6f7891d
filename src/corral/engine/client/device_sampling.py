"""Sampling on the GPU, where a request allows it and it measures faster.

It spares each token a copy of the logits and a pass over them on the CPU. But the engine allocates
its scratch memory anew as such a request starts and as it ends, which holds up every slot. So
both are timed at a model's first load, and a reply must be long enough to gain.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corral.core.errors import EngineError
from corral.core.types.sampling import Sampling
from corral.core.util.records import cache_record, read_record
from corral.engine.client import slot_files
from corral.engine.process.process import Crashed
from corral.gguf.traits import mode_of

if TYPE_CHECKING:
    from corral.engine.client.worker import Worker

_TIMED_TOKENS = 24
# Any other option, unless it is neutral, takes a sampler that the engine has only on the CPU.
_ALLOWED = {
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "ignore_eos"),
    *("stop", "max_tokens", "penalty_window"),
}
_NEUTRAL = {"typical_p": 1, "repetition_penalty": 1}
_NEWEST_SHARE = 1 / 8


@dataclass(slots=True)
class DeviceSampling:
    least_tokens: float = math.inf
    """From how many tokens a reply gains."""
    usual_tokens: float = 256
    """A moving average of the replies' lengths."""

    def suits(self, sampling: Sampling, max_tokens: int) -> bool:
        """Not with a seed, whose reply must not depend on the lengths of earlier ones."""
        is_plain = sampling.seed is None and all(
            name in _ALLOWED or value in (None, _NEUTRAL.get(name, 0))
            for name, value in vars(sampling).items()
        )
        return is_plain and min(max_tokens, self.usual_tokens) > max(self.least_tokens, 1)

    def note_reply(self, tokens: int) -> None:
        self.usual_tokens += (tokens - self.usual_tokens) * _NEWEST_SHARE


@dataclass(frozen=True, slots=True)
class _Timing:
    least_tokens: int | None


async def calibrate(worker: Worker, home: Path) -> DeviceSampling:
    """Raises Crashed if the worker dies of it. The next one then does without."""
    engine, plan, files = worker.engine, worker.plan, worker.launch.files
    if not (plan.gpu_layers and mode_of(files.header) == "generate"):
        return DeviceSampling()
    shape = (plan.slots, plan.batch, plan.tokens.bit_length(), plan.all_on_gpu, plan.speculates)
    key = hashlib.sha256(repr((engine.identity, str(files.weights), shape)).encode()).hexdigest()
    path = home / "engines" / "sampling" / f"{key[:16]}.json"
    if timing := read_record(path, _Timing):
        return DeviceSampling(timing.least_tokens or math.inf)
    least = None
    try:
        least = await _break_even(worker)
        await slot_files.erase(worker, 0)
    except EngineError as error:
        if not worker.process.alive:
            cache_record(path, _Timing(None))
            raise Crashed(error.cause, error.log) from None
    cache_record(path, _Timing(least))
    return DeviceSampling(least or math.inf)


async def _break_even(worker: Worker) -> int | None:
    async def timed(tokens: int, *, on_device: bool) -> Any:
        body = {"prompt": [0], "n_predict": tokens, "ignore_eos": True, "temperature": 2}
        body |= {"id_slot": 0, "cache_prompt": False, "backend_sampling": on_device}
        return (await worker.call("/completion", body))["timings"]

    # The first use of each loads its code.
    await timed(2, on_device=True)
    await timed(2, on_device=False)
    plain, device = [await timed(_TIMED_TOKENS, on_device=each) for each in (False, True)]
    saving = plain["predicted_per_token_ms"] - device["predicted_per_token_ms"]
    cost = 2 * max(device["prompt_ms"] - plain["prompt_ms"], 0)
    return math.ceil(cost / saving) + 1 if saving > 0 else None
