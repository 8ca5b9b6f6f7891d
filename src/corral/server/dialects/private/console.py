"""The routes behind the console."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, cast

from pydantic import Field

from corral.core.types.events import Chunk, Event, Prefilled
from corral.core.util.streams import batches
from corral.library.options import ChatOptions, chat_request
from corral.planner.hardware import free_ram_bytes, total_ram_bytes
from corral.server.console import inventory, markdown
from corral.server.dialects.private.wire import NamedBody, dialect, lines
from corral.server.http.bodies import Body
from corral.server.http.dialect import Call, Stream, Write, line

_FRAME_SECONDS = 0.04
# Rendering competes with the model for cores, so a dear frame is followed by a longer pause.
_PAUSE_PER_CPU_SECOND = 10
_LONGEST_PAUSE_SECONDS = 2


class ChatBody(NamedBody):
    messages: list[Any]
    options: dict[str, Any] = Field(default_factory=dict)


class MarkdownBody(Body):
    texts: list[str]


@dialect.route("POST", "/_corral/chat", right="use")
async def chat(call: Call, body: ChatBody) -> Stream:
    """A reply in frames. Each has the new text, and the `blocks` that follow those `kept`."""
    spec = call.service.find(body.model)
    options = cast(ChatOptions, body.options)
    request = await call.work(lambda: chat_request(body.messages, options, paths=False))
    request = replace(request, progress=True)

    async def work(write: Write) -> None:
        text = markdown.GrowingText()
        async with aclosing(batches(partial(call.service.answer, spec, request))) as arriving:
            async for events in arriving:
                frame, cpu_seconds = await asyncio.to_thread(_frame, text, events)
                write(line(frame))
                if "finish_reason" not in frame:
                    pause = max(_FRAME_SECONDS, cpu_seconds * _PAUSE_PER_CPU_SECOND)
                    await asyncio.sleep(min(pause, _LONGEST_PAUSE_SECONDS))

    return lines(work)


def _frame(text: markdown.GrowingText, events: Sequence[Event]) -> tuple[dict[str, Any], float]:
    started, chunks = time.thread_time(), [event for event in events if isinstance(event, Chunk)]
    frame: dict[str, Any] = {}
    if chunks and (last := chunks[-1]).finish_reason:
        frame = {"finish_reason": last.finish_reason, "usage": last.usage, "timings": last.timings}
    elif isinstance(progress := events[-1], Prefilled):
        frame = {"read_share": progress.done / progress.total}
    frame["text"] = "".join(chunk.text for chunk in chunks)
    frame["reasoning"] = "".join(chunk.reasoning for chunk in chunks)
    frame["kept"], frame["blocks"] = text.add(frame["text"])
    return frame, time.thread_time() - started


@dialect.route("POST", "/_corral/markdown", right="use")
async def render(call: Call, body: MarkdownBody) -> list[list[markdown.Node]]:
    """The blocks of each text, for a chat that is opened again."""
    return [await asyncio.to_thread(markdown.render, text) for text in body.texts]


@dialect.route("GET", "/_corral/status", right="use", local=True)
async def status(call: Call) -> dict[str, Any]:
    """What this machine is doing. The console asks every second."""
    service = call.service
    return {
        "loaded": inventory.loaded(service),
        "may_manage": service.caller.is_owner,
        "pulls": service.pulls.listed() if service.caller.is_owner else [],
        "notices": service.notices.recent(service.caller.id),
        "troubles": service.troubles(),
        "queued": service.runtime.admissions.queued,
        "tokens": service.metrics.totals(service.caller.id),
        "ram": {"total_bytes": total_ram_bytes(), "free_bytes": free_ram_bytes()},
    }


@dialect.route("POST", "/_corral/pulls", right="manage", local=True)
async def pull(call: Call, body: NamedBody) -> None:
    """Begin a pull, which `/_corral/status` then lists."""
    call.service.check_overwrite(body.model)
    call.service.pulls.start(body.model)


@dialect.route("POST", "/_corral/pulls/cancel", right="manage", local=True)
async def cancel_pull(call: Call, body: NamedBody) -> None:
    """Stop a pull. What it has fetched is kept for the next."""
    await call.service.pulls.cancel(body.model)


@dialect.route("POST", "/_corral/pulls/dismiss", right="manage", local=True)
async def dismiss_pull(call: Call, body: NamedBody) -> None:
    """Take a pull that has ended off the list."""
    call.service.pulls.dismiss(body.model)
