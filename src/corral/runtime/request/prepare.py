"""A request that has passed its checks, with all that can be worked out before a worker is free."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.messages import Message, Role
from corral.core.reasoning import Reasoning
from corral.core.request import Chat, Request
from corral.core.settings import Settings
from corral.engine.process.launch import Files
from corral.runtime.request.checks import check_mode
from corral.runtime.spec import Spec
from corral.store.package import Package

if TYPE_CHECKING:
    from corral.grammar import Binding, Parameters


@dataclass(frozen=True, slots=True)
class Job:
    spec: Spec
    request: Request
    scales: tuple[float, ...]
    binding: Binding | None = None
    tools: Mapping[str, Parameters] = field(default_factory=dict)
    """What each tool's calls must satisfy. The request has them as the engine may see them."""


async def prepare(spec: Spec, files: Files, request: Request, settings: Settings) -> Job:
    """`request` has passed `check_request`."""
    check_mode(spec.name, files.header, "generate")
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    if chat:
        chat = replace(chat, messages=_with_opening(spec.model.package, chat.messages))
        chat = _with_reasoning(chat, spec.settings.reasoning)
    if chat and chat.tool_choice == "none":
        # A model that sees tools may write a call whatever it is told.
        chat = replace(chat, tools=())
    if chat and any(message.images for message in chat.messages):
        if not files.projector:
            raise Unsupported(f"{spec.name} has no projector, so it cannot see images.", "images")
        from corral.runtime.request.images import with_plain_images

        chat = await with_plain_images(chat, settings)
    sampling = request.sampling.over(spec.settings)
    if request.constraint or (chat and chat.tools):
        sampling = sampling.model_copy(update={"ignore_eos": None})
    request = replace(request, prompt=chat or request.prompt, sampling=sampling)
    job = Job(spec, request, _scales(files, request.adapters))
    if request.constraint or (chat and chat.tools):
        return await asyncio.to_thread(_with_grammars, job)
    return job


def _with_opening(package: Package, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The model's own system message gives way to the conversation's."""
    opening = [Message(cast(Role, role), (text,)) for role, text in package.messages]
    if messages[0].role == "system":
        return (messages[0], *opening, *messages[1:])
    system = [Message("system", (package.system,))] if package.system else []
    return (*system, *opening, *messages)


def _with_reasoning(chat: Chat, setting: Reasoning | None) -> Chat:
    """What the request leaves open comes from the setting, which is only a ceiling."""
    switch = chat.template_variables.get("enable_thinking")
    if switch is False or chat.reasoning is None:
        wanted = setting if switch is None or (switch and setting) else switch
        return replace(chat, reasoning=wanted, reasoning_optional=True)
    return chat


def _with_grammars(job: Job) -> Job:
    from corral.engine.chat.tool_schemas import native_parameters
    from corral.grammar import bind, read_parameters

    request, tools = job.request, {}
    if isinstance(chat := request.prompt, Chat):
        shown = []
        for tool in chat.tools:
            if tool.parameters.get("type", "object") != "object":
                raise InvalidRequest(f"The parameters of {tool.name} should be an object.", "tools")
            safe = native_parameters({"type": "object", **tool.parameters})
            shown.append(replace(tool, parameters=safe))
            tools[tool.name] = read_parameters(tool.name, tool.parameters)
        request = replace(request, prompt=replace(chat, tools=tuple(shown)))
    binding = bind(request.constraint) if request.constraint else None
    return replace(job, request=request, binding=binding, tools=tools)


def _scales(files: Files, wanted: Mapping[str, float] | None) -> tuple[float, ...]:
    """A request's adapters replace the model's own scales; those that it leaves out are off."""
    if wanted is None:
        return tuple(scale for _, scale in files.adapters)
    names = [path.stem for path, _ in files.adapters]
    scales = [0.0] * len(names)
    for name, scale in wanted.items():
        if name not in names:
            loaded = ", ".join(names) or "none"
            raise InvalidRequest(f"No adapter is named {name}. Loaded: {loaded}.", "adapters")
        if not isinstance(scale, int | float) or not abs(scale) <= 100:
            raise InvalidRequest(f"The scale of {name} should be from -100 to 100.", "adapters")
        scales[names.index(name)] = float(scale)
    return tuple(scales)
