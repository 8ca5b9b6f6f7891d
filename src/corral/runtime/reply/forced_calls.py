"""Has the model write calls under grammars, in its own notation: to force one, or to repair one.

Corral puts the fixed markup into the prompt. The model makes the choices, which are the tool, the
next argument and whether to go on, and it writes the values.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from corral.core.checks import notices
from corral.core.errors import InvalidReply, InvalidRequest
from corral.core.types.messages import ToolCall
from corral.core.types.request import Chat
from corral.core.types.syntax import JSON, Syntax
from corral.engine.chat.call_format import CallFormat, Frame, filled
from corral.engine.chat.probing import NAME, common_start, units
from corral.engine.client.generation import Generation
from corral.engine.client.vocabulary import Vocabulary
from corral.runtime.reply.step import Markup, OutOfTokens, Step
from corral.runtime.reply.stops import StopMatcher
from corral.runtime.reply.turn import Turn

if TYPE_CHECKING:
    from corral.grammar import Binding

T = TypeVar("T")

# A tokenizer joins these to what follows, so a prompt must not end with them.
_LOOSE_END = re.compile(r" {0,8}(?:(?!\w)[!-~]){0,8}\Z")
# As much of some markup as a tokenizer may join to the value before it, as in the token `"}}\n`.
# A model that is denied such a token does not end its value there, but writes on.
_LEAD = re.compile(r"\s*(?:<[^<>\s]+>|[^\w\s<]+\n*|<)?")

_NAME, _LONGEST_NAME = r"[\w.:/-]+", 256


class ForcedCalls:
    def __init__(self, turn: Turn, chat: Chat, form: CallFormat, vocabulary: Vocabulary) -> None:
        """`chat` ends with the assistant's turn up to its calls."""
        self._turn, self._output, self._tools = turn, turn.output, turn.job.tools
        self._chat, self._form, self._vocabulary = chat, form, vocabulary

    async def wanted_name(self) -> str | None:
        """The tool that the model names when no grammar binds it, whether or not there is one.
        None if it leaves the usual form."""
        head = self._form.head_of(is_first=True).partition(NAME)[0]
        common, lead = self._split_loose_end(filled(head, "", self._output.new_call_id()))
        written = ""

        def listen(state: Generation) -> bool:
            nonlocal written
            written += state.text
            is_open = lead.startswith(written) or re.fullmatch(re.escape(lead) + _NAME, written)
            return bool(is_open) and len(written) < _LONGEST_NAME

        await self._turn.run(Step(lambda prompter: prompter.answer(self._chat, common), listen))
        found = re.match(f"{re.escape(lead)}({_NAME})", written)
        return found[1] if found else None

    async def first(self, name: str | None) -> None:
        id = self._output.new_call_id()
        if name or len(self._tools) == 1:
            await self._turn.accept(lambda prompter: prompter.answer(self._chat))
        name = name or await self._choose(self._written(self._output.calls), self._heads(id))
        self._output.open_call(name, id)
        await self.complete({})

    async def more(self, most: int) -> None:
        """As many further calls as the model wants."""
        endings: dict[str, str | None] = dict.fromkeys(("", _lead(self._form.finish)))
        while self._form.later_head and len(self._output.calls) < most:
            id, name = self._output.new_call_id(), None
            with contextlib.suppress(OutOfTokens):
                written = self._written(self._output.calls)
                name = await self._choose(written, endings | self._heads(id))
            if not name:
                return
            self._output.open_call(name, id)
            await self.complete({})

    async def complete(self, kept: Mapping[str, Any]) -> None:
        """Writes the rest of the last call, whose arguments so far are `kept`."""
        call = self._output.calls[-1]
        if self._form.is_json and not kept:
            await self._write_object(call)
        else:
            await self._write_each(call, dict(kept))
        arguments = self._output.calls[-1].raw_arguments
        if fault := await asyncio.to_thread(self._tools[call.name].check, arguments):
            message = f"The model's arguments for {call.name} are invalid: {fault}"
            if self._tools[call.name].is_strict or not _is_object(self._output.calls[-1]):
                raise InvalidReply(message, arguments)
            notices.notify("tool", f"A call to {call.name} breaks a part of its schema.")

    def _heads(self, id: str) -> dict[str, str]:
        """Each tool's head, up to where its name has ended."""
        before, _, after = self._form.head_of(is_first=not self._output.calls).partition(NAME)
        head = before + NAME + _lead(after)
        return {filled(head, name, id): name for name in self._tools}

    def _written(self, calls: Iterable[ToolCall]) -> str:
        defuse = self._vocabulary.defuse
        return self._form.written([(call.name, call.id, defuse(call.arguments)) for call in calls])

    def _begun(self, arguments: Mapping[str, Any]) -> str:
        *earlier, call = self._output.calls
        given = self._vocabulary.defuse(arguments)
        begun = self._form.begun(call.name, call.id, given, is_first=not earlier)
        return self._written(earlier) + begun

    async def _write_object(self, call: ToolCall) -> None:
        form, prompt = self._form, self._begun({}).removesuffix("{")
        after = self._leads(end.lstrip().removeprefix("}") for end in form.ends)
        bind = partial(self._tools[call.name].whole, after=after)
        await self._write_value(prompt, bind, after, self._output.add_arguments)

    async def _write_each(self, call: ToolCall, arguments: dict[str, Any]) -> None:
        while True:
            begun = self._begun(arguments)
            options = await asyncio.to_thread(self._next_arguments, call, arguments)
            if not (chosen := await self._choose(begun, options)):
                self._output.add_arguments("}" if arguments else "{}")
                return
            key, frame = chosen
            prompt = begun + frame.opening(self._vocabulary.defuse(key), is_first=not arguments)
            self._output.add_arguments(f"{', ' if arguments else '{'}{JSON.write(key)}: ")
            if frame is self._form.text:
                arguments[key] = await self._write_text(prompt, call, key, frame)
            else:
                arguments[key] = await self._write_other(prompt, call, key)

    def _next_arguments(
        self, call: ToolCall, given: Mapping[str, Any]
    ) -> dict[str, tuple[str, Frame] | None]:
        """What may come next, by its markup: an argument, or the end of the call."""
        form, parameters = self._form, self._tools[call.name]
        options: dict[str, tuple[str, Frame] | None] = {}
        for key in parameters.names:
            frame = form.text if form.text and parameters.takes_some_text(key) else form.value
            if key not in given and parameters.takes_something(key):
                options[frame.opening(key, is_first=not given).rstrip(" ")] = key, frame
        if given.keys() >= set(parameters.required):
            options[_lead(form.ending(call.name, call.id, has_arguments=bool(given)))] = None
        return options

    async def _write_text(self, prompt: str, call: ToolCall, key: str, frame: Frame) -> str:
        """A string with no escapes, which ends at its terminator."""
        terminator = frame.closing(key).rstrip()
        syntax = Syntax("", self._vocabulary.before_control(frame.closing(key)), terminator)
        bind = partial(self._tools[call.name].text, key, syntax)
        pieces: list[str] = []

        def add(piece: str) -> None:
            pieces.append(piece)
            self._output.add_arguments(JSON.write(piece)[1:-1])

        self._output.add_arguments('"')
        await self._write_value(prompt, bind, (syntax.closing,), add, terminator)
        self._output.add_arguments('"')
        return "".join(pieces)

    async def _write_other(self, prompt: str, call: ToolCall, key: str) -> Any:
        form = self._form
        close = form.value.closing(key)
        after = self._leads(close + markup for markup in (form.value.later, *form.ends))
        bind = partial(self._tools[call.name].value, key, form.syntax, after=after)
        pieces: list[str] = []

        def add(piece: str) -> None:
            pieces.append(piece)
            if form.syntax.is_json:
                self._output.add_arguments(piece)

        await self._write_value(prompt, bind, after, add)
        text = form.syntax.as_json("".join(pieces))
        if not form.syntax.is_json:
            self._output.add_arguments(text)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise InvalidReply(f"The model's {key} for {call.name} is no value.", text) from None

    async def _write_value(
        self,
        prompt: str,
        bind: Callable[[str], Binding],
        after: tuple[str, ...],
        add: Callable[[str], None],
        terminator: str = "",
    ) -> None:
        """`bind` takes the prompt's loose end, and has the value between that and one of `after`,
        as the model is used to. Only the value is passed to `add`."""
        prompt, before = self._split_loose_end(prompt)
        binding = await asyncio.to_thread(bind, before)
        stop, longest = StopMatcher(filter(None, [terminator])), max(map(len, after), default=0)
        held, unseen = "", len(before)

        def listen(state: Generation) -> bool:
            nonlocal held, unseen
            held += stop.feed(state.text[unseen:])
            unseen = max(unseen - len(state.text), 0)
            cut = max(len(held) - longest, 0)
            add(held[:cut])
            held = held[cut:]
            return not stop.matched

        markup = Markup(terminator + self._form.syntax.terminator)
        await self._run(prompt, listen, binding, markup)
        if not stop.matched:
            held += stop.flush()
            held = held.removesuffix(max(filter(held.endswith, after), key=len, default=""))
        add(held)

    async def _choose(self, prompt: str, options: Mapping[str, T]) -> T:
        """`options` go by the markup with which the model chooses them."""
        from corral.grammar import bind_start

        if len(options) == 1:
            return next(iter(options.values()))
        common = common_start(*options)
        prompt, before = self._split_loose_end(prompt + common)
        rests = {before + text.removeprefix(common): option for text, option in options.items()}
        binding = await asyncio.to_thread(bind_start, tuple(rests))
        written = ""

        def listen(state: Generation) -> bool:
            nonlocal written
            written += state.text
            return sum(rest.startswith(written) for rest in rests) > 1

        await self._run(prompt, listen, binding, Markup("".join(rests), is_whole=True))
        if begun := [rest for rest in rests if rest.startswith(written)]:
            return rests[min(begun, key=len)]
        if passed := [rest for rest in rests if written.startswith(rest)]:
            return rests[max(passed, key=len)]
        raise InvalidReply(f"The model wrote {written!r}, which is no part of a call.", written)

    async def _run(
        self, calls: str, listen: Callable[[Generation], bool], binding: Binding, markup: Markup
    ) -> None:
        await self._turn.run(
            Step(
                lambda prompter: prompter.answer(self._chat, calls), listen, binding, markup=markup
            )
        )

    def _split_loose_end(self, prompt: str) -> tuple[str, str]:
        """The model writes that end again, in a token of its own choice."""
        tail = self._vocabulary.parsed(parse_special=True).after_last(prompt)
        kept = prompt.removesuffix(tail) + _LOOSE_END.sub("", tail)
        return kept, prompt[len(kept) :]

    def _leads(self, markups: Iterable[str]) -> tuple[str, ...]:
        """Empty if a control token may follow the value at once, since no grammar holds those."""
        leads = [self._vocabulary.before_control(_lead(markup)) for markup in markups]
        return tuple(dict.fromkeys(leads)) if all(leads) else ()


def _is_object(call: ToolCall) -> bool:
    try:
        _ = call.arguments
    except InvalidRequest:
        return False
    return True


def _lead(markup: str) -> str:
    first = units(markup)[:1]
    found = _LEAD.match(markup)
    return max([found[0] if found else "", *first], key=len)
