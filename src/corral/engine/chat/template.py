"""A model's chat template. The engine renders it; Python never evaluates one."""

from __future__ import annotations

import base64
import json
import re
import secrets
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from corral.core.checks import notices
from corral.core.errors import InvalidRequest, Unsupported
from corral.core.types.messages import Image, Message, call_as_dict
from corral.core.types.reasoning import EFFORTS
from corral.core.types.request import Chat
from corral.engine.chat import fitting
from corral.engine.chat.numbers import with_exact_numbers
from corral.engine.chat.probing import ASKED, TOOLS, Turn
from corral.engine.chat.tool_lists import Tooling, native, probe_tooling
from corral.engine.chat.turn_format import TurnFormat, probe_effort, probe_turn
from corral.engine.client import overlong
from corral.engine.client.worker import Worker

_MARK = f"mark{secrets.token_hex(8)}"
# Unless this is unset, llama-server keeps old thoughts that a template would leave out.
_OWN_DEFAULTS = {"preserve_reasoning": None}
# The engine sets it to today, also where the template has a date that the model was trained with.
_FIXED_DATE = re.compile(r"set date_string = [\"']([^\"']+)")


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
            known = await self.abilities()
            self._tooling = await probe_tooling(
                self._try, known.turn, renders_calls=known.renders_calls
            )
        return self._tooling

    async def budget(self, chat: Chat) -> int | None:
        """The tokens after which Corral ends a thought. None if it is not to."""
        if isinstance(wanted := chat.reasoning, str):
            return None if await self._effort(wanted) else EFFORTS[wanted]
        return None if wanted is None or wanted is True else int(wanted)

    async def for_turn(self, chat: Chat, *, closed: bool = False) -> tuple[dict[str, Any], str]:
        """The body for the engine's chat route, and the prompt that it will make of that. With
        `closed`, the turn goes on past its reasoning."""
        turn, (history, begun) = (await self.abilities()).turn, _split(chat)
        body, budget = await self._body(history), await self.budget(chat)
        if budget and chat.tools and turn.answer_start:
            # Here an answer's start would rule out a call, and the engine writes only the end.
            body["reasoning_budget_tokens"] = budget
        if closed or begun.text or begun.reasoning:
            body = await self._continued(body, begun, closed=closed or bool(begun.text))
        text = await self.render(body)
        if budget == 0 and turn.reasoning_end and not (closed or begun.text):
            # The engine miscounts a budget of 0 where the prompt has begun the reasoning.
            if turn.has_open_reasoning(text) and not begun.reasoning:
                return await self.for_turn(chat, closed=True)
            if not turn.has_closed_reasoning(text):
                body["reasoning_budget_tokens"] = 0
        return body, text

    async def for_answer(self, chat: Chat, calls: str = "") -> tuple[dict[str, Any], str]:
        """The body of all but the assistant's turn, and a prompt that starts just as `for_turn`'s.
        It goes on past any reasoning, with the answer so far and then `calls`."""
        turn, (history, begun) = (await self.abilities()).turn, _split(chat)
        body = await self._body(history)
        text = await self.render(body)
        if turn.reasoning_end and (begun.reasoning or turn.has_open_reasoning(text)):
            marked = Message("assistant", (_MARK,), begun.reasoning)
            text = await self.render(await self._continued(body, marked, closed=True))
            text = text.removesuffix(_MARK)
        text = text.removesuffix(turn.answer_start)
        # An answer that has a start of its own cannot run on into calls.
        if not (calls and turn.answer_start):
            text += turn.answer_start + self._worker.vocabulary.defuse(begun.text)
        return body, text + (calls.lstrip() if text[-1:].isspace() else calls)

    async def _continued(
        self, body: dict[str, Any], begun: Message, *, closed: bool
    ) -> dict[str, Any]:
        """With the assistant's turn so far, spaced as the model writes it."""
        turn = (await self.abilities()).turn
        # Around a prefilled answer, the engine writes an empty thought by itself.
        is_prefill = begun.text not in ("", _MARK) and not begun.reasoning
        if turn.reasoning_end and (any(turn.padding) or not is_prefill):
            reasoning, answer = turn.padded(begun.reasoning, begun.text if closed else None)
            begun = replace(begun, parts=(answer,), reasoning=reasoning)
        return body | {
            "messages": [*body["messages"], self._turn(begun)],
            "continue_final_message": "content" if closed else "reasoning_content",
            "add_generation_prompt": False,
        }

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
            variables = _OWN_DEFAULTS | fields.pop("chat_template_kwargs", {})
            return await self.render(
                {"messages": turns, "chat_template_kwargs": variables, **fields}
            )
        except InvalidRequest:
            return ""

    async def _body(self, chat: Chat) -> dict[str, Any]:
        """Users' texts are defused first, so that the markup which is added here stays real."""
        # A template may leave out much of what the assistant wrote.
        texts = [message.text for message in chat.messages if message.role != "assistant"]
        limit = self._worker.plan.context_limit
        await overlong.check_prompt(self._worker.tokenizer.encode, texts, limit)
        turns, variables = list(map(self._turn, chat.messages)), await self._variables(chat)
        body: dict[str, Any] = {"chat_template_kwargs": variables}
        if chat.tools or any(m.tool_calls or m.role == "tool" for m in chat.messages):
            tooling, turns = await self.tooling(), fitting.with_paired_results(turns)
            tools = self._worker.vocabulary.defuse(list(map(native, chat.tools)))
            if not (await self.abilities()).renders_calls:
                turns = fitting.with_calls_as_text(turns, tooling.form)
            turns = with_exact_numbers(turns, tooling.numbers)
            if not (tooling.is_native or tooling.is_listed):
                turns = fitting.with_results_as_text(turns)
            elif tools:
                # The engine builds its grammar from these, and a variable outranks them.
                body["tools"] = tools
                variables.setdefault("tools", await self._listed(chat, tooling, tools))
            if tools and not (tooling.is_listed and tooling.is_explained):
                unlisted = [] if tooling.is_listed else tools
                turns = fitting.with_tools_described(turns, unlisted, tooling.form)
        return body | {"messages": await self._fitter.fit(turns)}

    async def _listed(self, chat: Chat, tooling: Tooling, safe: list[Any]) -> list[Any]:
        """Many templates fail on a schema with no `type`, or the like."""
        given = tooling.listed(chat.tools, self._worker.vocabulary.defuse)
        if given == safe or await self._try(
            [ASKED], tools=TOOLS, chat_template_kwargs={"tools": given}
        ):
            return given
        return safe

    async def _variables(self, chat: Chat) -> dict[str, Any]:
        abilities, wanted = await self.abilities(), chat.reasoning
        if wanted and not (abilities.reasons or chat.reasoning_optional):
            refusal = Unsupported("This model's chat template has no reasoning.", "reasoning")
            notices.tolerate(refusal, "field", f"{refusal} It answered without.")
        variables: dict[str, Any] = dict(_OWN_DEFAULTS)
        if "strftime_now" not in abilities.source and (
            date := _FIXED_DATE.search(abilities.source)
        ):
            variables["date_string"] = date[1]
        if wanted is not None:
            variables |= abilities.turn.switched(on=bool(wanted))
        if isinstance(wanted, str):
            variables |= await self._effort(wanted)
        given = {k: v for k, v in chat.template_variables.items() if v is not None}
        return variables | dict(self._worker.vocabulary.defuse(given))

    async def _effort(self, effort: str) -> dict[str, str]:
        if effort not in self._efforts:
            source = (await self.abilities()).source
            self._efforts[effort] = await probe_effort(self._try, source, effort)
        return self._efforts[effort]

    def _turn(self, message: Message) -> Turn:
        """Its images must be PNG bytes by now."""
        defuse = self._worker.vocabulary.defuse
        calls = []
        for call in message.tool_calls:
            # JSON's escapes can hide a control token, and the engine undoes them.
            arguments = json.dumps(defuse(call.arguments), ensure_ascii=False)
            calls.append(call_as_dict(replace(call, raw_arguments=arguments)))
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
