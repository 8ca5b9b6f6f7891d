"""The options that OpenAI's routes and llama-server's own have in common."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import ConfigDict

from corral.core import limits
from corral.core.errors import InvalidRequest
from corral.core.request import Chat, Completion, Constraint, Gbnf, JsonSchema, Request
from corral.core.sampling import UNBOUNDED, Integer, Number, Sampling, llama_name
from corral.runtime.spec import Spec
from corral.server.http.bodies import Body, Neutral, read_sampling

_NEVER = -100


class Lora(Body):
    id: Integer
    scale: Number


class TemplateVariables(Body):
    """Whatever else a chat template reads is passed on as it is."""

    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None


class Options(Body):
    # These tune the engine's caches and drafts, or a sampler that `ONLY` keeps off.
    IGNORED = frozenset(
        {
            *("id_slot", "n_keep", "n_discard", "n_cache_reuse", "speculative"),
            *("timings_per_token", "return_progress", "dynatemp_exponent", "xtc_threshold"),
            *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
            *("mirostat_tau", "mirostat_eta"),
        }
    )
    ONLY: ClassVar[Neutral] = {
        "mirostat": (0,),
        "dry_multiplier": (0,),
        "xtc_probability": (0,),
        "dynatemp_range": (0,),
        "top_n_sigma": (-1, 0),
        "min_keep": (0, 1),
        "post_sampling_probs": (False,),
    }

    model: str | None = None
    stream: bool = False
    n: Integer = 1
    max_tokens: Integer | None = None
    n_predict: Integer | None = None
    temperature: Number | None = None
    top_k: Integer | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    typical_p: Number | None = None
    repeat_penalty: Number | None = None
    repetition_penalty: Number | None = None
    repeat_last_n: Integer | None = None
    frequency_penalty: Number | None = None
    presence_penalty: Number | None = None
    logit_bias: dict[str, Number | bool] | list[tuple[int, Number | bool]] | None = None
    seed: Integer | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    lora: list[Lora] | None = None
    cache_prompt: bool = True
    cache: bool = True
    repeatable: bool = False

    def request(
        self,
        spec: Spec,
        prompt: Chat | Completion,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> Request:
        schema = None if self.json_schema is None else JsonSchema(self.json_schema)
        given = [c for c in (constraint, schema, self.grammar and Gbnf(self.grammar)) if c]
        if len(given) > 1:
            raise InvalidRequest("Give one of response_format, json_schema and grammar.", "grammar")
        return Request(
            prompt,
            self._sampling(),
            given[0] if given else None,
            self.n,
            logprobs,
            prompt_logprobs,
            self._adapters(spec),
            self.cache and self.cache_prompt,
            self.repeatable,
        )

    def _sampling(self) -> Sampling:
        given, spellings = vars(self), {}
        values: dict[str, Any] = {}
        for ours in Sampling.model_fields:
            names = ["max_completion_tokens"] * (ours == "max_tokens") + [llama_name(ours), ours]
            if theirs := next((name for name in names if given.get(name) is not None), None):
                value, spellings[ours] = given[theirs], theirs
                values[ours] = UNBOUNDED.get(ours, value) if value == -1 else value
        if values.get("seed"):
            values["seed"] %= 2**64
        if self.logit_bias is not None:
            biases = dict(self.logit_bias).items()
            values["logit_bias"] = {id: _NEVER if bias is False else bias for id, bias in biases}
        if self.stop == "":
            del values["stop"]
        return read_sampling(values, spellings)

    def _adapters(self, spec: Spec) -> dict[str, float] | None:
        if self.lora is None:
            return None
        names = [path.stem for path, _ in spec.adapters]
        if not all(0 <= item.id < len(names) for item in self.lora):
            raise InvalidRequest("lora names an id that /lora-adapters does not list.", "lora")
        return {names[item.id]: item.scale for item in self.lora}


def read_prompts(prompt: Any) -> list[str | tuple[int, ...]]:
    """A text, a list of token ids, or a list of either."""

    def is_ids(value: object) -> bool:
        return isinstance(value, list) and set(map(type, value)) <= {int}

    prompts = prompt if isinstance(prompt, list) and not is_ids(prompt) else [prompt]
    if not all(isinstance(each, str) or is_ids(each) for each in prompts):
        raise InvalidRequest(
            "prompt should be a text, a list of token ids, or a list of either.", "prompt"
        )
    return [each if isinstance(each, str) else tuple(each) for each in prompts]


def check_batch(prompts: int, n: int) -> None:
    if prompts * max(n, 1) > limits.REPLIES:
        raise InvalidRequest(
            f"{prompts} prompts with n={n} are over the limit of {limits.REPLIES} replies.", "n"
        )
