"""One streamed request, pinned to one slot."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from corral.core.sampling import Sampling
from corral.engine.prompts import Prompt
from corral.engine.worker import Worker

_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "penalty_window": "repeat_last_n",
    "ignore_eos": "ignore_eos",
}
# The engine reads the 32-bit seed above this one as "random".
_SEEDS = 2**32 - 1


@dataclass(frozen=True, slots=True)
class Controls:
    """Stop strings are not among them: the engine loses text that only starts like one."""

    sampling: Sampling
    max_tokens: int
    reuse: bool = True


@dataclass(slots=True)
class Generation:
    """The state of the request. A listener sees it after each event, and says whether to go on."""

    text: str = ""
    """What the last event added."""
    cached_tokens: int = 0
    read_tokens: int = 0
    generated_tokens: int = 0
    ids: list[int] = field(default_factory=list)
    ended: Literal["eos", "limit"] | None = None


async def generate(
    worker: Worker,
    slot: int,
    prompt: Prompt,
    controls: Controls,
    state: Generation,
    listener: Callable[[Generation], bool],
) -> None:
    def on_event(event: dict[str, Any]) -> bool:
        if progress := event.get("prompt_progress"):
            state.cached_tokens, state.read_tokens = progress["cache"], progress["processed"]
            return True
        state.text = event["content"]
        state.generated_tokens = event["tokens_predicted"]
        if event["stop"]:
            state.ended = "limit" if event["stop_type"] == "limit" else "eos"
            return True
        state.ids += event["tokens"]
        return listener(state)

    body = request_body(slot, controls) | {
        "prompt": prompt.tokens,
        # Otherwise the last event repeats the prompt and every setting.
        "response_fields": ["content", "stop", "stop_type", "tokens_predicted"],
    }
    await worker.call("/completion", body, on_event)


def request_body(slot: int, controls: Controls) -> dict[str, Any]:
    sampling = controls.sampling
    body: dict[str, Any] = {
        "id_slot": slot,
        "stream": True,
        # The engine notices that a client left only when it writes, so make it write in prefill.
        "return_progress": True,
        "n_predict": controls.max_tokens,
        "cache_prompt": controls.reuse,
    }
    for ours, theirs in _SAMPLING_NAMES.items():
        if (value := getattr(sampling, ours)) is not None:
            body[theirs] = value
    if sampling.seed is not None:
        body["seed"] = sampling.seed % _SEEDS
    if sampling.logit_bias:
        body["logit_bias"] = list(sampling.logit_bias.items())
    return body
