"""A request as JSON: the library's own arguments, with no file, function or class."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from corral.core.checks import limits
from corral.core.configuration.config import checked
from corral.core.configuration.settings import LoadSettings, ModelSettings
from corral.core.errors import InvalidRequest, InvalidSetting
from corral.core.types.messages import Image, Message, call_as_dict
from corral.core.types.request import Chat, Choices, Gbnf, JsonSchema, NamedTool, Regex, Request


def encode_request(request: Request) -> dict[str, Any]:
    """`chat_request`, or with `raw` `completion_request`, makes the same request of it."""
    options = request.sampling.model_dump(exclude_none=True) | _constraint(request)
    for name in ("n", "logprobs", "prompt_logprobs", "adapters", "cache", "repeatable"):
        options[name] = getattr(request, name)
    prompt = request.prompt
    if not isinstance(prompt, Chat):
        options["suffix"] = prompt.suffix
        return {
            "prompt": prompt.prefix,
            "raw": True,
            "options": options,
            "scored_from": request.scored_from,
        }
    choice = prompt.tool_choice
    options |= {
        "tools": [asdict(tool) | {"native_parameters": None} for tool in prompt.tools],
        "tool_choice": choice.name if isinstance(choice, NamedTool) else choice,
        "parallel_tool_calls": prompt.parallel_tool_calls,
        "reasoning": prompt.reasoning,
        "chat_template_kwargs": dict(prompt.template_variables),
    }
    return {"prompt": [_message(message) for message in prompt.messages], "options": options}


def callers_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a server takes from a caller. The rest would change a worker that others share."""
    given = {name: value for name, value in settings.items() if value is not None}
    if shaping := sorted(given.keys() & LoadSettings.model_fields):
        raise InvalidSetting(
            f"The server decides how its models load, so {shaping[0]} cannot be set from here. "
            f"On its machine, run: corral config MODEL {shaping[0]}=VALUE"
        )
    typed = checked(ModelSettings, given)
    # JSON has no infinity.
    return given | ({"keep_alive": str(typed.keep_alive)} if "keep_alive" in given else {})


def _constraint(request: Request) -> dict[str, Any]:
    match request.constraint:
        case JsonSchema(schema):
            return {"schema": dict(schema)}
        case Regex(pattern):
            return {"regex": pattern}
        case Choices(options):
            return {"choices": options}
        case Gbnf(grammar):
            return {"grammar": grammar}
    return {}


def _message(message: Message) -> dict[str, Any]:
    parts = [
        part if isinstance(part, str) else {"type": "image", "image": _as_url(part)}
        for part in message.parts
    ]
    return {
        "role": message.role,
        "content": parts,
        "reasoning": message.reasoning,
        "tool_calls": [call_as_dict(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }


def _as_url(image: Image) -> str:
    content = image.source
    if isinstance(content, str):
        return content
    if isinstance(content, Path):
        try:
            if not (path := content.expanduser()).is_file():
                raise InvalidRequest(f"Cannot read the image {path}: it is no file.", "images")
            with path.open("rb") as file:
                # The server refuses what is over the limit.
                content = file.read(limits.IMAGE_BYTES + 1)
        except OSError as error:
            cause = f"Cannot read the image {image.source!s}: {error.strerror}."
            raise InvalidRequest(cause, "images") from None
    return f"data:;base64,{base64.b64encode(content).decode()}"
