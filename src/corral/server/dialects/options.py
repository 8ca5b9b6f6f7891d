"""The options that OpenAI's routes and llama-server's own have in common."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field

from corral.core.checks import limits, notices
from corral.core.configuration.settings import Duration
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.events import Prefilled, Timings, Usage
from corral.core.types.request import Chat, Completion, Constraint, Gbnf, JsonSchema, Request
from corral.core.types.sampling import (
    UNBOUNDED,
    BiasedText,
    Integer,
    Number,
    Sampling,
    llama_name,
    sampler_named,
)
from corral.runtime.models.spec import Spec
from corral.server.http.bodies import Body, Caching, Neutral, read_sampling
from corral.server.service import Service

# Apps send a field that the user left blank.
KeepAlive = Annotated[
    Duration | None, BeforeValidator(lambda given: None if given == "" else given)
]
_NEVER = -100
# llama-server also takes the order of its samplers as a word of these letters.
_LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "y": "typical_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
    "i": "infill",
}


class Lora(Body):
    id: Integer
    scale: Number


class TemplateVariables(Body):
    """Whatever else a chat template reads is passed on as it is."""

    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None


class Templated(Body):
    """Apps put the switch for reasoning among the template's variables, or beside them."""

    chat_template_kwargs: TemplateVariables = Field(default_factory=TemplateVariables)
    enable_thinking: bool | None = None

    @property
    def template_variables(self) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs)
        if variables["enable_thinking"] is None:
            variables["enable_thinking"] = self.enable_thinking
        return variables


class ModelChoice(Caching):
    """Apps that know Ollama send its `keep_alive` on every route."""

    model: str | None = None
    keep_alive: KeepAlive = None

    def spec(self, service: Service) -> Spec:
        lasting = {} if self.keep_alive is None else {"keep_alive": self.keep_alive}
        return service.find(self.model, lasting)


class Options(ModelChoice):
    # These tune the engine's caches and drafts.
    IGNORED = frozenset({"id_slot", "n_keep", "n_discard", "n_cache_reuse", "speculative"})
    ONLY: ClassVar[Neutral] = {
        "min_keep": (0, 1),
        "post_sampling_probs": (False,),
        "timings_per_token": (False,),
    }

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
    dry_multiplier: Number | None = None
    dry_base: Number | None = None
    dry_allowed_length: Integer | None = None
    dry_penalty_last_n: Integer | None = None
    dry_sequence_breakers: list[str] | str | None = None
    xtc_probability: Number | None = None
    xtc_threshold: Number | None = None
    top_n_sigma: Number | None = None
    dynatemp_range: Number | None = None
    dynatemp_exponent: Number | None = None
    mirostat: Integer | None = None
    mirostat_tau: Number | None = None
    mirostat_eta: Number | None = None
    samplers: list[str] | str | None = None
    logit_bias: dict[str, Number | bool] | list[tuple[int | BiasedText, Number | bool]] | None = (
        None
    )
    seed: Integer | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    lora: list[Lora] | None = None
    cache_prompt: bool = True
    repeatable: bool = False
    return_progress: bool = False

    def request(
        self,
        spec: Spec,
        prompt: Chat | Completion,
        constraint: Constraint | None = None,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> Request:
        # An app's form sends both fields, with an empty one for "none".
        is_blank = self.json_schema == {} and self.grammar is not None
        schema = None if self.json_schema is None or is_blank else JsonSchema(self.json_schema)
        given = [c for c in (constraint, schema, self.grammar and Gbnf(self.grammar)) if c]
        if len(given) > 1:
            raise InvalidRequest("Give one of response_format, json_schema and grammar.", "grammar")
        sampling = self._sampling()
        has_tools = isinstance(prompt, Chat) and prompt.tools and prompt.tool_choice != "none"
        if sampling.ignore_eos and (given or has_tools) and (lenient := notices.lenient()):
            lenient.add("field", "ignore_eos was ignored: a constraint or a tool call must end.")
            sampling = sampling.model_copy(update={"ignore_eos": None})
        return Request(
            prompt,
            sampling,
            given[0] if given else None,
            self.n,
            logprobs,
            prompt_logprobs,
            self._adapters(spec),
            self.cache_prompt,
            self.repeatable,
            self.return_progress and self.stream,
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
        if self.samplers is not None:
            values["samplers"] = _known_samplers(self.samplers)
        # Both stand for the default, in llama-server.
        if self.dry_base is not None and self.dry_base < 1:
            del values["dry_base"]
        sampling = read_sampling(values, spellings)
        if isinstance(self.logit_bias, list):
            # Here digits in quotes are text, where as an object's key they are an id.
            return sampling.model_copy(update={"logit_bias": values["logit_bias"]})
        return sampling

    def _adapters(self, spec: Spec) -> dict[str, float] | None:
        if self.lora is None:
            return None
        names = [path.stem for path, _ in spec.adapters]
        if not all(0 <= item.id < len(names) for item in self.lora):
            raise InvalidRequest("lora names an id that /lora-adapters does not list.", "lora")
        return {names[item.id]: item.scale for item in self.lora}


def _known_samplers(given: list[str] | str) -> list[str]:
    names = [_LETTERS.get(letter, letter) for letter in given] if isinstance(given, str) else given
    for name in dict.fromkeys(names):
        if not sampler_named(name):
            refusal = Unsupported(f"The sampler {name[:100]} is not supported.", "samplers")
            notices.ignore(f"samplers.{name[:100]}", refusal)
    return list(filter(sampler_named, names))


def logprobs_for(chat: Chat, alternatives: int | None) -> int | None:
    """The engine has none for a reply that it searches for tool calls."""
    has_tools = chat.tools and chat.tool_choice != "none"
    if alternatives is not None and has_tools and (lenient := notices.lenient()):
        lenient.add("field", "logprobs was ignored: it cannot go with tools.")
        return None
    return alternatives


def progress_of(event: Prefilled) -> dict[str, Any]:
    counts = {"total": event.total, "cache": event.cached, "processed": event.done}
    return {"prompt_progress": counts | {"time_ms": round(event.seconds * 1000)}}


def timings_of(usage: Usage, timings: Timings) -> dict[str, Any]:
    """As llama-server reports them. Apps show a reply's speed from these."""
    fields: dict[str, float] = {"cache_n": usage.cached_tokens}
    for phase, count, seconds in (
        ("prompt", usage.prompt_tokens - usage.cached_tokens, timings.prompt_seconds),
        ("predicted", usage.completion_tokens, timings.generation_seconds),
    ):
        fields |= {
            f"{phase}_n": count,
            f"{phase}_ms": seconds * 1000,
            f"{phase}_per_token_ms": seconds * 1000 / count if count else 0,
            f"{phase}_per_second": count / seconds if seconds else 0,
        }
    return {"timings": fields}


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
