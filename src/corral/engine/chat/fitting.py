"""Fits a conversation to a template that would refuse it, or silently drop a part of it.

Each rule mends one shape. It is applied only where a sample of that shape fails on the template.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from corral.engine.chat.call_format import CallFormat
from corral.engine.chat.probing import (
    ANSWER,
    ASKED,
    RESULT,
    THOUGHT,
    TOOLS,
    Render,
    Turn,
    exchange,
    said,
)

# Templates that insist on a turn also refuse an empty one.
_FILLERS = {"user": "...", "assistant": "OK."}
# Without its last sentence, a small model repeats its call for ever.
_GUIDE = """To use one, write a call in this form, then wait for its result:
{call}
If no tool is needed, just answer. Once you have the results that you need, answer in plain \
words."""


def with_paired_results(turns: list[Turn]) -> list[Turn]:
    """Each result gets its call's id and name, which some APIs leave out."""
    paired, waiting = [], list[Turn]()
    for turn in turns:
        if turn["role"] == "assistant":
            waiting = list(turn.get("tool_calls", ()))
        elif turn["role"] == "tool" and waiting:
            id, name = turn.get("tool_call_id"), turn.get("name")
            call = max(waiting, key=lambda c: (c["id"] == id, c["function"]["name"] == name))
            waiting.remove(call)
            turn = turn | {"tool_call_id": call["id"], "name": name or call["function"]["name"]}
        paired.append(turn)
    return paired


def with_calls_as_text(turns: list[Turn], form: CallFormat) -> list[Turn]:
    def rewritten(turn: Turn) -> Turn:
        if not (calls := turn.get("tool_calls")):
            return turn
        parts = [
            (c["function"]["name"], c["id"], json.loads(c["function"]["arguments"])) for c in calls
        ]
        text = _joined(turn["content"], form.written(parts) + form.finish, "\n")
        return {key: value for key, value in turn.items() if key != "tool_calls"} | {
            "content": text
        }

    return list(map(rewritten, turns))


def with_results_as_text(turns: list[Turn]) -> list[Turn]:
    kept: list[Turn] = []
    for turn, before in zip(turns, [ASKED, *turns], strict=False):
        turn = _told_by_user(turn) if turn["role"] == "tool" else turn
        if before["role"] == "tool" and turn["role"] == "user":
            turn = said("user", _joined(kept.pop()["content"], turn["content"], "\n"))
        kept.append(turn)
    return kept


def with_tools_described(turns: list[Turn], tools: list[Turn], form: CallFormat) -> list[Turn]:
    """`tools` is empty where the template lists them, and does not say how to call one."""
    lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    call = form.written([("TOOL", "ID", {"PARAMETER": "VALUE"})]).strip()
    heading = f"You can use these tools:\n{lines}\n\n" if tools else "You have tools. "
    guide = heading + _GUIDE.format(call=call)
    if turns[0]["role"] == "system":
        return [said("system", _joined(turns[0]["content"], guide)), *turns[1:]]
    return [said("system", guide), *turns]


def _told_by_user(result: Turn) -> Turn:
    content = _joined("<tool_response>\n", result["content"], "")
    return said("user", _joined(content, "\n</tool_response>", ""))


def _joined(left: Any, right: Any, separator: str = "\n\n") -> Any:
    """Each is a text, or a list of parts with images among them."""
    if not left or not right:
        return left or right
    if isinstance(left, str) and isinstance(right, str):
        return left + separator + right
    pieces = (piece for piece in (left, separator, right) if piece)
    return [p for x in pieces for p in ([{"type": "text", "text": x}] if isinstance(x, str) else x)]


def _stray_results_by_user(turns: list[Turn]) -> list[Turn]:
    kept: list[Turn] = []
    for turn in turns:
        is_stray = turn["role"] == "tool" and not (kept and _is_in_exchange(kept[-1]))
        kept.append(_told_by_user(turn) if is_stray else turn)
    return kept


def _is_in_exchange(turn: Turn) -> bool:
    return turn["role"] == "tool" or "tool_calls" in turn


def _nine_character_ids(turns: list[Turn]) -> list[Turn]:
    def short(id: str) -> str:
        is_short = len(id) == 9 and id.isascii() and id.isalnum()
        return id if is_short else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9]

    def mended(turn: Turn) -> Turn:
        if calls := turn.get("tool_calls"):
            return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        if turn["role"] == "tool":
            return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
        return turn

    return list(map(mended, turns))


def _one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    kept, at = [], 0
    while at < len(turns):
        turn, at = turns[at], at + 1
        if len(calls := turn.get("tool_calls", ())) < 2:
            kept.append(turn)
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", turns[at:]))
        at += len(results)
        for call in calls:
            own = [result for result in results if result.get("tool_call_id") == call["id"]][:1]
            results = [result for result in results if not any(result is one for one in own)]
            kept += [turn | {"tool_calls": [call]}, *own]
            turn = said("assistant", "")
        kept += results
    return kept


def _system_only_first(turns: list[Turn]) -> list[Turn]:
    """The user says a later one, which keeps its place and the cache of all before it."""
    kept: list[Turn] = []
    for turn in turns:
        if turn["role"] == "system" and kept:
            role = "system" if kept[-1]["role"] == "system" else "user"
            earlier = kept.pop()["content"] if kept[-1]["role"] == role else ""
            turn = said(role, _joined(earlier, turn["content"]))
        kept.append(turn)
    return kept


def _user_before_assistant(turns: list[Turn]) -> list[Turn]:
    at = sum(1 for _ in takewhile(lambda turn: turn["role"] == "system", turns))
    if at == len(turns) or turns[at]["role"] == "user":
        return turns
    return [*turns[:at], said("user", _FILLERS["user"]), *turns[at:]]


def _some_user(turns: list[Turn]) -> list[Turn]:
    if any(turn["role"] != "system" for turn in turns):
        return turns
    return [*turns[:-1], turns[-1] | {"role": "user"}]


def _answer_after_results(turns: list[Turn]) -> list[Turn]:
    kept: list[Turn] = []
    for turn in turns:
        if turn["role"] == "user" and kept and _is_in_exchange(kept[-1]):
            kept.append(said("assistant", _FILLERS["assistant"]))
        kept.append(turn)
    return kept


def _without_reasoning(turns: list[Turn]) -> list[Turn]:
    return [{key: x for key, x in turn.items() if key != "reasoning_content"} for turn in turns]


def _merging(role: str) -> Callable[[list[Turn]], list[Turn]]:
    def merged(turns: list[Turn]) -> list[Turn]:
        kept: list[Turn] = []
        for turn in turns:
            if kept and turn["role"] == kept[-1]["role"] == role and "tool_calls" not in kept[-1]:
                earlier = kept.pop()
                turn = earlier | turn | {"content": _joined(earlier["content"], turn["content"])}
            kept.append(turn)
        return kept

    return merged


@dataclass(frozen=True, slots=True)
class Rule:
    mend: Callable[[list[Turn]], list[Turn]]
    samples: list[list[Turn]]
    """A template needs the rule if it refuses one of these, or leaves out one of its texts."""


def _marked(role: str, number: int = 1) -> Turn:
    return said(role, f"markTurn{number}")


_ANSWERED, _AGAIN = said("assistant", ANSWER), _marked("user", 2)
_RULES = (
    Rule(_stray_results_by_user, [[ASKED, _ANSWERED, said("tool", RESULT)]]),
    Rule(_nine_character_ids, [[ASKED, *exchange({}, ids=("call_with_a_long_id",))]]),
    Rule(_one_call_a_turn, [[ASKED, *exchange({"a": "markTurn1"}, {"a": "markTurn2"})]]),
    Rule(
        _system_only_first,
        [
            [_marked("system"), _marked("system", 2), ASKED],
            [ASKED, _ANSWERED, _marked("system"), _AGAIN],
            [ASKED, _marked("system")],
        ],
    ),
    Rule(_some_user, [[_marked("system")]]),
    Rule(_user_before_assistant, [[_ANSWERED, ASKED], [_marked("system"), _ANSWERED, ASKED]]),
    Rule(_answer_after_results, [[ASKED, *exchange({}), _AGAIN]]),
    Rule(_without_reasoning, [[ASKED, _ANSWERED | {"reasoning_content": THOUGHT}, _AGAIN]]),
    Rule(_merging("user"), [[ASKED, _AGAIN]]),
    Rule(_merging("assistant"), [[ASKED, _ANSWERED, _marked("assistant"), _AGAIN]]),
)
_MARKS = re.compile(rf"markTurn\d|{ASKED['content']}|{ANSWER}|{RESULT}")


class Fitter:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._needed: dict[int, bool] = {}

    async def fit(self, turns: list[Turn]) -> list[Turn]:
        for number, rule in enumerate(_RULES):
            if self._needed.get(number, True) and (mended := rule.mend(turns)) != turns:
                if number not in self._needed:
                    self._needed[number] = not all([await self._takes(s) for s in rule.samples])
                turns = mended if self._needed[number] else turns
        return turns

    async def _takes(self, sample: list[Turn]) -> bool:
        has_tools = any(map(_is_in_exchange, sample))
        prompt = await self._render(sample, **({"tools": TOOLS} if has_tools else {}))
        return all(mark in prompt for mark in _MARKS.findall(json.dumps(sample)))
