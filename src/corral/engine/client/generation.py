"""One streamed request, pinned to one slot."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from corral.core.errors import EngineError, InvalidReply
from corral.core.types.events import ToolCallDelta
from corral.core.types.sampling import Sampling, llama_name
from corral.engine.client.grammars import Grammar
from corral.engine.client.prompts import Prompt
from corral.engine.client.worker import Worker

# The fields of `Sampling` that the engine does not get as they are.
_OWN_FIELDS = {"seed", "logit_bias", "stop", "max_tokens", "samplers"}
# The engine reads the 32-bit seed above this one as "random".
_SEEDS = 2**32 - 1
_LEAST_CHANCE = 1e-30
# How its parser says that a whole reply, or the next piece of one, breaks the format.
_PARSER_FAULTS = ("does not match the expected", "Invalid diff")


@dataclass(frozen=True, slots=True)
class Target:
    """A slot, and the scale of each of the worker's adapters for whatever runs there."""

    worker: Worker
    slot: int
    scales: tuple[float, ...] = ()

    @property
    def fields(self) -> dict[str, Any]:
        # A request that leaves out `lora` inherits the state of another adapter setting.
        lora = [{"id": number, "scale": scale} for number, scale in enumerate(self.scales)]
        return {"id_slot": self.slot, "lora": lora}


@dataclass(frozen=True, slots=True)
class Controls:
    """Stop strings are not among them: the engine loses text that only starts like one."""

    sampling: Sampling
    max_tokens: int
    reuse: bool = True
    grammar: Grammar | None = None
    logprobs: int | None = None
    end_at: str | None = None
    """A marker after which the engine reads nothing more into the slot."""
    markers: tuple[str, ...] = ()
    """Special tokens whose text the engine is to print."""


@dataclass(slots=True)
class Generation:
    """The state of the request. A listener sees it after each event, and says whether to go on."""

    # What the last event added.
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCallDelta, ...] = ()
    logprobs: dict[str, Any] | None = None
    # The totals. `ids` lacks all but the last token of a split character, and is empty in a chat.
    cached_tokens: int = 0
    read_tokens: int = 0
    read_seconds: float = 0.0
    generated_tokens: int = 0
    ids: list[int] = field(default_factory=list)
    ended: Literal["eos", "limit"] | None = None
    may_overrun: bool = True
    """If the call is cut short now, the engine writes on until it notices."""
    on_progress: Callable[[Generation], None] | None = None
    """Called as the prompt is read, which the listener does not hear of."""


Listener = Callable[[Generation], bool]


async def stream_completion(
    target: Target, prompt: Prompt, controls: Controls, state: Generation, listener: Listener
) -> None:
    parse = _read_chat if prompt.parsed else _read_completion

    ends = frozenset() if controls.sampling.ignore_eos else prompt.ends
    ends = controls.grammar.ends if controls.grammar else ends
    is_over, joiners = False, target.worker.vocabulary.joiner_filter(prompt.text)

    def on_event(event: dict[str, Any]) -> bool:
        nonlocal is_over
        if progress := event.get("prompt_progress"):
            state.cached_tokens, state.read_tokens = progress["cache"], progress["processed"]
            state.read_seconds = progress["time_ms"] / 1000
            if state.on_progress:
                state.on_progress(state)
            return True
        state.read_tokens = len(prompt.tokens)
        if is_over and not event["stop"]:
            state.ended = "eos"
            return False
        has_token = parse(event, state)
        state.may_overrun = has_token and state.generated_tokens < controls.max_tokens
        if not has_token:
            state.ended = "eos" if is_over else state.ended
            return True
        if state.ids and state.ids[-1] in ends:
            state.text, is_over = "", True
        if joiners:
            state.reasoning, state.text = joiners.text(state.reasoning), joiners.text(state.text)
            state.calls = tuple(
                replace(call, arguments=joiners.arguments(call.arguments)) for call in state.calls
            )
        return listener(state)

    body, sampler = target.fields | _fields(controls), target.worker.device_sampling
    # The engine's chat route brings a grammar of its own for tools.
    is_free = not (controls.grammar or (prompt.parsed and "tools" in (prompt.body or ())))
    is_scored = controls.logprobs is not None
    if is_free and not is_scored and sampler.suits(controls.sampling, controls.max_tokens):
        body["backend_sampling"] = True
    if prompt.parsed and prompt.body:
        body |= prompt.body | {"timings_per_token": True}
        if "tools" in body:
            body["parallel_tool_calls"] = True
        try:
            await target.worker.call("/v1/chat/completions", body, on_event)
        except EngineError as error:
            if not any(sign in error.cause for sign in _PARSER_FAULTS):
                raise
            raise InvalidReply(
                "The model broke its own format for reasoning or tool calls."
            ) from None
    else:
        # Otherwise the last event repeats the prompt and every setting.
        wanted = ["stop", "stop_type", "tokens_predicted"]
        body |= {"prompt": prompt.field, "response_fields": wanted}
        await target.worker.call("/completion", body, on_event)
    if controls.max_tokens:
        sampler.note_reply(state.generated_tokens)


def _read_completion(event: dict[str, Any], state: Generation) -> bool:
    state.generated_tokens = event["tokens_predicted"]
    if event["stop"]:
        state.ended = "limit" if event["stop_type"] == "limit" else "eos"
        return False
    state.text = event["content"]
    state.ids += event["tokens"]
    # A drafted token has none.
    state.logprobs = (event.get("completion_probabilities") or [None])[0]
    return True


def _read_chat(event: dict[str, Any], state: Generation) -> bool:
    if timings := event.get("timings"):
        state.generated_tokens = timings["predicted_n"]
    (choice,) = event["choices"]
    if reason := choice["finish_reason"]:
        state.ended = "limit" if reason == "length" else "eos"
        return False
    delta = choice["delta"]
    state.text = delta.get("content") or ""
    state.reasoning = delta.get("reasoning_content") or ""
    functions = ((call["index"], call.get("function", {})) for call in delta.get("tool_calls", ()))
    state.calls = tuple(
        ToolCallDelta(index, function.get("arguments", ""), name=function.get("name"))
        for index, function in functions
    )
    return True


def _fields(controls: Controls) -> dict[str, Any]:
    sampling = controls.sampling
    body: dict[str, Any] = {
        "stream": True,
        # The engine notices that a client left only when it writes, so make it write in prefill.
        "return_progress": True,
        "n_predict": controls.max_tokens,
        "cache_prompt": controls.reuse,
    }
    for name, value in vars(sampling).items():
        if value is not None and name not in _OWN_FIELDS:
            body[llama_name(name)] = value
    if sampling.seed is not None:
        body["seed"] = sampling.seed % _SEEDS
    if sampling.samplers is not None:
        body["samplers"] = ["typ_p" if name == "typical_p" else name for name in sampling.samplers]
    if sampling.dry_sequence_breakers == ():
        # The engine refuses an empty list, and skips an empty text.
        body["dry_sequence_breakers"] = [""]
    if sampling.xtc_threshold == 0:
        # At 0 it would keep only the least likely token, which may be a forbidden one.
        body["xtc_threshold"] = _LEAST_CHANCE
    if sampling.logit_bias:
        body["logit_bias"] = list(sampling.logit_bias.items())
    if controls.end_at:
        body["stop"] = [controls.end_at]
    if controls.grammar:
        body["grammar"] = controls.grammar.text
    if controls.markers:
        body["preserved_tokens"] = controls.markers
    if controls.logprobs is not None:
        body["n_probs"] = max(controls.logprobs, 1)
    return body
