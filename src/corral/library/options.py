"""The keyword arguments of the library's methods, and the request that they spell."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, cast

import pydantic

from corral.core.checks.validation import explain, suggest, validated
from corral.core.errors import InvalidReply, InvalidRequest
from corral.core.types.messages import Part, read_file, read_image, read_messages
from corral.core.types.reasoning import read_reasoning
from corral.core.types.reply import Reply
from corral.core.types.request import (
    Chat,
    Choices,
    Completion,
    Constraint,
    Gbnf,
    JsonSchema,
    NamedTool,
    Regex,
    Request,
    Tool,
    read_tool,
)
from corral.core.types.sampling import Sampling
from corral.library.tools.mcp_tool import McpTool

Conversation: TypeAlias = str | Sequence[Mapping[str, Any]]


class SamplingOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    penalty_window: int | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_penalty_last_n: int | None
    dry_sequence_breakers: Sequence[str] | None
    xtc_probability: float | None
    xtc_threshold: float | None
    top_n_sigma: float | None
    dynatemp_range: float | None
    dynatemp_exponent: float | None
    mirostat: int | None
    mirostat_tau: float | None
    mirostat_eta: float | None
    samplers: Sequence[str] | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | Mapping[int | str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    max_tokens: int | None
    ignore_eos: bool | None


class LoadOptions(SamplingOptions, total=False):
    ctx: int | None
    slots: int | None
    batch: int | None
    threads: int | None
    gpu_layers: int | None
    main_gpu: int | None
    tensor_split: Sequence[float] | None
    moe_cache_size: int | str | None
    kv_type: str | None
    flash_attention: bool | None
    mmap: bool | None
    mlock: bool | None
    numa: str | None
    rope_base: float | None
    rope_scale: float | None
    draft: str | Path | None
    speculate: bool | None
    keep_alive: float | str | None
    truncate: bool | None
    reasoning: bool | int | str | None
    template: str | Path | None
    projector: str | Path | None
    adapters: Sequence[str | Path] | Mapping[str, float] | Mapping[Path, float] | None


class _ReplyOptions(SamplingOptions, total=False):
    json: bool | None
    schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    n: int | None
    logprobs: bool | int | None
    prompt_logprobs: bool | int | None
    adapters: Mapping[str, float] | None
    cache: bool | None
    repeatable: bool | None


class CompleteOptions(_ReplyOptions, total=False):
    suffix: str | None


class ChatOptions(_ReplyOptions, total=False):
    system: str | None
    images: Sequence[str | Path | bytes] | None
    files: Sequence[str | Path | bytes] | None
    tools: Sequence[Callable[..., Any] | McpTool | Mapping[str, Any]] | None
    tool_choice: str | Callable[..., Any] | None
    parallel_tool_calls: bool | None
    reasoning: bool | int | str | None
    chat_template_kwargs: Mapping[str, Any] | None


def chat_request(prompt: Conversation, options: ChatOptions, *, paths: bool = True) -> Request:
    given = _known(options, ChatOptions)
    messages: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = list(read_messages(messages, paths=paths))
    if system := given.get("system"):
        turns[:0] = read_messages([{"role": "system", "content": system}], paths=False)
    images, files = (listed(given.get(name, ()), name) for name in ("images", "files"))
    if images or files:
        name = "images" if images else "files"
        at = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=None)
        if at is None:
            raise InvalidRequest(f"{name} need a user message to belong to.", name)
        parts: list[Part] = [read_file(source, "files", paths=paths) for source in files]
        parts += (read_image(source, "images", paths=paths) for source in images)
        turns[at] = replace(turns[at], parts=(*parts, *turns[at].parts))
    choice = given.get("tool_choice", "auto")
    if choice not in ("auto", "none", "required"):
        choice = NamedTool(choice if isinstance(choice, str) else name_of(choice))
    tools = tuple(map(_tool, listed(given.get("tools", ()), "tools")))
    parallel = given.get("parallel_tool_calls", True)
    if isinstance(reasoning := given.get("reasoning"), str):
        reasoning = read_reasoning(reasoning)
    if not isinstance(variables := given.get("chat_template_kwargs", {}), Mapping):
        raise InvalidRequest("chat_template_kwargs should be a dictionary.", "chat_template_kwargs")
    chat = Chat(tuple(turns), tools, choice, parallel, reasoning, template_variables=variables)
    return _request(chat, given)


def completion_request(prompt: str | Sequence[int], options: CompleteOptions) -> Request:
    given = _known(options, CompleteOptions)
    prefix = prompt if isinstance(prompt, str) else tuple(listed(prompt, "prompt"))
    suffix = string(given["suffix"], "suffix") if "suffix" in given else None
    return _request(Completion(prefix, suffix), given)


def with_parsed(reply: Reply, options: _ReplyOptions) -> Reply:
    """Only a whole answer has a value."""
    schema = options.get("schema")
    if reply.finish_reason != "stop" or (schema is None and not options.get("json")):
        return reply
    if schema is None or isinstance(schema, Mapping):
        return replace(reply, parsed=json.loads(reply.text))
    try:
        return replace(reply, parsed=pydantic.TypeAdapter(schema).validate_json(reply.text))
    except pydantic.ValidationError as error:
        message = f"The reply fits the schema, but not the class's own checks: {explain(error)[1]}"
        raise InvalidReply(message, reply.text) from None


def listed(value: Any, name: str) -> list[Any]:
    """Any iterable but a string, whose characters would pass for items."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        raise InvalidRequest(f"{name} should be a list.", name)
    return list(value.tolist() if hasattr(value, "tolist") else value)


def strings(value: Any, name: str) -> list[str]:
    return [string(item, f"{name}[{at}]") for at, item in enumerate(listed(value, name))]


def string(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidRequest(f"{name} should be a string, not {type(value).__name__}.", name)
    return value


def _request(prompt: Chat | Completion, given: dict[str, Any]) -> Request:
    sampling = {name: given[name] for name in Sampling.model_fields.keys() & given}
    if not isinstance(given.get("adapters", {}), Mapping):
        raise InvalidRequest("adapters should map each adapter's name to its scale.", "adapters")
    return Request(
        prompt,
        validated(Sampling, sampling),
        _constraint(given),
        given.get("n", 1),
        _alternatives(given.get("logprobs")),
        _alternatives(given.get("prompt_logprobs")),
        given.get("adapters"),
        given.get("cache", True),
        given.get("repeatable", False),
    )


def _alternatives(option: bool | int | None) -> int | None:
    return (0 if option else None) if isinstance(option, bool) else option


def _constraint(given: dict[str, Any]) -> Constraint | None:
    names = ("json", "schema", "regex", "choices", "grammar")
    match [name for name in names if given.get(name, False) is not False]:
        case []:
            return None
        case ["json"]:
            return JsonSchema({"type": "object"})
        case ["schema"] | ["json", "schema"]:
            schema = given["schema"]
            return JsonSchema(schema if isinstance(schema, Mapping) else _schema(schema, "schema"))
        case ["regex"]:
            return Regex(string(given["regex"], "regex"))
        case ["choices"]:
            return Choices(tuple(strings(given["choices"], "choices")))
        case ["grammar"]:
            return Gbnf(string(given["grammar"], "grammar"))
        case several:
            raise InvalidRequest(f"Give one of {' and '.join(several)}, not several.", several[0])


def _schema(typed: Any, name: str) -> dict[str, Any]:
    from corral.grammar import schema_of

    try:
        if not isinstance(typed, str):
            return schema_of(typed)
    except (pydantic.PydanticUserError, NameError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidRequest(f"{name}: no JSON Schema can be made: {cause}", name) from None
    raise InvalidRequest(f"{name} should be a class or a dictionary, not text.", name)


def name_of(tool: object) -> str:
    if isinstance(tool, McpTool):
        return tool.name
    named = tool.func if isinstance(tool, partial) else tool
    return str(getattr(named, "__name__", type(named).__name__))


def function_of(tool: Any) -> Callable[..., Any]:
    """An object's signature is that of its `__call__`."""
    is_plain = inspect.isroutine(tool) or isinstance(tool, type | partial)
    return cast(Callable[..., Any], tool if is_plain else tool.__call__)


def _tool(tool: Any) -> Tool:
    if isinstance(tool, McpTool):
        return Tool(tool.name, tool.description, tool.parameters, lenient=True)
    if not callable(tool):
        return read_tool(tool)
    parameters = _schema(function_of(tool), "tools")
    parameters.pop("description", None)
    about = tool.__doc__
    if isinstance(tool, partial):
        about = tool.func.__doc__
        # What the program has bound is not the model's to see, or to change.
        for name in tool.keywords:
            parameters["properties"].pop(name, None)
    return Tool(name_of(tool), inspect.cleandoc(about or ""), parameters)


def _known(options: Mapping[str, Any], shape: type) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - shape.__annotations__:
        hint = suggest(name, shape.__annotations__)
        raise InvalidRequest(f"{name} is not an option here.{hint}", name)
    return given
