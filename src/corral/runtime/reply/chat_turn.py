"""The assistant's turn in a chat: reasoning, then an answer or tool calls.

The engine's parser knows each model's markup, but its route enforces too little. So the turn
starts there, freely, and at the first sign of something that must be enforced it is handed to a
step under a grammar. That is how a constraint binds the answer and leaves the reasoning alone.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from typing import Literal

from corral.core import limits
from corral.core.errors import InvalidReply, Unsupported
from corral.core.events import ToolCallDelta
from corral.core.messages import Message
from corral.core.request import Chat, Choices, NamedTool
from corral.engine.client.generation import Generation
from corral.engine.client.prompts import Prompt, Prompter
from corral.engine.client.template import Abilities
from corral.runtime.reply import tools
from corral.runtime.reply.slot_lease import Render
from corral.runtime.reply.steps import OutOfTokens, Steps
from corral.runtime.reply.stops import StopMatcher
from corral.runtime.request.prepare import Job


def as_shown(chat: Chat, job: Job, abilities: Abilities) -> Chat:
    """`chat`, in terms that this template has."""
    if chat.reasoning and not (abilities.reasons or chat.reasoning_optional):
        raise Unsupported("This model's chat template has no reasoning.", "reasoning")
    if abilities.tools:
        return replace(chat, tools=tuple(offer.native for offer in job.offers.values()))
    return tools.described(chat)


class ChatTurn:
    def __init__(self, steps: Steps, chat: Chat) -> None:
        self._steps, self._output, self._offers = steps, steps.output, steps.job.offers
        self._chat = chat
        choice = chat.tool_choice
        self._named = choice.name if isinstance(choice, NamedTool) else None
        self._must_call = bool(self._named) or choice == "required"
        self._most_calls = (
            limits.CALLS_PER_REPLY if chat.parallel_tool_calls and not self._named else 1
        )
        self._is_bound = bool(steps.job.binding) or steps.job.request.logprobs is not None
        self._opener = StopMatcher(())
        self._blank = ""
        self._next: Literal["answer", "calls"] | None = None
        self._next_tool = self._named

    async def write(self) -> None:
        chat, last = self._chat, self._chat.messages[-1]
        abilities = await self._steps.lease.abilities()
        self._chat = as_shown(chat, self._steps.job, abilities)
        if self._offers and not abilities.tools:
            self._opener = StopMatcher([tools.OPENER])
        answering = last.role == "assistant" and bool(last.text)
        thinks = abilities.reasons and chat.reasoning not in (False, 0) and not answering
        if thinks or (self._offers and (abilities.tools or not self._must_call)):
            await self._start_freely(abilities)
        else:
            self._next = "calls" if self._must_call else "answer"

        if self._next == "calls":
            await self._force_calls()
        elif self._next == "answer":
            await self._steps.answer(self._continuing(), self._steps.job.binding)

    def _so_far(self, more: str = "") -> Chat:
        """The conversation, ending with this turn as far as it has come."""
        *history, last = self._chat.messages
        if last.role != "assistant":
            history, last = [*history, last], Message("assistant")
        text = tools.written(last.text + self._output.text, self._output.calls) + more
        reasoning = last.reasoning + self._output.reasoning
        if text or reasoning:
            history.append(Message("assistant", (text,), reasoning))
        return replace(self._chat, messages=tuple(history))

    def _continuing(self, more: str = "") -> Render:
        async def render(prompter: Prompter) -> Prompt:
            return await prompter.answer(self._so_far(more))

        return render

    async def _start_freely(self, abilities: Abilities) -> None:
        output = self._output
        # A model that cannot rewind would read its reasoning again for one token too many.
        is_exact = (await self._steps.lease.worker()).plan.checkpoints and not self._offers
        try:
            await self._steps.run(
                self._resuming,
                self._hear,
                resumable=lambda: not output.calls,
                end_at=abilities.reasoning_end if is_exact and self._is_bound else None,
            )
        except InvalidReply:
            # The model garbled its own markup, which matters little if a grammar comes next.
            if output.calls or not (self._must_call or self._is_bound):
                raise
        finally:
            if not (self._next or self._must_call or self._is_bound or output.stop):
                output.add_text(self._opener.flush())
        for call in output.calls:
            await self._verify(call.name, call.raw_arguments)
        if not self._next and not output.calls and not output.stop:
            self._next = "calls" if self._must_call else "answer" if self._is_bound else None

    async def _resuming(self, prompter: Prompter) -> Prompt:
        # What was held back is not in the prompt, so the model writes it again.
        self._opener.flush()
        self._blank = ""
        return await prompter.turn(self._so_far())

    def _hear(self, state: Generation) -> bool:
        if state.reasoning:
            self._output.add_reasoning(state.reasoning, state.generated_tokens)
        if state.text and not self._hear_text(state.text):
            return False
        return self._hear_call(state.call) if state.call else True

    def _hear_text(self, piece: str) -> bool:
        text = self._opener.feed(piece)
        if self._must_call or self._is_bound:
            # Prose is not what was asked for, and the next step writes what was.
            goes_on = not text.strip()
        elif self._offers and not self._output.text and not text.strip():
            # Blank space before a call is part of its markup.
            goes_on, self._blank = True, self._blank + text
        else:
            goes_on, self._blank = self._output.add_text(self._blank + text), ""
        if goes_on and self._opener.matched:
            self._next = "calls"
        return goes_on and not self._next

    def _hear_call(self, delta: ToolCallDelta) -> bool:
        if delta.name:
            if len(self._output.calls) == self._most_calls:
                return False
            offer = self._offers.get(delta.name)
            if not offer or not offer.native_is_exact or self._named not in (None, delta.name):
                self._next = "calls"
                self._next_tool = self._named or (delta.name if offer else None)
                return False
            self._output.open_call(delta.name)
        self._output.add_arguments(delta.arguments)
        return True

    async def _force_calls(self) -> None:
        name = self._next_tool
        while True:
            opening = ("\n" if self._output.calls else "") + tools.BEFORE_NAME
            name = name or await self._choose_tool(opening)
            await self._write_call(opening, name)
            name = None
            if len(self._output.calls) >= self._most_calls or not await self._wants_another():
                return

    async def _choose_tool(self, opening: str) -> str:
        from corral.grammar import bind

        if len(self._offers) == 1:
            return next(iter(self._offers))
        names = Choices(tuple(name + tools.AFTER_NAME for name in self._offers))
        pieces: list[str] = []

        def listen(state: Generation) -> bool:
            pieces.append(state.text)
            return True

        await self._steps.run(self._continuing(opening), listen, binding=bind(names))
        name = "".join(pieces).removesuffix(tools.AFTER_NAME)
        if name not in self._offers:
            raise InvalidReply(f"The model named {name!r}, which is no tool.", name)
        return name

    async def _write_call(self, opening: str, name: str) -> None:
        begun = self._so_far(f"{opening}{name}{tools.AFTER_NAME}{tools.BEFORE_ARGUMENTS}")
        binding = await asyncio.to_thread(self._offers[name].arguments)
        held: str | None = None

        def listen(state: Generation) -> bool:
            # The grammar's first character is a space, and its last closes the call.
            nonlocal held
            if held is None:
                self._output.open_call(name)
            text = state.text.lstrip(" ") if held is None else held + state.text
            held = "}" if text.endswith("}") else ""
            self._output.add_arguments(text.removesuffix("}"))
            return True

        await self._steps.run(lambda prompter: prompter.answer(begun), listen, binding=binding)
        await self._verify(name, self._output.calls[-1].raw_arguments)

    async def _wants_another(self) -> bool:
        heard = ""

        def listen(state: Generation) -> bool:
            nonlocal heard
            heard += state.text
            start = heard.lstrip()
            return (
                len(start) < len(tools.OPENER)
                and tools.OPENER.startswith(start)
                and len(heard) < 32
            )

        with contextlib.suppress(OutOfTokens):
            await self._steps.run(self._continuing(), listen)
        return heard.lstrip().startswith(tools.OPENER)

    async def _verify(self, name: str, arguments: str) -> None:
        fault = await asyncio.to_thread(lambda: self._offers[name].arguments().check(arguments))
        if fault:
            raise InvalidReply(f"The model's arguments for {name} are invalid: {fault}", arguments)
