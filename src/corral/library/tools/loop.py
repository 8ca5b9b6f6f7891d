"""The conversation of `act`: what to ask next, and what came of each call. It runs nothing."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import pydantic

from corral.core.checks import limits
from corral.core.checks.validation import explain
from corral.core.errors import CorralError, InvalidRequest, TooManySteps
from corral.core.types.attachments import message_as_dict, part_as_dict
from corral.core.types.events import Chunk
from corral.core.types.messages import Image, Message, Part, ToolCall, ToolResult, read_messages
from corral.core.types.reply import Reply, collect
from corral.core.types.request import Chat, Request
from corral.core.util.text import whole_characters
from corral.library.options import (
    ChatOptions,
    Conversation,
    chat_request,
    function_of,
    listed,
    name_of,
)
from corral.library.tools.mcp_tool import McpTool, Output

if TYPE_CHECKING:
    from corral.runtime.models.info import ModelInfo

log = logging.getLogger("corral")

Approver: TypeAlias = Callable[[ToolCall], Any]

_MAX_STEPS = 20
_TEXTS = ("content", "reasoning_content")
_REFUSED = "The user did not allow this call, so it was not run."


class ActOptions(ChatOptions, total=False):
    max_steps: int | None
    max_result_bytes: int | None
    approve: Approver | None


class ToolLoop:
    """Its driver feeds each of `requests` to the model, and runs `calls` before the next.

    Every request has the same tools and extends the last, so its prefix is cached. A constraint
    would take a remark before a call for the answer. So a turn is first written freely and unseen,
    and if it makes no call, it is written again under the constraint.
    """

    def __init__(self, prompt: Conversation, options: ActOptions, info: ModelInfo) -> None:
        rest: Any = dict(options)
        self.approve: Approver = rest.pop("approve", None) or (lambda _: True)
        self._steps = _count(rest, "max_steps", _MAX_STEPS)
        # No token is shorter than a byte.
        self._result_bytes = _count(rest, "max_result_bytes", info.context // 2)
        self._sees = "vision" in info.abilities
        tools = rest["tools"] = listed(rest.get("tools") or (), "tools")
        if not all(callable(tool) or isinstance(tool, McpTool) for tool in tools):
            raise InvalidRequest("act runs its tools, so each is a function or MCP's.", "tools")
        self._tools = {name_of(tool): tool for tool in tools}
        self._request = chat_request(prompt, rest)
        if self._request.n != 1:
            raise InvalidRequest("act writes one reply, so it takes no n.", "n")
        assert isinstance(self._request.prompt, Chat)
        self._chat = self._request.prompt
        self._messages = list(map(message_as_dict, self._chat.messages))
        self._images = sum(len(message.images) for message in self._chat.messages)
        self._chunks: list[Chunk] = []
        self._is_draft = False
        self._turn: Reply | None = None
        self._results: list[dict[str, Any]] = []
        self.calls: tuple[ToolCall, ...] = ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Without any call that has no result, so that a chat can always go on from them."""
        if not self._turn:
            return list(self._messages)
        turn = replace(self._turn, tool_calls=self.calls[: len(self._results)]).message
        *earlier, last = self._messages
        if last["role"] != "assistant":
            return [*self._messages, turn, *self._results]
        begun = {key: last.get(key, "") + turn.get(key, "") for key in _TEXTS}
        return [*earlier, turn | {k: v for k, v in begun.items() if v}, *self._results]

    @property
    def reply(self) -> Reply:
        assert self._turn
        return replace(self._turn, messages=self.messages)

    def requests(self) -> Iterator[Request]:
        chat = self._chat
        for _ in range(self._steps):
            chat = replace(chat, messages=read_messages(self._messages, paths=False))
            self._chunks = []
            is_free = bool(chat.tools) and chat.tool_choice != "none"
            self._is_draft = is_free and self._request.constraint is not None
            if is_free:
                yield replace(self._request, prompt=chat, constraint=None)
            if not self._turn:
                self._is_draft = False
                yield replace(self._request, prompt=self._with_thought(chat))
            if not self.calls:
                return
            self._messages, self._turn, self._results, self.calls = self.messages, None, [], ()
            chat = replace(chat, tool_choice="auto")
        raise TooManySteps(
            f"The model still calls tools after {self._steps} steps. Raise max_steps, or see the "
            "error's `messages` for what it did."
        )

    def read(self, chunk: Chunk) -> Iterator[Chunk]:
        """What the reader is shown for it."""
        self._chunks.append(chunk)
        if self._is_draft and chunk.tool_call:
            self._is_draft = False
            chunk = replace(chunk, text="".join(each.text for each in self._chunks))
        if self._is_draft:
            if chunk.reasoning:
                yield Chunk(reasoning=chunk.reasoning)
            return
        if chunk.finish_reason:
            (turn,) = collect(self._chunks)
            self._turn = replace(turn, parsed=chunk.parsed)
            self.calls = turn.tool_calls if turn.finish_reason == "tool_calls" else ()
            chunk = chunk if self.calls else replace(chunk, messages=self.messages)
        yield chunk

    def work_for(self, call: ToolCall, verdict: object) -> Callable[[], Any]:
        """`verdict` is what `approve` said. Text is a refusal, with its reason."""
        if isinstance(verdict, str) or not verdict:
            return partial(Output, f"{_REFUSED} {verdict or ''}".rstrip(), is_error=True)
        if isinstance(tool := self._tools[call.name], McpTool):
            return partial(tool._call, call.arguments)
        return partial(call.invoke, function_of(tool))

    def record(self, call: ToolCall, outcome: object) -> Chunk:
        """`outcome` is what the tool returned or raised."""
        output = _as_output(call, outcome)
        text = _cut(whole_characters(output.text), self._result_bytes, call.name)
        parts: list[Part] = [text, *map(self._shown, output.images)]
        result = ToolResult(call, "".join(p for p in parts if isinstance(p, str)), output.is_error)
        message = call.result(result.text)
        if any(isinstance(part, Image) for part in parts):
            message["content"] = list(map(part_as_dict, parts))
        self._results.append(message)
        return Chunk(tool_result=result, messages=self.messages)

    @contextlib.contextmanager
    def keeping_messages(self) -> Iterator[None]:
        try:
            yield
        except CorralError as error:
            # Requests that fail together may share one error.
            own = copy.copy(error)
            own.messages = self.messages
            raise own.with_traceback(error.__traceback__) from None

    def _with_thought(self, chat: Chat) -> Chat:
        """A draft's reasoning stands, and the model goes on from its end."""
        thought = "".join(chunk.reasoning for chunk in self._chunks)
        self._chunks = [Chunk(reasoning=thought)]
        if not thought or chat.messages[-1].role == "assistant":
            return chat
        return replace(chat, messages=(*chat.messages, Message("assistant", (), thought)))

    def _shown(self, image: bytes) -> Part:
        from corral.runtime.request.images import is_readable

        if not (self._sees and self._images < limits.IMAGES and is_readable(image)):
            return "\n[image omitted: you cannot see it]"
        self._images += 1
        return Image(image)


def _count(options: dict[str, Any], name: str, default: int) -> int:
    if (value := options.pop(name, None)) is None:
        return default
    if type(value) is not int or value < 1:
        raise InvalidRequest(f"{name} should be a whole number, 1 or more.", name)
    return value


def _as_output(call: ToolCall, outcome: object) -> Output:
    if isinstance(outcome, Output):
        return outcome
    if not isinstance(outcome, Exception):
        try:
            return Output(call.result(outcome)["content"])
        except ValueError as error:
            outcome = error
    log.debug("The tool %s failed.", call.name, exc_info=outcome)
    cause = explain(outcome)[1] if isinstance(outcome, pydantic.ValidationError) else outcome
    return Output(f"The tool failed. {type(outcome).__name__}: {cause}", is_error=True)


def _cut(text: str, most_bytes: int, name: str) -> str:
    if (size := len(content := text.encode())) <= most_bytes:
        return text
    log.warning("The result of %s was cut from %d bytes to %d.", name, size, most_bytes)
    start = content[:most_bytes].decode(errors="ignore")
    return f"{start}\n[The result was cut here. {size - most_bytes:,} more bytes are left out.]"
