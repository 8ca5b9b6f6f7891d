"""The one request type. The library and every HTTP dialect build it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.messages import Message
from corral.core.reasoning import Reasoning
from corral.core.sampling import Sampling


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
    name: str
    description: str
    parameters: Mapping[str, Any]


def read_tool(item: object) -> Tool:
    """A tool in OpenAI's shape, with or without the `function` wrapper."""
    if not isinstance(item, Mapping):
        raise InvalidRequest("Each of tools should be an object.", "tools")
    if item.get("type", "function") != "function":
        raise Unsupported(f"Tools of type {item['type']!r} are not supported.", "tools")
    function = item.get("function", item)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequest("Each of tools needs a function with a name.", "tools")
    description, parameters = function.get("description") or "", function.get("parameters") or {}
    if not isinstance(description, str) or not isinstance(parameters, Mapping):
        raise InvalidRequest(
            f"The tool {function['name'][:200]} needs text as its description, and a JSON Schema "
            "as its parameters.",
            "tools",
        )
    return Tool(function["name"], description, parameters or {"type": "object", "properties": {}})


@dataclass(frozen=True, slots=True)
class NamedTool:
    name: str


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation for the chat template. A last turn by the assistant is continued.

    A `reasoning` of None leaves it to the setting, or else to the model. With `reasoning_optional`
    it is only a ceiling, which a model that cannot reason meets too. With `trim`, the oldest turns
    give way if the conversation is too long.
    """

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning | None = None
    reasoning_optional: bool = False
    trim: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Completion:
    """Raw text or token ids to continue. With `suffix`, the gap between the two is filled."""

    prefix: str | tuple[int, ...]
    suffix: str | None = None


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
