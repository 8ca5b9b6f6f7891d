"""A request that has passed its checks, with all that can be worked out before a worker is free."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.messages import Message, Role
from corral.core.request import Chat, JsonSchema, Request, Tool
from corral.core.settings import Settings
from corral.engine.process.launch import Files
from corral.runtime.request.checks import check_mode
from corral.runtime.spec import Spec
from corral.store.package import Package

if TYPE_CHECKING:
    from corral.grammar import Binding


@dataclass(frozen=True, slots=True)
class Offer:
    """A tool that the model may call."""

    tool: Tool
    native: Tool
    """The same, with only what the engine's own tool grammar can take."""
    native_is_exact: bool

    def arguments(self) -> Binding:
        """Its grammar also closes the call, since models write both braces as one token."""
        from corral.grammar import bind

        schema = JsonSchema({"type": "object", **self.tool.parameters})
        return bind(schema, before=" ", after="}", parameter=f"tools ({self.tool.name})")


@dataclass(frozen=True, slots=True)
class Job:
    spec: Spec
    request: Request
    scales: tuple[float, ...]
    binding: Binding | None = None
    offers: Mapping[str, Offer] = field(default_factory=dict)


async def prepare(spec: Spec, files: Files, request: Request, settings: Settings) -> Job:
    """`request` has passed `check_request`."""
    check_mode(spec.name, files.header, "generate")
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    if chat:
        chat = replace(chat, messages=_with_opening(spec.model.package, chat.messages))
    if chat and chat.tool_choice == "none":
        # A model that sees tools may write a call whatever it is told.
        chat = replace(chat, tools=())
    if chat and any(message.images for message in chat.messages):
        if not files.projector:
            raise Unsupported(f"{spec.name} has no projector, so it cannot see images.", "images")
        from corral.runtime.request.images import with_plain_images

        chat = await asyncio.to_thread(with_plain_images, chat, settings)
    sampling = request.sampling.over(spec.settings)
    if request.constraint or (chat and chat.tools):
        sampling = sampling.model_copy(update={"ignore_eos": None})
    request = replace(request, prompt=chat or request.prompt, sampling=sampling)
    job = Job(spec, request, _scales(files, request.adapters))
    if request.constraint or (chat and chat.tools):
        return await asyncio.to_thread(_with_grammars, job, chat.tools if chat else ())
    return job


def _with_opening(package: Package, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The model's own system message gives way to the conversation's."""
    opening = [Message(cast(Role, role), (text,)) for role, text in package.messages]
    if messages[0].role == "system":
        return (messages[0], *opening, *messages[1:])
    system = [Message("system", (package.system,))] if package.system else []
    return (*system, *opening, *messages)


def _with_grammars(job: Job, tools: tuple[Tool, ...]) -> Job:
    from corral.engine.client.tool_schemas import native_parameters
    from corral.grammar import bind

    offers = {}
    for tool in tools:
        if tool.parameters.get("type", "object") != "object":
            raise InvalidRequest(f"The parameters of {tool.name} should be an object.", "tools")
        parameters, exact = native_parameters({"type": "object", **tool.parameters})
        offers[tool.name] = Offer(tool, replace(tool, parameters=parameters), exact)
        offers[tool.name].arguments()
    constraint = job.request.constraint
    return replace(job, binding=bind(constraint) if constraint else None, offers=offers)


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
