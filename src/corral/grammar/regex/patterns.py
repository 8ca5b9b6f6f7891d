"""Turns a regular expression into a terminal, for plain text or for the inside of a JSON string."""

from __future__ import annotations

import json

from corral.core.errors import InvalidRequest, Unsupported
from corral.grammar.budget import Budget, Exhausted
from corral.grammar.notations import lark
from corral.grammar.notations.lark import EMPTY, Lark
from corral.grammar.regex.regex_syntax import (
    ANYTHING,
    Anchor,
    Chars,
    Either,
    Expression,
    Lookahead,
    Repeat,
    Sequence,
    class_test,
    escape,
    parse,
)

# Each character has one spelling, so that intersecting and negating spellings does the same to the
# strings. That leaves out \u escapes, and with them lone surrogates.
_UNESCAPED = r"[^\x22\\\x00-\x1F\x7F]"
_ESCAPED = '"\\\b\f\n\r\t'
JSON_CHARACTER = rf"(?:{_UNESCAPED}|\\[\x22\\bfnrt])"


class Pattern:
    """`subject` names it in errors. Unless `whole`, a match anywhere in the text will do."""

    def __init__(self, source: str, subject: str, budget: Budget, *, whole: bool = False) -> None:
        self.source = source
        self.subject = subject
        self._whole = whole
        budget.spend(50 + 3 * len(source))
        try:
            self._expression = parse(source)
            plain = Lark(budget)
            self.grammar = plain.alone(self.terminal(plain, quoted=False))
        except Exhausted:
            raise
        except InvalidRequest as error:
            raise type(error)(f"{subject} {error}") from None

    def terminal(self, grammar: Lark, *, quoted: bool) -> str:
        writer = _Writer(grammar, quoted)
        rest = EMPTY if self._whole else writer.anything
        first = writer.then(self._expression, rest, at_start=True)
        later = None if self._whole else writer.then(self._expression, rest, at_start=False)
        if later is None:
            found = first
        elif later == first:
            found = f"{writer.anything} {later}"
        else:
            found = writer.either([first, f"/{writer.character}+/ {later}"])
        return grammar.terminal(found or '"a" & "b"')

    def matches(self, text: str, budget: Budget | None = None) -> bool:
        if budget:
            budget.spend(300 + len(self.grammar) + 10 * len(text))
        return lark.matches(self.grammar, text)


def _asserts(expression: Expression) -> bool:
    match expression:
        case Sequence(parts) | Either(parts):
            return any(map(_asserts, parts))
        case Repeat(item):
            return _asserts(item)
    return not isinstance(expression, Chars)


class _Writer:
    """An anchor or a lookahead is a condition on the rest of the text, so it is intersected with
    the terminal for that rest. None stands for a terminal that nothing matches."""

    def __init__(self, grammar: Lark, quoted: bool) -> None:
        self.grammar = grammar
        self.quoted = quoted
        self.character = JSON_CHARACTER if quoted else ANYTHING
        self.anything = grammar.terminal(f"/{self.character}*/")

    def either(self, options: list[str | None]) -> str | None:
        found = [option for option in options if option]
        return self.grammar.terminal(" | ".join(found)) if found else None

    def then(self, expression: Expression, rest: str, at_start: bool | None) -> str | None:
        """`expression`, then `rest`. `at_start` is None where that depends on the text."""
        self.grammar.budget.spend(5)
        name = self.grammar.terminal
        match expression:
            case _ if not _asserts(expression):
                regex = self.regex(expression)
                return name(f"/{regex}/ {rest}") if regex else rest
            case Anchor(start=True) if at_start is not None:
                return rest if at_start else None
            case Anchor(start=False):
                return EMPTY if rest in (EMPTY, self.anything) else name(f"{EMPTY} & {rest}")
            case Lookahead(item, wanted):
                if (ahead := self.then(item, self.anything, at_start)) is None:
                    return None if wanted else rest
                return name(f"{rest} & {'' if wanted else '~'}{ahead}")
            case Either(options):
                return self.either([self.then(option, rest, at_start) for option in options])
            case Repeat(item, 0, 1):
                return self.either([self.then(item, rest, at_start), rest])
            case Sequence(items):
                return self.sequence(items, rest, at_start)
        raise Unsupported(
            "has ^ after other text, or an anchor or lookahead inside a repetition, which cannot"
            " be enforced. Move it to the start."
        )

    def sequence(self, items: tuple[Expression, ...], rest: str, start: bool | None) -> str | None:
        steps: list[tuple[Expression, bool | None]] = []
        plain: list[Expression] = []
        for item in items:
            if not _asserts(item):
                plain.append(item)
                continue
            if plain:
                steps.append((Sequence(tuple(plain)), None))
                plain, start = [], None
            steps.append((item, start))
            if not isinstance(item, Anchor | Lookahead):
                start = None
        steps.append((Sequence(tuple(plain)), None))
        for step, at_start in reversed(steps):
            if (found := self.then(step, rest, at_start)) is None:
                return None
            rest = found
        return rest

    def regex(self, expression: Expression) -> str:
        self.grammar.budget.spend(2)
        match expression:
            case Sequence(items):
                return "".join(map(self.regex, items))
            case Either(options):
                return f"(?:{'|'.join(map(self.regex, options))})"
            case Repeat(item, least, most):
                return f"(?:{self.regex(item)}){{{least},{'' if most is None else most}}}"
        assert isinstance(expression, Chars)
        return self.chars(expression)

    def chars(self, chars: Chars) -> str:
        if chars.only is not None and not chars.any_case:
            return _spelled(chars.only) if self.quoted else escape(chars.only)
        # A Unicode property is hundreds of ranges, and a change of case visits each member.
        wide = chars.any_case and chars.only is None
        self.grammar.budget.spend(10 + 500 * (chars.members.lower().count("\\p") + wide))
        members = f"[{chars.members}&&{_UNESCAPED}]" if self.quoted else chars.members
        options = [f"(?i:{members})" if chars.any_case else members]
        if self.quoted:
            holds = class_test(chars.members).isinstance_python
            options += (_spelled(character) for character in _ESCAPED if holds(character))
        return f"(?:{'|'.join(options)})"


def _spelled(character: str) -> str:
    return "".join(map(escape, json.dumps(character, ensure_ascii=False)[1:-1]))
