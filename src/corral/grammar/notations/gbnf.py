"""Vets a GBNF grammar, which the engine then enforces itself.

The engine recurses while it parses, unrolls each count, and keeps a stack for every way to read
the text so far, all on the thread that serves every request. So the grammar is parsed here into
the same rules, and run for a little while in the same way.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple, NoReturn, TypeAlias

from corral.core.errors import InvalidRequest, Unsupported
from corral.grammar.budget import Budget
from corral.grammar.document import NESTING
from corral.grammar.notations.ending import ending

# Above this the engine refuses a minimum, and silently takes a maximum to mean "any number".
REPEATS = 2000
STACKS = 4096
_CHAIN = 256
_TRIAL_CHARACTERS = 48
_TRIAL_STACKS = 30_000

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_OR_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_NAME = re.compile(r"[a-zA-Z0-9-]+")
_CHARACTER = re.compile(
    r'[^\\]|\\(?:[trn\\"\[\]-]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})'
)
_COUNT = re.compile(r"[*+?]|\{\s*([0-9]+)\s*(?:(,)\s*([0-9]*)\s*)?\}")
_TOKEN = re.compile(r"!?<[^>]*>")
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}


class _Class(NamedTuple):
    ranges: tuple[tuple[int, int], ...]
    negated: bool = False

    def holds(self, point: int) -> bool:
        return any(low <= point <= high for low, high in self.ranges) != self.negated


_ANY = _Class((), negated=True)
_Symbol: TypeAlias = _Class | str
_Rules: TypeAlias = dict[str, list[list[_Symbol]]]
# A place is a rule, one of its alternatives and an index into that.
_Stack: TypeAlias = tuple[tuple[str, int, int], ...]


def vetted(source: str) -> str:
    source = source.removeprefix("\ufeff")
    budget = Budget()
    rules = _Parser(source, budget).parse()
    if "root" not in rules:
        raise InvalidRequest("it has no rule named root, where the text starts. Add one.")
    for alternatives in rules.values():
        for symbol in (symbol for symbols in alternatives for symbol in symbols):
            if isinstance(symbol, str) and symbol not in rules:
                raise InvalidRequest(f"the rule {symbol[:80]} is used but not defined. Define it.")
    _Openings(rules, budget).vet()
    if "root" not in _ending(rules, budget, empty=False):
        raise InvalidRequest("the rule root can never end. Give its recursion a way out.")
    _rehearse(rules, budget)
    return source


def _written(rule: str) -> str:
    """The name in the source of the rule that a group or a count was part of."""
    return rule.partition("_")[0][:80]


class _Parser:
    def __init__(self, source: str, budget: Budget) -> None:
        self.source = source
        self.budget = budget
        self.at = 0
        self.rules: _Rules = {}
        self.rule = ""

    def fail(self, fault: str, kind: type[InvalidRequest] = InvalidRequest) -> NoReturn:
        line = self.source.count("\n", 0, self.at) + 1
        raise kind(f"line {line} {fault}.")

    def scan(self, expected: re.Pattern[str]) -> re.Match[str] | None:
        if found := expected.match(self.source, self.at):
            self.at = found.end()
        return found

    def take(self, text: str) -> bool:
        if found := self.source.startswith(text, self.at):
            self.at += len(text)
        return found

    def parse(self) -> _Rules:
        if (nul := self.source.find("\0")) >= 0:
            self.at = nul
            self.fail("holds a NUL character. Remove it")
        while self.scan(_SPACE_OR_LINES) and self.at < len(self.source):
            name = self.scan(_NAME)
            if not (name and self.scan(_SPACE) and self.take("::=")):
                self.fail("must start with `name ::=`; a name has letters, digits and hyphens")
            self.rule = name[0]
            self.scan(_SPACE_OR_LINES)
            self.rules[name[0]] = self.alternatives(0)
            if (stray := self.source[self.at : self.at + 1]) not in "\r\n":
                self.fail(f"has an unexpected {stray!r}")
        return self.rules

    def define(self, alternatives: list[list[_Symbol]]) -> str:
        self.budget.spend(2 + sum(map(len, alternatives)))
        name = f"{_written(self.rule)}_{len(self.rules)}"
        self.rules[name] = alternatives
        return name

    def alternatives(self, depth: int) -> list[list[_Symbol]]:
        if depth > NESTING:
            self.fail(f"nests groups more than {NESTING} deep. Flatten it")
        found = [self.sequence(depth)]
        while self.take("|"):
            self.scan(_SPACE_OR_LINES)
            found.append(self.sequence(depth))
        return found

    def sequence(self, depth: int) -> list[_Symbol]:
        space = _SPACE_OR_LINES if depth else _SPACE
        symbols: list[_Symbol] = []
        while True:
            self.budget.spend(3)
            rules_before = len(self.rules)
            if (item := self.item(depth)) is None:
                return symbols
            weight = max(1, len(self.rules) - rules_before)
            while self.scan(space) and (count := self.scan(_COUNT)):
                least, most = self.bounds(count)
                weight *= most or least or 1
                if weight > REPEATS:
                    self.fail(f"repeats more than {REPEATS:,} times in all. Lower its counts")
                item = self.repeated(item, least, most)
            symbols += item

    def item(self, depth: int) -> list[_Symbol] | None:
        if self.take('"'):
            points = []
            while not self.take('"'):
                points.append(self.character())
            return [_Class(((point, point),)) for point in points]
        if self.take("["):
            return [self.bracket()]
        if self.take("("):
            self.scan(_SPACE_OR_LINES)
            group = self.define(self.alternatives(depth + 1))
            return [group] if self.take(")") else self.fail("lacks a )")
        if token := self.scan(_TOKEN):
            if token[0].lstrip("!").startswith("<["):
                self.fail("names a token by its id. Write its text, as in <think>", Unsupported)
            return [_ANY]
        if name := self.scan(_NAME):
            return [name[0]]
        return [_ANY] if self.take(".") else None

    def character(self) -> int:
        self.budget.spend(2)
        if not (found := self.scan(_CHARACTER)):
            self.fail("has an unknown escape, or a quote or bracket that is never closed")
        text = found[0]
        point = int(text[2:], 16) if len(text) > 2 else ord(_CONTROLS.get(text[1:], text[-1]))
        return point if point <= 0x10FFFF else self.fail("has a code beyond Unicode")

    def bracket(self) -> _Class:
        negated, ranges = self.take("^"), []
        while not self.take("]"):
            low = high = self.character()
            if not self.source.startswith("-]", self.at) and self.take("-"):
                high = self.character()
            if low > high:
                self.fail("has a range that runs backward. Swap its ends")
            ranges.append((low, high))
        return _Class(tuple(ranges), negated) if ranges else self.fail("has an empty class")

    def bounds(self, count: re.Match[str]) -> tuple[int, int | None]:
        low, comma, high = count.groups()
        if any(len(n) > 9 or int(n) > REPEATS for n in (low, high) if n):
            self.fail(f"has a count above {REPEATS:,}. Lower it, or use * or +")
        least = int(low or count[0] == "+")
        most = int(top) if (top := (high if comma else low) or count[0] == "?") else None
        if most is not None and least > most:
            self.fail(f"has the contradictory count {{{least},{most}}}. Swap its numbers")
        return least, most

    def repeated(self, item: list[_Symbol], least: int, most: int | None) -> list[_Symbol]:
        if not item:
            self.fail("has a count with nothing to repeat")
        self.budget.spend(len(item) * least)
        tail: list[_Symbol] = []
        if most is None:
            tail = [loop := self.define([[*item], []])]
            self.rules[loop][0].append(loop)
        for _ in range(0 if most is None else most - least):
            tail = [self.define([item + tail, []])]
        return item * least + tail


def _ending(rules: _Rules, budget: Budget, *, empty: bool) -> set[str]:
    """The rules that some text completes, or with `empty`, that no text at all completes."""
    budget.spend(sum(map(len, rules.values())))
    return ending(
        (rule, (symbol for symbol in symbols if isinstance(symbol, str)))
        for rule, alternatives in rules.items()
        for symbols in alternatives
        if not empty or all(isinstance(symbol, str) for symbol in symbols)
    )


class _Openings:
    """Counts the stacks that each rule opens before it has read a character."""

    def __init__(self, rules: _Rules, budget: Budget) -> None:
        self.rules = rules
        self.optional = _ending(rules, budget, empty=True)
        self.counts: dict[str, int] = {}
        self.depths: dict[str, int] = {}

    def vet(self) -> None:
        for rule in self.rules:
            self.visit(rule, ())

    def visit(self, rule: str, trail: tuple[str, ...]) -> None:
        if rule in trail:
            raise InvalidRequest(
                f"the rule {_written(rule)} can reach itself without reading anything. Remove the"
                " left recursion, or the repetition of something that can be empty."
            )
        if len(trail) + self.depths.get(rule, 0) > _CHAIN:
            raise InvalidRequest(
                f"the rule {_written(rule)} is in a chain more than {_CHAIN} deep. Flatten it."
            )
        if rule in self.counts:
            return
        count = depth = 0
        for symbols in self.rules[rule]:
            for symbol in symbols:
                if not isinstance(symbol, str):
                    count += 1
                    break
                self.visit(symbol, (*trail, rule))
                count, depth = count + self.counts[symbol], max(depth, self.depths[symbol] + 1)
                if symbol not in self.optional:
                    break
        if count > STACKS:
            raise InvalidRequest(
                f"the rule {_written(rule)} can start in more than {STACKS:,} ways, which would"
                " stall the engine. Simplify it, or use a regex or choices."
            )
        self.counts[rule], self.depths[rule] = count, depth


def _rehearse(rules: _Rules, budget: Budget) -> None:
    """Writes a text that keeps many readings open, to find a grammar where they multiply."""
    stacks = _opened(rules, [(("root", at, 0),) for at in range(len(rules["root"]))], budget)
    seen: set[tuple[str, int, int]] = set()
    followed = 0
    for _ in range(_TRIAL_CHARACTERS):
        if len(stacks) > STACKS:
            raise InvalidRequest(
                f"it can read one text in more than {STACKS:,} ways, which would stall the engine."
                " Merge the alternatives that start alike."
            )
        if not stacks or (followed := followed + len(stacks)) > _TRIAL_STACKS:
            return
        groups: dict[_Class, list[_Stack]] = {}
        for stack, wanted in stacks.items():
            groups.setdefault(wanted, []).append(stack)
        # Among equals, a place not yet visited leads on to the rest of the grammar.
        best = max(groups, key=lambda key: (len(groups[key]), groups[key][0][-1] not in seen))
        point = next(filter(best.holds, [*(low for low, _ in best.ranges), *range(97, 256)]), 0)
        moved = [stack for wanted in groups if wanted.holds(point) for stack in groups[wanted]]
        seen.update(stack[-1] for stack in moved)
        stacks = _opened(rules, [_advanced(stack) for stack in moved], budget)


def _advanced(stack: _Stack) -> _Stack:
    rule, alternative, index = stack[-1]
    return (*stack[:-1], (rule, alternative, index + 1))


def _opened(rules: _Rules, stacks: Iterable[_Stack], budget: Budget) -> dict[_Stack, _Class]:
    """Each stack that these lead to without reading, with the characters that it wants next."""
    found: dict[_Stack, _Class] = {}
    pending, seen = list(stacks), set()
    while pending and len(found) <= STACKS:
        if not (stack := pending.pop()) or stack in seen:
            continue
        budget.spend(1 + len(stack) // 8)
        seen.add(stack)
        rule, alternative, index = stack[-1]
        symbols = rules[rule][alternative]
        if index == len(symbols):
            pending.append(stack[:-1])
        elif isinstance(symbol := symbols[index], str):
            rest = _advanced(stack) if index + 1 < len(symbols) else stack[:-1]
            pending += ((*rest, (symbol, at, 0)) for at in range(len(rules[symbol])))
        else:
            budget.spend(len(symbol.ranges) // 2)
            found[stack] = symbol
    return found
