"""A request as JSON: the library's own arguments, with no file, function or class."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from corral.core.configuration.config import checked
from corral.core.configuration.settings import LoadSettings, ModelSettings
from corral.core.errors import InvalidSetting
from corral.core.types.attachments import message_as_dict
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
    return {"prompt": list(map(message_as_dict, prompt.messages)), "options": options}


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
