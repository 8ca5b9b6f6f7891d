"""A model's chat template. The engine renders it; Python never evaluates one."""

from __future__ import annotations

import base64
import json
import secrets
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from corral.core import notices
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.messages import Image, Message
from corral.core.reasoning import EFFORTS
from corral.core.request import Chat, Tool
from corral.engine.chat import fitting
from corral.engine.chat.call_format import COMMON, CallFormat, probe_calls, unrendered_format
from corral.engine.chat.probing import ASKED, PURPOSE, TOOLS, Turn, said
from corral.engine.chat.turn_format import TurnFormat, probe_effort, probe_turn
from corral.engine.client import overlong
from corral.engine.client.worker import Worker

_MARK = f"mark{secrets.token_hex(8)}"


@dataclass(frozen=True, slots=True)
class Abilities:
    """Found by trying, since a model's name says nothing sure."""

    turn: TurnFormat
    image_marker: str
    source: str
    renders_calls: bool
    writes_bos: bool

    @property
    def reasons(self) -> bool:
        return self.turn.reasons


@dataclass(frozen=True, slots=True)
class Tooling:
    form: CallFormat
    is_native: bool
    """Whether the engine is given the tools, and finds the calls in a reply."""
    is_listed: bool
    """Whether the template tells the model of the tools."""


class Template:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._fitter = fitting.Fitter(self._try)
        self._abilities: Abilities | None = None
        self._tooling: Tooling | None = None
        self._efforts: dict[str, dict[str, str]] = {}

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
        source = props.get("chat_template", "")
        self._abilities = Abilities(
            await probe_turn(self._try, source),
            props.get("media_marker", "<__media__>"),
            source,
            bool(props.get("chat_template_caps", {}).get("supports_tool_calls")),
            "bos_token" in source or (props.get("bos_token") or "bos_token") in source,
        )
        return self._abilities

    async def tooling(self) -> Tooling:
        if not self._tooling:
            abilities, listing = await self.abilities(), await self._try([ASKED], tools=TOOLS)
            if abilities.renders_calls:
                form: CallFormat | None = await probe_calls(self._try, abilities.turn) or COMMON
            else:
                form = unrendered_format(listing)
            self._tooling = Tooling(form or COMMON, bool(form), bool(form) and PURPOSE in listing)
        return self._tooling

    async def for_turn(self, chat: Chat) -> tuple[dict[str, Any], str]:
        """The body for the engine's chat route, and the prompt that it will make of that."""
        turn, (history, begun) = (await self.abilities()).turn, _split(chat)
        body = await self._body(history)
        if begun.text or begun.reasoning:
            body["messages"].append(self._turn(begun))
        text = await self.render(body)
        if chat.reasoning in (False, 0) and turn.reasoning_end and not begun.text:
            # The engine miscounts a budget of 0 where the prompt has begun the reasoning.
            if turn.has_open_reasoning(text) and not begun.reasoning:
                body["messages"].append(said("assistant", "") | {"reasoning_content": "\n"})
                body |= {"continue_final_message": "content", "add_generation_prompt": False}
                text = await self.render(body)
            elif not turn.has_closed_reasoning(text):
                body["reasoning_budget_tokens"] = 0
        return body, text

    async def for_answer(self, chat: Chat, calls: str = "") -> tuple[dict[str, Any], str]:
        """The body of all but the assistant's turn, and a prompt that starts just as `for_turn`'s.
        It goes on past any reasoning, with the answer so far and then `calls`."""
        turn, (history, begun) = (await self.abilities()).turn, _split(chat)
        body = await self._body(history)
        text = await self.render(body)
        if turn.reasoning_end and (begun.reasoning or turn.has_open_reasoning(text)):
            # The engine counts the space before the end of the reasoning as a part of both.
            space = turn.reasoning_end.removesuffix(turn.reasoning_end.lstrip())
            closed = self._turn(Message("assistant", (_MARK,), begun.reasoning.removesuffix(space)))
            text = await self.render(body | {"messages": [*body["messages"], closed]})
            text = text.removesuffix(_MARK)
        text = text.removesuffix(turn.answer_start)
        # An answer that has a start of its own cannot run on into calls.
        if not (calls and turn.answer_start):
            text += turn.answer_start + self._worker.vocabulary.defuse(begun.text)
        return body, text + (calls.lstrip() if text[-1:].isspace() else calls)

    async def around_users(self, body: dict[str, Any]) -> list[str]:
        """The prompt up to the start of the first user message's text, and up to the end of the
        last one's. The conversation must have no images."""
        messages = list(body["messages"])
        if users := [at for at, message in enumerate(messages) if message["role"] == "user"]:
            first, last = users[0], users[-1]
            messages[first] = messages[first] | {"content": _MARK + messages[first]["content"]}
            messages[last] = messages[last] | {"content": messages[last]["content"] + _MARK}
        *pieces, _ = (await self.render(body | {"messages": messages})).split(_MARK)
        return list(accumulate(pieces))

    async def render(self, body: dict[str, Any]) -> str:
        answer = await self._worker.call("/apply-template", body, blame="The chat template refused")
        return str(answer["prompt"])

    async def _try(self, turns: list[Turn], /, **fields: Any) -> str:
        try:
            return await self.render({"messages": turns, **fields})
        except InvalidRequest:
            return ""

    async def _body(self, chat: Chat) -> dict[str, Any]:
        """Users' texts are defused first, so that the markup which is added here stays real."""
        # A template may leave out much of what the assistant wrote.
        texts = [message.text for message in chat.messages if message.role != "assistant"]
        limit = self._worker.plan.context_limit
        await overlong.check_prompt(self._worker.tokenizer.encode, texts, limit)
        turns, body = list(map(self._turn, chat.messages)), await self._reasoning_fields(chat)
        if chat.tools or any(m.tool_calls or m.role == "tool" for m in chat.messages):
            tooling, turns = await self.tooling(), fitting.with_paired_results(turns)
            tools = self._worker.vocabulary.defuse(list(map(_tool, chat.tools)))
            if not (await self.abilities()).renders_calls:
                turns = fitting.with_calls_as_text(turns, tooling.form)
            if not tooling.is_native:
                turns = fitting.with_results_as_text(turns)
            elif tools:
                body["tools"] = tools
            if tools and not tooling.is_listed:
                turns = fitting.with_tools_described(turns, tools, tooling.form)
        return body | {"messages": await self._fitter.fit(turns)}

    async def _reasoning_fields(self, chat: Chat) -> dict[str, Any]:
        abilities, wanted = await self.abilities(), chat.reasoning
        if wanted and not (abilities.reasons or chat.reasoning_optional):
            refusal = Unsupported("This model's chat template has no reasoning.", "reasoning")
            notices.tolerate(refusal, "field", f"{refusal} It answered without.")
        variables = {} if wanted is None else abilities.turn.switched(on=bool(wanted))
        budget = None if isinstance(wanted, bool | str) else wanted
        if isinstance(wanted, str):
            if wanted not in self._efforts:
                self._efforts[wanted] = await probe_effort(self._try, abilities.source, wanted)
            variables |= self._efforts[wanted]
            budget = None if self._efforts[wanted] else EFFORTS[wanted]
        given = {k: v for k, v in chat.template_variables.items() if v is not None}
        variables |= self._worker.vocabulary.defuse(given)
        fields = {"chat_template_kwargs": variables, "reasoning_budget_tokens": budget}
        return {name: value for name, value in fields.items() if value}

    def _turn(self, message: Message) -> Turn:
        """Its images must be PNG bytes by now."""
        defuse = self._worker.vocabulary.defuse
        calls = []
        for call in message.tool_calls:
            # JSON's escapes can hide a control token, and the engine undoes them.
            arguments = json.dumps(defuse(call.arguments), ensure_ascii=False)
            calls.append(replace(call, raw_arguments=arguments).as_dict())
        optional = {
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        turn = {"role": message.role, "content": _content(message)}
        return dict(defuse(turn | {name: value for name, value in optional.items() if value}))


def _split(chat: Chat) -> tuple[Chat, Message]:
    """The conversation before the assistant's turn, and that turn as far as it has come."""
    *history, last = chat.messages
    if last.role == "assistant":
        return replace(chat, messages=tuple(history)), last
    return chat, Message("assistant")


def _tool(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": fields | {"parameters": dict(tool.parameters)}}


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
