r"""Parses regular expressions: ECMAScript's, as JSON Schema has them, and Python's spellings.

llguidance reads Rust's dialect, where `\d` is Unicode, `[[]` and `[a&&b]` mean something else and
lookahead does not exist. So no pattern is handed over as it was written.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from pydantic_core import SchemaError, SchemaValidator, core_schema

from corral.core.errors import InvalidRequest, Unsupported
from corral.grammar.document import NESTING

LENGTH = 20_000
REPEATS = 100_000
ASSERTIONS = 64
PROPERTIES = 64


@dataclass(frozen=True, slots=True)
class Chars:
    """One character of a class in Rust's notation. `only` is its sole member, if it has one."""

    members: str
    any_case: bool = False
    only: str | None = None


@dataclass(frozen=True, slots=True)
class Sequence:
    items: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Either:
    options: tuple[Expression, ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    item: Expression
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Anchor:
    start: bool


@dataclass(frozen=True, slots=True)
class Lookahead:
    item: Expression
    wanted: bool


Expression: TypeAlias = Chars | Sequence | Either | Repeat | Anchor | Lookahead

ANYTHING = r"[\x00-\x{10FFFF}]"
_NOT_LINE_END = r"[^\n\r\x{2028}\x{2029}]"
_SHORTHANDS = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r\x20\xA0\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}\x{FEFF}",
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0", "b": "\b"}
_QUANTIFIER = re.compile(r"[*+?]|\{([0-9]+)\}|\{([0-9]+),([0-9]*)\}|\{,([0-9]+)\}")
_GROUP = re.compile(r"\?(?:P?<\w+>|(?P<look>[=!])|(?P<flags>[a-zA-Z-]*)(?P<end>[:)]))")
_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_CODE = re.compile(r"(?i)(?-i:[xu])\{([0-9a-f]{1,6})\}|(?-i:x)([0-9a-f]{2})|(?-i:u)([0-9a-f]{4})")
_LONG_CODE = re.compile(r"U([0-9a-fA-F]{8})")
_PROPERTY = re.compile(r"[pP](?:\{[A-Za-z_=]+\}|[A-Z])")
_POSIX = re.compile(r"\[:[a-z]+:\]")


def escape(character: str) -> str:
    plain = character.isascii() and character.isalnum()
    return character if plain else rf"\x{{{ord(character):X}}}"


@functools.lru_cache(maxsize=1024)
def class_test(members: str) -> SchemaValidator:
    """pydantic's patterns are Rust's, so it reads a class exactly as llguidance does."""
    return SchemaValidator(core_schema.str_schema(pattern=members))


def parse(pattern: str) -> Expression:
    """The errors' messages are predicates, for the caller to put a subject before."""
    if len(pattern) > LENGTH:
        raise InvalidRequest(f"is longer than {LENGTH:,} characters. Shorten it.")
    parser = _Parser(pattern)
    expression = parser.either("", 0)
    if parser.at < len(pattern):
        parser.fail("a ) that closes nothing")
    if _repeats(expression) > REPEATS:
        raise InvalidRequest(f"has nested counts that multiply to over {REPEATS:,}. Lower them.")
    return expression


def _repeats(expression: Expression) -> int:
    match expression:
        case Sequence(parts) | Either(parts):
            return max(map(_repeats, parts), default=1)
        case Repeat(item, least, most):
            return _repeats(item) * (most or least or 1)
        case Lookahead(item):
            return _repeats(item)
    return 1


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.at = 0
        self.assertions = 0
        self.properties = 0

    def fail(self, fault: str) -> NoReturn:
        raise InvalidRequest(f"has {fault} near character {self.at}. Correct it.")

    def refuse(self, feature: str) -> NoReturn:
        raise Unsupported(f"uses {feature}, which cannot be enforced. Write it another way.")

    def take(self, text: str) -> bool:
        if found := self.pattern.startswith(text, self.at):
            self.at += len(text)
        return found

    def scan(self, expected: re.Pattern[str]) -> re.Match[str] | None:
        if found := expected.match(self.pattern, self.at):
            self.at = found.end()
        return found

    def next(self, unfinished: str) -> str:
        if self.at == len(self.pattern):
            self.fail(unfinished)
        self.at += 1
        return self.pattern[self.at - 1]

    def either(self, flags: str, depth: int) -> Expression:
        if depth > NESTING // 2:
            self.fail(f"groups nested more than {NESTING // 2} deep")
        options: list[list[Expression]] = [[]]
        while self.at < len(self.pattern) and self.pattern[self.at] != ")":
            if self.take("|"):
                options.append([])
            elif self.take("("):
                group = self.scan(_GROUP)
                inner = self.flags(flags, group["flags"] or "") if group else flags
                if group and group["end"] == ")":
                    flags = inner
                else:
                    look = group["look"] if group else None
                    options[-1].append(self.quantified(self.group(look, inner, depth)))
            else:
                options[-1].append(self.quantified(self.atom(flags)))
        sequences = tuple(Sequence(tuple(option)) for option in options)
        return Either(sequences) if len(sequences) > 1 else sequences[0]

    def flags(self, flags: str, change: str) -> str:
        if not set(change) <= set("isu-"):
            self.refuse(f"the flags (?{change[:8]})")
        on, _, off = change.partition("-")
        return "".join(set(flags + on) - set(off))

    def group(self, look: str | None, flags: str, depth: int) -> Expression:
        if self.take("?<=") or self.take("?<!"):
            self.refuse("a lookbehind")
        if self.take("?P="):
            self.refuse("a backreference")
        if self.take("?"):
            self.refuse(f"the group (?{self.pattern[self.at : self.at + 1]}…)")
        inner = self.either(flags, depth + 1)
        self.next("a ( that is never closed")
        return self.assertion(Lookahead(inner, look == "=")) if look else inner

    def assertion(self, assertion: Anchor | Lookahead) -> Expression:
        self.assertions += 1
        if self.assertions > ASSERTIONS:
            self.fail(f"more than {ASSERTIONS} anchors and lookaheads")
        return assertion

    def quantified(self, item: Expression) -> Expression:
        if not (found := self.scan(_QUANTIFIER)):
            return item
        exact, low, high, only_high = found.groups()
        counts = [count for count in found.groups() if count]
        if any(len(count) > 9 or int(count) > REPEATS for count in counts):
            self.fail(f"a count above {REPEATS:,}")
        least = int(exact or low or found[0] == "+")
        most = int(top) if (top := exact or high or only_high or found[0] == "?") else None
        if most is not None and least > most:
            self.fail(f"the contradictory count {found[0]}")
        if self.take("+"):
            self.refuse("a possessive quantifier")
        self.take("?")  # Laziness changes which match is found, never whether there is one.
        return Repeat(item, least, most)

    def atom(self, flags: str) -> Expression:
        if self.scan(_QUANTIFIER):
            self.fail("a quantifier with nothing to repeat")
        if self.take("^") or self.take(r"\A"):
            return self.assertion(Anchor(start=True))
        if self.take("$") or self.take(r"\Z") or self.take(r"\z"):
            return self.assertion(Anchor(start=False))
        if self.take(r"\b") or self.take(r"\B"):
            self.refuse(r"a word boundary (\b)")
        if self.take("."):
            return Chars(ANYTHING if "s" in flags else _NOT_LINE_END)
        if self.take("["):
            return Chars(self.bracket(), "i" in flags)
        member = self.member()
        if len(member) > 1:
            return Chars(member, "i" in flags)
        return Chars(f"[{self.span(member, member)}]", "i" in flags, member)

    def bracket(self) -> str:
        negated = self.take("^")
        members = []
        if self.take("]"):
            # ECMAScript ends the class here; Python and Rust take the bracket as a member.
            if negated and "]" not in self.pattern[self.at :].partition("[")[0]:
                return ANYTHING
            members.append(escape("]"))
        while not self.take("]"):
            if posix := self.scan(_POSIX):
                members.append(posix[0])
                continue
            first = last = self.member()
            if len(first) == 1 and not self.pattern.startswith("-]", self.at) and self.take("-"):
                last = self.member()
            if len(last) == 1:
                members.append(self.span(first, last))
            else:
                members.append(last if first == last else escape(first) + escape("-") + last)
        return f"[{'^' * negated}{''.join(members)}]"

    def span(self, first: str, last: str) -> str:
        if first > last:
            self.fail(f"the backward range {first!r}-{last!r}")
        # Surrogates are not characters, and Rust refuses to name them.
        first = "\ue000" if "\ud800" <= first <= "\udfff" else first
        last = "\ud7ff" if "\ud800" <= last <= "\udfff" else last
        if first > last:
            self.refuse("half of a surrogate pair")
        return escape(first) if first == last else f"{escape(first)}-{escape(last)}"

    def member(self) -> str:
        """One character, or a class in brackets."""
        if (character := self.next("a [ that is never closed")) != "\\":
            return character
        if pair := self.scan(_PAIR):
            return bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be")
        if code := self.scan(_CODE) or self.scan(_LONG_CODE):
            point = int(next(digits for digits in code.groups() if digits), 16)
            return chr(point) if point <= 0x10FFFF else self.fail("a code beyond Unicode")
        if name := self.scan(_PROPERTY):
            return self.unicode_property(name[0])
        character = self.next("a backslash with nothing after it")
        if character in "dwsDWS":
            return f"[{'^' * character.isupper()}{_SHORTHANDS[character.lower()]}]"
        if character in "123456789k":
            self.refuse("a backreference")
        if character.isascii() and character.isalnum():
            return _CONTROLS.get(character) or self.fail(f"the unknown escape \\{character}")
        return character

    def unicode_property(self, name: str) -> str:
        self.properties += 1
        if self.properties > PROPERTIES:
            self.fail(f"more than {PROPERTIES} Unicode properties")
        try:
            class_test(members := f"[\\{name}]")
        except SchemaError:
            self.fail(f"the unknown Unicode property \\{name[:40]}")
        return members
