"""A request that has passed its checks, with all that can be worked out before a worker is free."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from corral.core.checks import notices
from corral.core.configuration.settings import Settings
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.callers import caching_for
from corral.core.types.messages import Image, Message, Role, with_whole_calls, without_images
from corral.core.types.reasoning import Reasoning
from corral.core.types.request import Chat, Request
from corral.core.types.sampling import Sampling
from corral.engine.process.launch import Files
from corral.runtime.models.spec import Spec
from corral.runtime.request.checks import check_mode, check_request
from corral.runtime.request.length_check import LengthCheck
from corral.store.local.package import Package

if TYPE_CHECKING:
    from corral.grammar import Binding, Parameters

# The infill sampler compares each pair of tokens that reach it, and holds up every slot meanwhile.
_INFILL_TOKENS, _USUAL_TOP_K = 256, 40


@dataclass(frozen=True, slots=True)
class Job:
    spec: Spec
    request: Request
    scales: tuple[float, ...]
    binding: Binding | None = None
    tools: Mapping[str, Parameters] = field(default_factory=dict)
    """What each tool's calls must satisfy."""
    only_reads: bool = False
    """Its cap was 0 tokens, or it only scores continuations."""
    length: LengthCheck = field(default_factory=LengthCheck)

    @property
    def is_private(self) -> bool:
        """Whether it takes nothing from the prefix cache, and leaves nothing there."""
        return self.request.repeatable or not (self.request.cache and self.spec.caller.cache)


async def prepare(spec: Spec, files: Files, request: Request, settings: Settings) -> Job:
    """`request` has passed `check_request`."""
    check_mode(spec.name, files.header, "generate")
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    if chat:
        messages = with_whole_calls(chat.messages)
        chat = replace(chat, messages=_with_opening(spec.model.package, messages))
        chat = _with_reasoning(chat, spec.settings.reasoning)
        chat = replace(chat, trim=spec.settings.truncate if chat.trim is None else chat.trim)
    if chat and chat.tool_choice == "none":
        # A model that sees tools may write a call whatever it is told.
        chat = replace(chat, tools=())
    name = Path(spec.name).name if Path(spec.name).is_absolute() else spec.name
    if chat and any(message.files for message in chat.messages):
        from corral.runtime.request.documents import Reader

        partition = spec.caller.partition if request.cache and spec.caller.cache else None
        chat = await Reader(name, bool(files.projector), partition).without_files(chat)
        check_request(replace(request, prompt=replace(chat, tool_choice="none")))
    if chat and any(message.images for message in chat.messages):
        if files.projector:
            chat = await _with_usable_images(chat, settings)
        else:
            blind = Unsupported(f"{name} has no projector, so it cannot see images.", "images")
            chat = replace(chat, messages=without_images(chat.messages, lambda *_: blind))
    sampling = request.sampling.over(spec.settings)
    if is_bound := bool(request.constraint or (chat and chat.tools)):
        sampling = sampling.model_copy(update={"ignore_eos": None})
    sampling = _with_safe_infill(sampling, is_bound)
    if only_reads := sampling.max_tokens == 0 or request.scored_from > 0:
        # The engine samples a token in any case.
        sampling = sampling.model_copy(update={"max_tokens": 1})
    request = replace(request, prompt=chat or request.prompt, sampling=sampling)
    job = Job(spec, request, _scales(files, request.adapters), only_reads=only_reads)
    abandoned = threading.Event()
    try:
        with caching_for(spec.caller):
            return await asyncio.to_thread(_with_grammars, job, abandoned) if is_bound else job
    finally:
        abandoned.set()


async def _decoded(chat: Chat, settings: Settings) -> Chat:
    from corral.runtime.request.images import with_plain_images

    return await with_plain_images(chat, settings)


async def _with_usable_images(chat: Chat, settings: Settings) -> Chat:
    """If one cannot be fetched or decoded, each is tried alone to find it."""
    try:
        return await _decoded(chat, settings)
    except InvalidRequest:
        if not notices.lenient():
            raise
    messages, refusals = chat.messages, dict[Image, InvalidRequest]()
    # The newest first, since a fault there ends the request.
    for image in dict.fromkeys(image for message in messages[::-1] for image in message.images):
        try:
            await _decoded(Chat((Message("user", (image,)),)), settings)
        except InvalidRequest as error:
            refusals[image] = error
            messages = without_images(messages, lambda _, each: refusals.get(each))
    return await _decoded(replace(chat, messages=messages), settings)


def _with_safe_infill(sampling: Sampling, is_bound: bool) -> Sampling:
    """That sampler may also choose to end the reply where a grammar forbids it, which aborts."""
    samplers = sampling.samplers or ()
    if "infill" not in samplers:
        return sampling
    top_k = _USUAL_TOP_K if sampling.top_k is None else sampling.top_k
    is_narrow = "top_k" in samplers[: samplers.index("infill")] and 0 < top_k <= _INFILL_TOKENS
    if is_narrow and not is_bound:
        return sampling.model_copy(update={"top_k": top_k})
    cause = (
        f"The sampler infill must come after a top_k of 1 to {_INFILL_TOKENS}, and cannot go with "
        "a constraint or tools."
    )
    notices.tolerate(Unsupported(cause, "samplers"), "field", f"{cause} It was left out.")
    return sampling.model_copy(update={"samplers": tuple(s for s in samplers if s != "infill")})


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


def _with_grammars(job: Job, abandoned: threading.Event) -> Job:
    """Each tool can take a second or more, so it stops once nobody waits."""
    from corral.grammar import bind
    from corral.runtime.request.tools import read_schema

    request, tools = job.request, {}
    if isinstance(chat := request.prompt, Chat):
        shown = []
        for tool in chat.tools:
            if abandoned.is_set():
                return job
            safe, tools[tool.name] = read_schema(tool)
            shown.append(safe)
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
