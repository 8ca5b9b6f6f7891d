"""A model's chat template. The engine renders it; Python never evaluates one."""

from __future__ import annotations

import base64
import secrets
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from corral.core.errors import InvalidRequest, Unsupported
from corral.core.messages import Image, Message
from corral.core.request import Chat
from corral.engine.client.worker import Worker

_MARK = f"mark{secrets.token_hex(8)}"
_OTHER_MARK = f"other{secrets.token_hex(8)}"
_HELLO = {"role": "user", "content": "Hello"}


@dataclass(frozen=True, slots=True)
class Abilities:
    """Found by trying, since a model's name says nothing sure."""

    tools: bool
    reasons: bool
    reasoning_switch: bool
    """Whether the template itself can turn reasoning off."""
    image_marker: str
    reasoning_end: str
    """What stands between the reasoning and the answer."""


class Template:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._abilities: Abilities | None = None
        self._late_system: bool | None = None

    async def abilities(self) -> Abilities:
        if self._abilities:
            return self._abilities
        files = self._worker.launch.files
        if not files.template and "tokenizer.chat_template" not in files.header.metadata:
            # The engine would silently use ChatML.
            raise Unsupported(
                "This model has no chat template. Use a raw completion, or set `template`."
            )
        props = await self._worker.call("/props")
        caps = props.get("chat_template_caps", {})
        thought = {"role": "assistant", "reasoning_content": _MARK, "content": _OTHER_MARK}
        _, found, after = (await self._try([_HELLO, thought])).partition(_MARK)
        reasons, end = bool(found), after.partition(_OTHER_MARK)[0] if _OTHER_MARK in after else ""
        switch = reasons and await self._try([_HELLO]) != await self._try([_HELLO], **_NO_THINKING)
        tools = bool(caps.get("supports_tools") and caps.get("supports_tool_calls"))
        self._abilities = Abilities(
            tools, reasons, switch, props.get("media_marker", "<__media__>"), end.strip()
        )
        return self._abilities

    async def body(self, chat: Chat) -> dict[str, Any]:
        """`chat`, for the engine's chat route. Its images must be PNG bytes by now."""
        abilities, messages = await self.abilities(), chat.messages
        if any(m.role == "system" for m in messages[1:]) and not await self._takes_late_system():
            messages = _with_system_first(messages)
        body: dict[str, Any] = {"messages": [_message(message) for message in messages]}
        if chat.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": tool.name,
                        "description": tool.description,
                        "parameters": dict(tool.parameters),
                    },
                }
                for tool in chat.tools
            ]
        body = dict(self._worker.vocabulary.defuse(body))
        if abilities.reasons and chat.reasoning is not None:
            body |= {"chat_template_kwargs": {"enable_thinking": bool(chat.reasoning)}}
            if chat.reasoning is not True:
                body["reasoning_budget_tokens"] = int(chat.reasoning)
        return body

    async def answer_body(self, chat: Chat) -> tuple[dict[str, Any], str]:
        """A body that renders up to the answer, past any reasoning; and the answer so far."""
        abilities, (*history, last) = await self.abilities(), chat.messages
        if last.role != "assistant":
            history, last = [*history, last], Message("assistant")
        answer = self._worker.vocabulary.defuse(last.text)
        if abilities.reasons and (last.reasoning or not abilities.reasoning_switch):
            history.append(replace(last, parts=(_MARK,)))
        else:
            chat = replace(chat, reasoning=False)
        return await self.body(replace(chat, messages=tuple(history))), answer

    async def around_users(self, body: dict[str, Any]) -> list[str]:
        """The prompt up to the start of the first user message's text, and up to the end of the
        last one's. The conversation must have no images."""
        messages = list(body["messages"])
        if users := [at for at, message in enumerate(messages) if message["role"] == "user"]:
            first, last = users[0], users[-1]
            messages[first] = messages[first] | {
                "content": _OTHER_MARK + messages[first]["content"]
            }
            messages[last] = messages[last] | {"content": messages[last]["content"] + _OTHER_MARK}
        *pieces, _ = (await self.render(body | {"messages": messages})).split(_OTHER_MARK)
        return list(accumulate(pieces))

    async def render(self, body: dict[str, Any]) -> str:
        answer = await self._worker.call("/apply-template", body, blame="The chat template refused")
        return str(answer["prompt"]).removesuffix(_MARK)

    async def _try(self, messages: list[dict[str, str]], **fields: Any) -> str:
        try:
            return await self.render({"messages": messages, **fields})
        except InvalidRequest:
            return ""

    async def _takes_late_system(self) -> bool:
        if self._late_system is None:
            turns = [_HELLO, {"role": "system", "content": _MARK}, _HELLO]
            self._late_system = _MARK in await self._try(turns)
        return self._late_system


_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def _with_system_first(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """For templates that refuse or drop a later system message: the user says it instead."""
    kept: list[Message] = []
    for message in messages:
        if message.role == "system" and kept and kept[-1].role != "system":
            message = replace(message, role="user")
        if kept and kept[-1].role == message.role and message.role in ("system", "user"):
            message = replace(message, parts=(*kept.pop().parts, "\n\n", *message.parts))
        kept.append(message)
    return tuple(kept)


def _message(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": _content(message)}
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [call.as_dict() for call in message.tool_calls]
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.name:
        fields["name"] = message.name
    return fields


def _content(message: Message) -> str | list[dict[str, Any]]:
    """Neighbouring texts are joined here, so that no control token can hide across two."""
    if not message.images:
        return message.text
    parts: list[dict[str, Any]] = []
    for part in message.parts:
        if isinstance(part, Image):
            assert isinstance(part.source, bytes)
            url = f"data:image/png;base64,{base64.b64encode(part.source).decode()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += part
        else:
            parts.append({"type": "text", "text": part})
    return parts
