"""What can be refused before a model is loaded."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from corral.core.checks import limits
from corral.core.checks.json_size import check_json
from corral.core.errors import InvalidRequest, PromptTooLong, Unsupported
from corral.core.types.request import Chat, Completion, NamedTool, Request, usable_tools
from corral.core.util.units import format_bytes
from corral.gguf.header import Header
from corral.gguf.traits import Mode, mode_of

_VERBS = {"generate": "writes text", "embed": "embeds", "rerank": "reranks"}
_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


def check_request(request: Request) -> None:
    _check_count("n", request.n, 1, limits.REPLIES)
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(request, name) is not None:
            _check_count(name, getattr(request, name), 0, limits.TOP_LOGPROBS)
    if request.constraint and request.sampling.ignore_eos:
        raise Unsupported("ignore_eos cannot go with a constraint, which must end.", "ignore_eos")
    if isinstance(request.prompt, Chat):
        _check_chat(request, request.prompt)
        _check_tools(request, request.prompt)
    else:
        _check_completion(request.prompt)


def check_size(characters: int) -> None:
    if characters > limits.PROMPT_BYTES:
        raise PromptTooLong(
            f"The prompt is too long: {format_bytes(characters)} of text, where the limit for any "
            f"model is {format_bytes(limits.PROMPT_BYTES)}."
        )


def check_mode(name: str, header: Header, wanted: Mode) -> None:
    if (mode := mode_of(header)) != wanted:
        raise Unsupported(
            f"{name} only {_VERBS[mode]}. Choose a model that {_VERBS[wanted]}.", "model"
        )


def _check_count(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InvalidRequest(f"{name} should be from {least} to {most}, but is {value!r}.", name)


def _check_completion(completion: Completion) -> None:
    if not completion.prefix and completion.suffix is None:
        raise InvalidRequest("The prompt is empty.", "prompt")
    if completion.suffix is not None and not isinstance(completion.prefix, str):
        raise Unsupported("suffix needs a prompt of text, not of token ids.", "suffix")
    check_size(len(completion.prefix) + len(completion.suffix or ""))


def _check_chat(request: Request, chat: Chat) -> None:
    if not any(m.text or m.images or m.files or m.tool_calls for m in chat.messages):
        raise InvalidRequest("The conversation is empty.", "messages")
    calls = [call for message in chat.messages for call in message.tool_calls]
    texts = sum(len(message.text) + len(message.reasoning) for message in chat.messages)
    check_size(texts + sum(len(call.raw_arguments) for call in calls))
    check_json((call.raw_arguments for call in calls), "tool_calls")
    images = sum(len(message.images) for message in chat.messages)
    if images > limits.IMAGES:
        raise InvalidRequest(f"There are {images} images; the limit is {limits.IMAGES}.", "images")
    if (files := sum(len(message.files) for message in chat.messages)) > limits.FILES:
        raise InvalidRequest(f"There are {files} files; the limit is {limits.FILES}.", "files")
    if images and request.prompt_logprobs is not None:
        raise Unsupported("prompt_logprobs cannot go with images.", "prompt_logprobs")
    if not isinstance(chat.reasoning, bool | str | None):
        _check_count("reasoning", chat.reasoning, 0, 2**31 - 1)
    _check_variables(chat.template_variables)
    last = chat.messages[-1]
    if last.role == "assistant":
        if last.tool_calls:
            raise InvalidRequest("The last message's tool calls have no results yet.", "messages")
        if len(chat.messages) == 1 or chat.messages[-2].role == "assistant" or last.images:
            raise InvalidRequest(
                "A last turn by the assistant is continued, so it must be text that follows "
                "another role's turn.",
                "messages",
            )
        if last.text and request.constraint:
            raise Unsupported(
                "A constraint binds the whole answer, so none of it can be prefilled."
            )


def _check_variables(variables: Mapping[str, Any]) -> None:
    name = "chat_template_kwargs"
    try:
        check_size(len(json.dumps(dict(variables), allow_nan=False)))
    except (TypeError, ValueError, RecursionError):
        raise InvalidRequest(f"{name} should map names to JSON values.", name) from None
    if taken := sorted(variables.keys() & _OWN_VARIABLES):
        raise InvalidRequest(f"{name} cannot set {taken[0]}, which Corral gives a template.", name)
    if not isinstance(variables.get("enable_thinking"), bool | None):
        raise InvalidRequest(f"{name}.enable_thinking should be true or false.", name)


def _check_tools(request: Request, chat: Chat) -> None:
    names = [tool.name for tool in chat.tools]
    if len(names) > limits.TOOLS:
        raise InvalidRequest(f"There are {len(names)} tools; the limit is {limits.TOOLS}.", "tools")
    usable_tools(chat.tools)
    check_size(sum(len(tool.description) for tool in chat.tools))
    choice = chat.tool_choice
    if isinstance(choice, NamedTool) and choice.name not in names:
        raise InvalidRequest(f"tool_choice names {choice.name}, which is no tool.", "tool_choice")
    if choice == "required" and not names:
        raise InvalidRequest("tool_choice is 'required', but there are no tools.", "tool_choice")
    if names and choice != "none":
        if request.logprobs is not None:
            raise Unsupported("logprobs cannot go with tools.", "logprobs")
        if request.sampling.ignore_eos:
            raise Unsupported("ignore_eos cannot go with tools.", "ignore_eos")
