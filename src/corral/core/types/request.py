"""The one request type. The library and every HTTP dialect build it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from corral.core.checks import notices
from corral.core.checks.unknown_fields import pass_over
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.messages import Message
from corral.core.types.reasoning import Reasoning
from corral.core.types.sampling import Sampling


@dataclass(frozen=True, slots=True)
class JsonSchema:
    """JSON that is valid under `schema`."""

    schema: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Regex:
    """Text that `pattern` matches from start to end."""

    pattern: str


@dataclass(frozen=True, slots=True)
class Choices:
    """Exactly one of `options`."""

    options: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Gbnf:
    """Text that a grammar in llama.cpp's notation accepts."""

    grammar: str


Constraint: TypeAlias = JsonSchema | Regex | Choices | Gbnf


@dataclass(frozen=True, slots=True)
class Tool:
    """With `strict`, its whole schema is enforced or refused, even for a lenient request. With
    `lenient` it is a third party's, and what cannot be enforced is no reason to refuse any."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    strict: bool = False
    lenient: bool = False
    native_parameters: Mapping[str, Any] | None = None
    """Its schema as the engine's own grammars can take it, once the request is prepared."""


_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_TOOL_KEYS = {
    *("type", "function", "name", "description", "strict", "lenient", *_SCHEMA_KEYS),
    # These are for the caller's own program, or for a provider's cache and search.
    *("title", "annotations", "icons", "_meta", "meta", "execution", "cache_control"),
    *("outputSchema", "output_schema", "defer_loading", "eager_input_streaming"),
}


def read_tools(items: Iterable[object]) -> tuple[Tool, ...]:
    """Those that can be offered to a model. A notice names each of the others."""
    return usable_tools(read_tool(item) for item in items if not is_foreign(item, "function"))


def is_foreign(item: object, *kinds: str) -> bool:
    """Whether it is a tool of none of those types, such as one that a provider runs itself."""
    if not isinstance(item, Mapping) or (kind := item.get("type")) in (None, *kinds):
        return False
    refusal = Unsupported(f"Tools of type {kind!r:.100} are not supported.", "tools")
    notices.tolerate(refusal, "tool", f"A tool was left out. {refusal}")
    return True


def usable_tools(tools: Iterable[Tool]) -> tuple[Tool, ...]:
    kept: dict[str, Tool] = {}
    for tool in tools:
        if not re.fullmatch(r"[\w.:/-]{1,128}", tool.name):
            fault = f"The tool name {tool.name[:200]!r} should be 1 to 128 letters, digits or _.:/-"
        elif tool.name in kept:
            fault = f"Two tools are named {tool.name}."
        else:
            kept[tool.name] = tool
            continue
        if tool.strict:
            raise InvalidRequest(fault, "tools")
        notices.tolerate(InvalidRequest(fault, "tools"), "tool", f"A tool was left out. {fault}")
    return tuple(kept.values())


def read_tool(item: object) -> Tool:
    """A tool in OpenAI's shape, with or without the `function` wrapper, or MCP's or Anthropic's."""
    if not isinstance(item, Mapping):
        raise InvalidRequest("Each of tools should be an object.", "tools")
    if item.get("type") not in (None, "function", "custom"):
        raise Unsupported(f"Tools of type {item['type']!r} are not supported.", "tools")
    function = item.get("function", item)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequest("Each of tools needs a function with a name.", "tools")
    for key, value in (*function.items(), *(item.items() if item is not function else ())):
        if key not in _TOOL_KEYS and value is not None:
            pass_over(str(key), value, _TOOL_KEYS, "tools.")
    description = function.get("description") or ""
    parameters: object = next(filter(None, map(function.get, _SCHEMA_KEYS)), {})
    if not isinstance(description, str) or not isinstance(parameters, Mapping):
        raise InvalidRequest(
            f"The tool {function['name'][:200]} needs text as its description, and a JSON Schema "
            "as its parameters.",
            "tools",
        )
    parameters = parameters or {"type": "object", "properties": {}}
    strict = bool(function.get("strict") or item.get("strict"))
    return Tool(function["name"], description, parameters, strict, bool(function.get("lenient")))


@dataclass(frozen=True, slots=True)
class NamedTool:
    name: str


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation for the chat template. A last turn by the assistant is continued.

    A `reasoning` of None leaves it to the setting, or else to the model. With `reasoning_optional`
    it is only a ceiling, which a model that cannot reason meets too. With `trim`, the oldest turns
    give way if the conversation is too long; None leaves that to the setting `truncate`.
    """

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    reasoning_optional: bool = False
    trim: bool | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Completion:
    """Raw text or token ids to continue. With `suffix`, the gap between the two is filled.

    For an editor's sake, the reply ends at a line with less than `min_indent` spaces or tabs, and
    at the first line break after it has been written for `max_seconds`.
    """

    prefix: str | tuple[int, ...]
    suffix: str | None = None
    min_indent: int = 0
    max_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """`logprobs` and `prompt_logprobs` give the number of alternatives wanted for each token."""

    prompt: Chat | Completion
    sampling: Sampling = field(default_factory=Sampling)
    constraint: Constraint | None = None
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    adapters: Mapping[str, float] | None = None
    cache: bool = True
    repeatable: bool = False
    progress: bool = False
    """Whether `Prefilled` events are wanted."""
    scored_from: int = 0
    """The first token that `prompt_logprobs` covers. Unless it is 0, nothing is written."""
