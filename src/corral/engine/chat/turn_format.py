"""What a template writes around an assistant's reasoning and answer, and what switches them."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from corral.core.types.reasoning import EFFORTS
from corral.engine.chat.probing import (
    ANSWER,
    ASKED,
    THOUGHT,
    Render,
    after_question,
    common_start,
    said,
    units,
)

# The variables by which templates turn reasoning on and off. The first is also the engine's.
_SWITCHES: list[tuple[str, Any, Any]] = [
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
]
_EFFORT_NAMES = ("reasoning_effort", "thinking_effort")
_USUAL_EFFORTS = ("low", "medium", "high")


class Padding(NamedTuple):
    """Blank space that the model writes around a thought's markers, and the engine leaves out
    where it renders an unfinished turn."""

    after_start: str = ""
    before_end: str = ""
    after_end: str = ""


_NO_PADDING = Padding()


@dataclass(frozen=True, slots=True)
class TurnFormat:
    header: str
    """From the end of a question to where the model's own writing starts."""
    answer_start: str = ""
    answer_end: str = ""
    """The first marker after an answer."""
    reasoning_start: str = ""
    reasoning_end: str = ""
    """From the reasoning to the answer. Empty if the engine would not tell the two apart."""
    padding: Padding = _NO_PADDING
    reasons: bool = False
    """Whether the template has reasoning. The engine looks for it in some relatives too."""
    switch: tuple[str, Any, Any] = _SWITCHES[0]

    def switched(self, *, on: bool) -> dict[str, Any]:
        return {name: yes if on else no for name, yes, no in (_SWITCHES[0], self.switch)}

    @property
    def reasoning_markers(self) -> list[str]:
        markers = (self.reasoning_start, self.reasoning_end.removesuffix(self.answer_start))
        return [marker.strip() for marker in markers if marker.strip()]

    def padded(self, reasoning: str, answer: str | None) -> tuple[str, str]:
        """Both, such that the engine renders the turn as the model would have written it. With
        no `answer`, the thought is still open."""
        thought = self.padding.after_start + (
            reasoning.lstrip("\n") if self.padding.after_start else reasoning
        )
        if answer is None:
            return thought, ""
        # The engine counts the space before the end of the reasoning as a part of both.
        space = self.padding.before_end or _leading_space(self.reasoning_end)
        thought = thought.removesuffix(space) if reasoning else thought
        return thought + self.padding.before_end or "\n", self.padding.after_end + answer

    def has_closed_reasoning(self, prompt: str) -> bool:
        end = self.reasoning_end.removesuffix(self.answer_start)
        return _ends_with(prompt, end) and not _ends_with(self.header, end)

    def has_open_reasoning(self, prompt: str) -> bool:
        """Where every turn starts with reasoning, its start is a part of the header."""
        start = self.reasoning_start.strip() or "".join(units(self.header.strip())[-1:])
        is_begun = _ends_with(prompt, start)
        return bool(self.reasoning_end) and is_begun and not self.has_closed_reasoning(prompt)

    def own_writing(self, rendered: str) -> str:
        """A past turn as the model would have written it, without any empty reasoning."""
        turn = after_question(rendered)
        turn = turn.removeprefix(common_start(turn, self.header))
        start, end = (re.escape(tag.strip()) for tag in (self.reasoning_start, self.reasoning_end))
        return re.sub(rf"\A\s*(?:{start})?\s*{end}", "", turn) if end else turn


def _ends_with(text: str, end: str) -> bool:
    return text.rstrip().endswith(end.strip())


def _leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def _trailing_space(text: str) -> str:
    return text.removeprefix(text.rstrip())


async def _probe_padding(render: Render, turn: TurnFormat, unfinished: str) -> Padding:
    """From a past thought, if the template shows those. Otherwise a thought that starts on a line
    of its own, in the prompts with reasoning on and off, ends on one too."""
    opening, end = unfinished.partition(THOUGHT)[0], turn.reasoning_end.strip()
    thought = said("assistant", ANSWER) | {"reasoning_content": THOUGHT}
    kept = {"preserve_reasoning": True}
    past = await render([ASKED, thought, said("user", "And?")], chat_template_kwargs=kept)
    start, is_shown, ending = past.partition(ANSWER)[0].partition(THOUGHT)
    if not (is_shown and ending.strip() == end):
        on, off = [
            after_question(await render([ASKED], chat_template_kwargs=turn.switched(on=on)))
            for on in (True, False)
        ]
        if "".join(units(opening.rstrip())[-1:]) + "\n" not in on + off + opening[-40:]:
            return Padding()
        # DeepSeek's first reasoning models set the custom for this marker.
        after = _trailing_space(off) if _ends_with(off, end) else ""
        start, ending = "\n", "\n" + end + (after or "\n\n" * (end == "</think>"))
    return Padding(
        "" if _trailing_space(opening) else _trailing_space(start),
        "" if _leading_space(turn.reasoning_end) else _leading_space(ending),
        "" if _trailing_space(turn.reasoning_end) else _trailing_space(ending),
    )


async def probe_turn(render: Render, source: str) -> TurnFormat:
    answered = await render([ASKED, said("assistant", ANSWER), said("user", "And?")])
    usual, switch = after_question(await render([ASKED])), _SWITCHES[0]
    header = common_start(usual, after_question(answered) or usual)
    thinking = await render([ASKED, said("assistant", ANSWER) | {"reasoning_content": THOUGHT}])
    start, is_parsed, end = after_question(thinking).partition(ANSWER)[0].partition(THOUGHT)
    for name, *values in _SWITCHES if is_parsed else ():
        if all(word in source for word in (name, *values) if isinstance(word, str)):
            on, off = [await render([ASKED], chat_template_kwargs={name: v}) for v in values]
            if on and off and on != off:
                header = common_start(header, after_question(on), after_question(off)) or header
                switch = (name, values[0], values[1])
                break

    turn = TurnFormat(header, switch=switch)
    if is_parsed and end.strip():
        start = start.removeprefix(common_start(start, header))
        markers = (marker for tag in (start, end) for marker in units(tag.strip())[:1])
        reasons = all(marker in source + usual + answered for marker in markers)
        turn = replace(turn, reasoning_start=start, reasoning_end=end, reasons=reasons)
        turn = replace(turn, padding=await _probe_padding(render, turn, thinking))
    opening, _, rest = turn.own_writing(answered).partition(ANSWER)
    return replace(
        turn,
        answer_start=opening.rstrip(" ") if opening.strip() and ANSWER in answered else "",
        answer_end="".join(units(rest.strip())[:1]),
    )


async def probe_effort(render: Render, source: str, effort: str) -> dict[str, str]:
    """The variable that gives the nearest effort which the template has. Empty if it has none."""
    order = list(EFFORTS)
    known = [
        word for word in order if word in _USUAL_EFFORTS or re.search(f"['\"]{word}['\"]", source)
    ]
    for name in _EFFORT_NAMES:
        prompts = {word: await render([ASKED], chat_template_kwargs={name: word}) for word in known}
        if len(set(filter(None, prompts.values()))) > 1:
            taken = (word for word in reversed(known) if prompts[word])
            return {name: min(taken, key=lambda word: abs(order.index(word) - order.index(effort)))}
    return {}
