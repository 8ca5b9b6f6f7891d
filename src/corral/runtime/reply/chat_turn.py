"""The assistant's turn in a chat: reasoning, then an answer or tool calls.

The engine's parser knows each model's markup, but its route enforces too little. So the turn
starts there, freely, and at the first sign of something that must be enforced it is handed to a
step under a grammar. That is how a constraint binds the answer and leaves the reasoning alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from corral.core.checks import limits
from corral.core.errors import InvalidReply
from corral.core.types.events import FinishReason, ToolCallDelta
from corral.core.types.messages import Message
from corral.core.types.request import Chat, NamedTool
from corral.engine.chat.call_format import filled
from corral.engine.chat.tool_lists import Tooling
from corral.engine.chat.turn_format import TurnFormat
from corral.engine.client.generation import Generation
from corral.engine.client.prompts import Prompt, Prompter
from corral.runtime.reply.forced_calls import ForcedCalls
from corral.runtime.reply.native_call import NativeCall
from corral.runtime.reply.step import OutOfTokens, Step
from corral.runtime.reply.stops import StopMatcher
from corral.runtime.reply.turn import Turn


async def write_turn(turn: Turn) -> FinishReason:
    """Runs the steps of a chat's turn, or the one of a completion."""
    prompt, output = turn.job.request.prompt, turn.output
    try:
        if isinstance(prompt, Chat):
            await _ChatTurn(turn, prompt).write()
        else:
            await turn.answer(lambda prompter: prompter.completion(prompt))
    except OutOfTokens:
        return "length"
    return "tool_calls" if output.calls else "length" if output.is_cut else "stop"


class _ChatTurn:
    def __init__(self, turn: Turn, chat: Chat) -> None:
        self._turn, self._output, self._tools = turn, turn.output, turn.job.tools
        self._chat = chat
        choice = chat.tool_choice
        self._named = choice.name if isinstance(choice, NamedTool) else None
        self._must_call = bool(self._named) or choice == "required"
        self._most_calls = (
            limits.CALLS_PER_REPLY if chat.parallel_tool_calls and not self._named else 1
        )
        self._is_bound = bool(turn.job.binding) or turn.job.request.logprobs is not None
        self._may_reason = chat.reasoning not in (False, 0)
        self._opener = StopMatcher(())
        self._blank = ""
        self._call: NativeCall | None = None
        self._next: Literal["answer", "calls"] | None = None
        self._budget: int | None = None
        self._thought_start: int | None = None
        self._is_cut = False

    async def write(self) -> None:
        model = self._turn.lease.model
        template, form = model.prompter.template, (await model.abilities(self._turn.job.spec)).turn
        tooling = await template.tooling() if self._tools else None
        if tooling:
            openers = (filled(x, name, "") for x in tooling.form.openers for name in self._tools)
            self._opener = StopMatcher(set(openers))
        if self._must_call or not (tooling and form.answer_start):
            self._budget = await template.budget(self._chat)
        if self._starts_freely(form, tooling):
            await self._start_freely(form)
        else:
            self._next = "calls" if self._must_call else "answer"

        if self._next == "answer":
            await self._turn.answer(self._answering)
        elif self._next == "calls" and tooling:
            vocabulary = model.worker.vocabulary
            forced = ForcedCalls(self._turn, self._so_far(), tooling.form, vocabulary)
            if self._call and not self._call.is_whole:
                self._output.add_arguments(self._call.cut_short())
                await forced.complete(self._call.kept)
            elif self._must_call or self._output.calls:
                await forced.first(self._named)
            elif not await self._call_if_offered(forced):
                return
            await forced.more(self._most_calls)

    async def _call_if_offered(self, forced: ForcedCalls) -> bool:
        """A model may invent a tool. A grammar would turn that into a call to one that it did not
        mean, so it answers without tools instead."""
        wanted = await forced.wanted_name()
        by_case = {name.lower(): name for name in self._tools}
        plain = (wanted or "").lower().removeprefix("functions.")
        name = wanted if wanted in self._tools else by_case.get(plain)
        if name or not wanted:
            await forced.first(name)
            return True
        self._chat = replace(self._chat, tools=())
        await self._turn.answer(self._answering)
        return False

    def _starts_freely(self, form: TurnFormat, tooling: Tooling | None) -> bool:
        last = self._chat.messages[-1]
        if tooling and (tooling.is_native or not self._must_call):
            return True
        if last.role == "assistant" and last.text:
            return False
        if self._is_bound or self._must_call:
            return form.reasons and self._may_reason
        return bool(form.reasoning_end)

    def _so_far(self) -> Chat:
        """The conversation, ending with this turn up to any calls."""
        *history, last = self._chat.messages
        if last.role != "assistant":
            history, last = [*history, last], Message("assistant")
        text, reasoning = last.text + self._output.text, last.reasoning + self._output.reasoning
        return replace(self._chat, messages=(*history, Message("assistant", (text,), reasoning)))

    async def _answering(self, prompter: Prompter) -> Prompt:
        return await prompter.answer(self._so_far())

    async def _start_freely(self, form: TurnFormat) -> None:
        output = self._output
        # A model that cannot rewind would read its reasoning again for one token too many.
        is_exact = bool(self._turn.lease.model.worker.plan.checkpoints) and bool(
            self._budget or (self._is_bound and not self._tools)
        )
        step = Step(self._resuming, self._on_event, resumable=lambda: not output.calls)
        try:
            if is_exact:
                end_at = form.reasoning_end.strip()
                await self._turn.run(replace(step, end_at=end_at, cap=self._budget_left))
                self._is_cut |= not (output.text or output.calls or output.stop or self._next)
            else:
                await self._turn.run(step)
            if self._is_cut and not (self._must_call or self._is_bound):
                # A model that was cut short may try to end its thought once more.
                output.hide(form.reasoning_markers)
                if self._tools:
                    await self._turn.run(step)
                else:
                    self._next = "answer"
        except InvalidReply:
            # The model garbled its own markup, which matters little if a grammar comes next.
            if not (output.calls or self._must_call or self._is_bound):
                raise
        finally:
            if not (self._next or self._must_call or self._is_bound or output.stop):
                output.add_text(self._opener.flush())
        if self._call and not self._call.is_whole:
            self._next = "calls"
        elif not self._next and not output.calls and not output.stop:
            self._next = "calls" if self._must_call else "answer" if self._is_bound else None

    def _budget_left(self) -> int | None:
        output = self._output
        if not self._budget or output.text or (output.generated_tokens and not self._thought_start):
            return None
        return max(self._budget - (output.generated_tokens - (self._thought_start or 1) + 1), 0)

    async def _resuming(self, prompter: Prompter) -> Prompt:
        # What was held back is not in the prompt, so the model writes it again.
        self._opener.flush()
        self._blank = ""
        return await prompter.turn(self._so_far(), closed=self._is_cut)

    def _on_event(self, state: Generation) -> bool:
        if state.reasoning and not self._is_cut and not self._on_reasoning(state):
            return False
        if state.text and not self._on_text(state.text):
            return False
        return all(map(self._on_call, state.calls))

    def _on_reasoning(self, state: Generation) -> bool:
        """The engine could keep to a budget too, but ends a thought as no model would."""
        written = self._output.generated_tokens + state.generated_tokens
        # Reasoning that is cut off at once can still leave a line break.
        if self._budget == 0 or not self._may_reason:
            self._is_cut = self._budget == 0 and bool(state.reasoning.strip())
            return not self._is_cut
        self._output.add_reasoning(state.reasoning, state.generated_tokens)
        self._thought_start = self._thought_start or written
        is_over = self._budget is not None and written - self._thought_start + 1 >= self._budget
        self._is_cut = is_over and not (state.text or state.calls)
        return not self._is_cut

    def _on_text(self, piece: str) -> bool:
        text = self._opener.feed(piece)
        if self._must_call or self._is_bound:
            # Prose is not what was asked for, and the next step writes what was.
            goes_on = not text.strip()
        elif self._tools and not self._output.text and not text.strip():
            # Blank space before a call is part of its markup.
            goes_on, self._blank = True, self._blank + text
        else:
            goes_on, self._blank = self._output.add_text(self._blank + text), ""
        if goes_on and self._opener.matched:
            self._next = "calls"
        return goes_on and not self._next

    def _on_call(self, delta: ToolCallDelta) -> bool:
        if delta.name:
            is_unfinished = self._call and not self._call.is_whole
            if is_unfinished or len(self._output.calls) == self._most_calls:
                return False
            if delta.name not in self._tools or self._named not in (None, delta.name):
                self._next = "calls"
                return False
            self._call = NativeCall(self._tools[delta.name])
            self._output.open_call(delta.name)
        if not self._call:
            return True
        self._output.add_arguments(self._call.feed(delta.arguments))
        return not self._call.is_faulty
